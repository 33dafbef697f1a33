"""Open a grown input as the first one was opened, and notice where the two disagree."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from distmmf import sources
from distmmf.errors import InputError
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source
from distmmf.sources.recipe import Recipe, input_kind, split_options

_FROM_TABLES = ("covariance", "correlation", "kernel")
_CORNER = 8


def recipe_of(f: Factorization) -> Recipe | None:
    """None for a result of format 1, or of the paper's algorithms."""
    stored = f.info.get("recipe")
    return None if stored is None else Recipe.from_json(stored)


def open_grown(f: Factorization, data: Any, options: dict[str, Any], derivation: str | None = None) -> Source:
    """The grown matrix. What `options` and `derivation` leave unsaid is taken from the factorization's recipe."""
    recipe = recipe_of(f)
    if recipe is None or isinstance(data, Source):
        return _apply(derivation or "open_matrix", data, options)
    reading, parameters = split_options(options)
    if input_kind(data) == recipe.input_kind:
        reading = recipe.reading | reading
    steps = list(recipe.derivations)
    if derivation and [derivation] != [name for name, _ in steps[-1:]]:
        steps = [(derivation, {})]
    elif not derivation and steps and steps[0][0] in _FROM_TABLES:
        data, reading = sources.open_table(data, **reading), {}
        if _looks_symmetric(data):  # It is the derived matrix itself, computed by other means.
            steps = []
    steps = steps or [("open_matrix", {})]
    steps[-1] = steps[-1][0], steps[-1][1] | parameters
    for function, stored in steps:
        data, reading = _apply(function, data, stored | reading), {}
    return data


def require_made_alike(f: Factorization, matrix: Source) -> None:
    """Refuse a matrix whose old entries differ from the factorized ones because it was made in another way."""
    recipe, remedy = recipe_of(f), "factorize with --overwrite (overwrite=True) to replace the result"
    if recipe is not None and matrix.recipe is not None and not recipe.gives_entries_of(matrix.recipe):
        raise InputError(
            f"The factorized matrix was {recipe}, but this one is {matrix.recipe}, and their old entries differ. "
            f"Give the input alone, which is then opened as before; or {remedy}."
        )
    old_name = f.info.get("source")
    if recipe is None and old_name and _derivation_in(old_name) != _derivation_in(matrix.name):
        raise InputError(
            f"The factorized matrix was {old_name}, but this one is {matrix.name}, and their old entries differ. "
            f"Repeat the --as and the options of the first run; or {remedy}."
        )


def _apply(function: str, data: Any, options: dict[str, Any]) -> Source:
    if function not in sources.__all__:
        raise InputError(f"The factorized matrix was made by {function!r}, which this version lacks.")
    if function == "open_matrix" and (others := split_options(options)[1]):
        raise InputError(f"{', '.join(others)} does not apply, as the factorized matrix was not derived.")
    return getattr(sources, function)(data, **options)


def _looks_symmetric(table: Source) -> bool:
    if table.shape[0] != table.shape[1]:
        return False
    corner = table.read(slice(_CORNER), slice(_CORNER))
    return np.allclose(corner, corner.T, rtol=1e-3, atol=0)


def _derivation_in(name: str) -> str | None:
    """Format 1 records it only in the matrix's name, as in "the normalized Laplacian of roads.edges"."""
    found = re.match(r"the (.*?(?:Laplacian|kernel|covariance|correlation|diffusion)) of ", name)
    return found[1] if found else None
