"""Each feature on inputs that no other suite uses, in the library and as a command, beside the usual way to do it."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import decomposition
from sklearn.impute import SimpleImputer
from sklearn.utils.extmath import randomized_svd

import distmmf
from benchmarks.harness import Row, run_command, timed
from benchmarks.inputs import COMMAND

RANK_100 = "a randomized SVD of rank 100"
LOAD_AND_SVD = (
    "import sys, numpy; from sklearn.utils.extmath import randomized_svd;"
    "randomized_svd(numpy.load(sys.argv[1]), 100)"
)
LOAD_AND_PCA = (
    "import sys, numpy; from sklearn.decomposition import PCA;"
    "numpy.save(sys.argv[2], PCA(8).fit_transform(numpy.load(sys.argv[1])))"
)


def run(folder: Path, large: bool) -> Iterator[Row]:
    random = np.random.default_rng(2027)
    for size in (300, 12_500) if large else (300, 2500):
        for name, make in {"contacts": contacts, "sensors": sensors, "sectors": sectors}.items():
            yield from _matrix_rows(f"{name}, {size:,} rows", make(size, random))
        yield from _matrix_commands(folder, sensors(size, random))
    shapes = [(500, 20), (400_000, 120), (1500, 30_000)] if large else [(500, 20), (40_000, 120), (300, 6000)]
    for shape in shapes:
        yield from _table_rows(folder, spectra(shape, random), random)


def contacts(size: int, random: np.random.Generator) -> np.ndarray:
    """Counts that fall as a power of the distance along a chromosome, in two compartments."""
    places, kind = np.arange(size), np.repeat(random.choice([-1, 1], size // 50), 50)
    rates = 1000 / (1 + abs(places - places[:, None])) * (1 + 0.4 * kind * kind[:, None])
    counts = np.triu(random.poisson(rates)).astype(np.float32)
    return counts + np.triu(counts, 1).T


def sensors(size: int, random: np.random.Generator) -> np.ndarray:
    """A rational quadratic kernel of points that cluster in three dimensions."""
    points = random.normal(size=(20, 3))[random.integers(20, size=size)] + random.normal(0, 0.3, (size, 3))
    return 1 / (1 + cdist(points, points, "sqeuclidean") / 0.2)


def sectors(size: int, random: np.random.Generator) -> np.ndarray:
    """The correlations of 750 days' returns, which follow a market and 25 sectors."""
    factors = random.normal(size=(26, 750))
    returns = factors[0] + factors[random.integers(1, 26, size)] + random.normal(0, 1.5, (size, 750))
    return np.corrcoef(returns, dtype=np.float32)


def spectra(shape: tuple[int, int], random: np.random.Generator) -> np.ndarray:
    """Mixtures of eight smooth peaks, with noise."""
    peaks = np.exp(-np.square((np.linspace(0, 1, shape[1]) - random.random((8, 1))) / 0.08))
    return random.gamma(2, size=(shape[0], 8)) @ peaks + random.normal(0, 0.1, shape)


def _best(action: Callable[[], Any]) -> tuple[float, Any]:
    return timed(action, 2)


def _matrix_rows(case: str, matrix: np.ndarray) -> Iterator[Row]:
    usual = RANK_100, _best(partial(randomized_svd, matrix, 100, random_state=0))[0]
    seconds, f = _best(partial(distmmf.factorize, matrix))
    yield Row(f"factorize, {case}", seconds, *usual, f"error {f.relative_error:.3f}")
    seconds, c = _best(partial(distmmf.compress, matrix))
    yield Row(f"compress, {case}", seconds, *usual, f"{c.nbytes / matrix.nbytes:.2%} of the bytes")
    old = len(matrix) * 49 // 50
    most = distmmf.factorize(matrix[:old, :old], appendable=True)
    yield Row(f"insert 2% more, {case}", _best(partial(distmmf.insert, most, rows=matrix[old:]))[0], *usual)

    x = np.ones((len(matrix), 20), matrix.dtype)
    for name, result in ("f", f), ("c", c):
        for columns, operand in ("1 column", x[:, 0].copy()), ("20 columns", x):
            dense = "the dense product", timed(partial(np.matmul, matrix, operand), 3)[0]
            yield Row(f"{name} @ {columns}, {case}", timed(partial(result.dot, operand), 3)[0], *dense)
        thin = matrix[:, :100].astype(float)
        from_factor = "a product of rank 100", _best(partial(np.matmul, thin, thin.T.copy()))[0]
        yield Row(f"{name}.to_dense, {case}", _best(result.to_dense)[0], *from_factor)


