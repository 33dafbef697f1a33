"""What a result records of its matrix, for its checks and for the inserts to come."""

from __future__ import annotations

from dataclasses import asdict, fields, replace

import numpy as np
from scipy.sparse import coo_array

from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.random_matrix import held_out_entries
from distmmf.mmf.engine.sketch import Sketch
from distmmf.mmf.engine.survey import Survey
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source
from distmmf.sources.arrays import ArraySource
from distmmf.sources.protocol import Marks
from distmmf.sources.sparse import SparseSource, in_memory
from distmmf.sources.stored import StoredSource
from distmmf.sources.symmetry import Mending
from distmmf.store.lazy import LazyArray, StoredArray

Kept = Sketch | Source
"""What an appendable result keeps. A small or sparse matrix is its own sketch."""

MARK_PREFIX = "mark_"
MORE_PROBES = 8
"""They make the check of solves three times as sure, and come from the survey at no cost."""
CONFIRMING_PROBES = 32
MOST_CONFIRMING_ROUNDS = 4
ALLOWED_MISSTATEMENT = 0.005


def search_figures(f: Factorization) -> dict[str, float]:
    """The figures of a search, against which later inserts judge their drift."""
    return {"size": f.shape[0], "core_size": f.core_size, "relative_error": f.relative_error, "norm": f.norm}


def options_of(f: Factorization) -> Options:
    """Those of the last search; for a result that was truncated or made otherwise, its own order and core."""
    info, known = f.info, {field.name for field in fields(Options)}
    options = Options(**{name: value for name, value in info.get("options", {}).items() if name in known})
    if info.get("found_core_size") == f.core_size:
        return options
    return replace(options, order=f.order, core_size=f.core_size, tolerance=None)


def with_record(
    f: Factorization, matrix: Source, marks: Marks | None, absent_chunks: int, mending: Mending | None
) -> Factorization:
    """Add the labels, how the matrix was made, and the marks that tell whether its chunks are still the same."""
    info = {
        "source": matrix.name,
        "recipe": matrix.recipe and asdict(matrix.recipe),
        "absent_chunks": absent_chunks,
        "mending": mending,
        "found_core_size": f.core_size,
    }
    labelled = f if matrix.row_labels is None else f.replace(labels=matrix.row_labels)
    return labelled.annotated(info, {MARK_PREFIX + key: values for key, values in (marks or {}).items()})


def stored_marks(f: Factorization) -> Marks:
    return {
        key.removeprefix(MARK_PREFIX): values
        for key, values in f.extras.items()
        if key.startswith(MARK_PREFIX)
    }


def with_probes(
    f: Factorization, survey: Survey, seed: int, exponent: int, source: Source | None
) -> Factorization:
    """Add the random products of a surveyed matrix. Given a sparse `source`, confirm the stated error too."""
    # The survey's coordinates are the held-out columns of the sketch, folded. They are folded once more here.
    size, (places, signs) = f.shape[0], held_out_entries(seed, f.shape[0])
    vectors = np.zeros((size, MORE_PROBES))
    vectors[np.arange(size), places % MORE_PROBES] = signs
    products = np.ldexp(survey.coordinates.reshape(size, -1, MORE_PROBES).sum(axis=1), exponent)
    missed = (products - f @ vectors) / (f.norm or 1) * np.sqrt(MORE_PROBES)
    extras = {"probes": np.ldexp(survey.products, exponent), "missed_probes": missed.astype(np.float32)}
    f = f.annotated(extras=extras)
    return _with_confirmed_error(f, source, seed) if source is not None and source.is_sparse else f


def _with_confirmed_error(f: Factorization, source: Source, seed: int) -> Factorization:
    """The sparse route counts the fill-in that it drops as error, which is exact only if `H` has none of it.

    So the count is held against random products, and gives way if they contradict it.
    """
    matrix, random, stated = in_memory(source).matrix, np.random.default_rng(seed), f.relative_error**2
    squares = np.empty(0)
    for _ in range(MOST_CONFIRMING_ROUNDS if stated else 0):
        vectors = random.standard_normal((f.shape[0], CONFIRMING_PROBES))
        squares = np.r_[squares, np.square((matrix @ vectors - f @ vectors) / f.norm).sum(axis=0)]
        gap, deviation = abs(squares.mean() - stated), squares.std(ddof=1) / np.sqrt(len(squares))
        if gap < max(2 * ALLOWED_MISSTATEMENT * stated, 4 * deviation, 1e-12):
            return f
    if not len(squares):
        return f
    info = {**f.info, "standard_error": float(deviation / (2 * np.sqrt(squares.mean())))}
    return f.replace(level_errors=f.level_errors * (squares.mean() / stated), info=info)


def keeping(f: Factorization, kept: Kept) -> Factorization:
    """The result made appendable. A `Sketch` in scratch is copied when the job's result is stored."""
    if isinstance(kept, Sketch):
        parts = vars(kept.survey)
        values = kept.values.array if isinstance(kept.values, ArraySource) else kept.values
        lazy = {
            "sketch": values,
            "survey": np.column_stack(list(parts.values())).astype(np.float64, copy=False),
        }
        columns = [[name, part.dtype.name, list(part.shape[1:])] for name, part in parts.items()]
        form = {"form": "random", "seed": kept.seed, "exponent": kept.exponent, "survey": columns}
    elif kept.is_sparse:
        entries = in_memory(kept).matrix.tocoo()
        lazy, form = {"sketch": np.column_stack([*entries.coords, entries.data])}, {"form": "sparse"}
    else:
        lazy, form = {"sketch": kept.read(slice(None), slice(None))}, {"form": "dense"}
    return f.annotated({"sketch": form}, lazy={name: LazyArray(part) for name, part in lazy.items()})


def kept_by(f: Factorization) -> Kept:
    """The inverse of `keeping`. The values of a stored `Sketch` are left to the workers to read."""
    form, values = f.info["sketch"], f.lazy["sketch"]
    if form["form"] == "dense":
        return ArraySource(values.read(), "the kept matrix")
    if form["form"] == "sparse":
        rows, columns, data = values.read().T
        return SparseSource(
            coo_array((data, (rows.astype(np.int64), columns.astype(np.int64))), f.shape), "the kept matrix"
        )
    table, parts, first = f.lazy["survey"].read(), {}, 0
    for name, dtype, shape in form["survey"]:
        width = int(np.prod(shape))
        parts[name] = table[:, first : first + width].astype(dtype).reshape(-1, *shape)
        first += width
    source: Source = (
        StoredSource(values, "the sketch")
        if isinstance(values, StoredArray)
        else ArraySource(values.read(), "the sketch")
    )
    return Sketch(source, Survey(**parts), form["seed"], form["exponent"])
