"""Multiresolution matrix factorization and probabilistic PCA for matrices larger than memory."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Names load on first use: the numerical stack takes seconds to import, and `distmmf --help` needs none of it.
_EXPORTS = {
    "DamagedStoreError": "errors",
    "InputError": "errors",
    "NotAccurateEnoughError": "errors",
    "TooLargeError": "errors",
    "TryAgainError": "errors",
    "FactorAnalysis": "ppca.estimators",
    "PPCA": "ppca.estimators",
    "convert": "sources",
    "correlation": "sources",
    "covariance": "sources",
    "diffusion": "sources",
    "kernel": "sources",
    "laplacian": "sources",
    "open_matrix": "sources",
    "open_table": "sources",
    "Compressed": "compression.result",
    "compress": "compression.compress",
    "Factorization": "mmf.result.factorization",
    "factorize": "mmf.factorize",
    "insert": "mmf.insert",
    "batch_mmf": "mmf.paper.algorithms",
    "incremental_mmf": "mmf.paper.algorithms",
    "insert_row": "mmf.paper.algorithms",
    "compare_graphs": "mmf.graph.compare",
    "graph_table": "mmf.graph.export",
    "hierarchy": "mmf.graph.hierarchy",
    "to_dot": "mmf.graph.export",
    "to_networkx": "mmf.graph.export",
    "load": "loading",
    "eigenpairs": "answers.eigenvectors",
    "logdet": "answers.determinants",
    "multiply": "answers.multiplying",
    "leverage_scores": "answers.scoring",
    "pick_features": "answers.scoring",
    "preconditioner": "answers.preconditioning",
    "scores": "answers.scoring",
    "solve": "answers.solving",
}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