def _command(*arguments: Any) -> float:
    return min(run_command([*COMMAND, *arguments, "--log-level=error"])[0] for _ in range(2))


def _script(text: str, *arguments: Any) -> float:
    return min(run_command([sys.executable, "-c", text, *arguments])[0] for _ in range(2))


def _matrix_commands(folder: Path, matrix: np.ndarray) -> Iterator[Row]:
    source, old = folder / "matrix.npy", len(matrix) * 49 // 50
    np.save(source, matrix)
    np.save(folder / "rows.npy", matrix[old:])
    most = distmmf.factorize(matrix[:old, :old], appendable=True)
    f, c = folder / "f.zarr", folder / "c.zarr"
    usual = f"a script that loads it and takes {RANK_100}", _script(LOAD_AND_SVD, source)
    for name, arguments in {
        "factorize": (source, f, "--overwrite"),
        "compress": (source, c, "--overwrite"),
        "convert": (source, folder / "copy.zarr", "--overwrite"),
        "plan": (source,),
        "info": (f,),
        "verify": (c, source),
        "graph": (f, folder / "graph.csv", "--overwrite"),
        "compare": (f, f),
        "plot": (f, folder / "graph.png", "--overwrite"),
    }.items():
        yield Row(f"distmmf {name}, {len(matrix):,} rows", _command(name, *arguments), *usual)
    most.save(f, overwrite=True)
    seconds = run_command([*COMMAND, "insert", f, "--rows", folder / "rows.npy", "--log-level=error"])[0]
    yield Row(f"distmmf insert, {len(matrix):,} rows", seconds, *usual)


def _table_rows(folder: Path, table: np.ndarray, random: np.random.Generator) -> Iterator[Row]:
    case = f"{table.shape[0]:,} × {table.shape[1]:,}"
    gappy = np.where(random.random(table.shape) < 0.1, np.nan, table)
    counts = sparse.csr_array(np.where(table > np.quantile(table[:200], 0.95), table, 0))
    ours, theirs = distmmf.PPCA(8).fit(table), decomposition.PCA(8).fit(table)
    filler, frame = distmmf.PPCA(8).fit(gappy), pd.DataFrame(table).add_prefix("band ")

    def filled_by_means() -> np.ndarray:
        return SimpleImputer().fit_transform(gappy)

    def in_batches(model: Any) -> None:
        for batch in np.array_split(table, 10):
            model.partial_fit(batch)

    for name, (own, usual) in {
        "PPCA.fit": (lambda: distmmf.PPCA(8).fit(table), lambda: decomposition.PCA(8).fit(table)),
        "PPCA.fit, a DataFrame": (
            lambda: distmmf.PPCA(8).fit(frame),
            lambda: decomposition.PCA(8).fit(frame),
        ),
        "PPCA.fit, sparse": (lambda: distmmf.PPCA(8).fit(counts), lambda: decomposition.PCA(8).fit(counts)),
        "PPCA.fit, 10% gaps; theirs filled by means": (
            lambda: distmmf.PPCA(8).fit(gappy),
            lambda: decomposition.PCA(8).fit(filled_by_means()),
        ),
        "partial_fit, ten batches": (
            lambda: in_batches(distmmf.PPCA(8)),
            lambda: in_batches(decomposition.IncrementalPCA(8)),
        ),
        "FactorAnalysis.fit": (
            lambda: distmmf.FactorAnalysis(8).fit(table),
            lambda: decomposition.FactorAnalysis(8).fit(table),
        ),
        "transform": (lambda: ours.transform(table), lambda: theirs.transform(table)),
        "reconstruct": (
            lambda: ours.reconstruct(table),
            lambda: theirs.inverse_transform(theirs.transform(table)),
        ),
        "impute; theirs by means": (lambda: filler.impute(gappy), filled_by_means),
    }.items():
        yield Row(f"{name}, {case}", _best(own)[0], "scikit-learn", _best(usual)[0])

    np.save(source := folder / "table.npy", table)
    arguments = source, folder / "model.zarr", "-q", "8", "--scores", folder / "scores.npy", "--overwrite"
    usual = _script(LOAD_AND_PCA, source, folder / "theirs.npy")
    yield Row(f"distmmf ppca --scores, {case}", _command("ppca", *arguments), "a scikit-learn script", usual)
