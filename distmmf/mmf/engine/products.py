"""Sketch `C = Z Zᵀ` from its thin factor. Only the links need entries, and rough ones will do for them."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from distmmf.jobs.job import Arrays, Job
from distmmf.mmf.engine.random_matrix import HELD_OUT, WIDTH, random_rows
from distmmf.mmf.engine.rows import Rows, new_rows
from distmmf.mmf.engine.survey import coordinates_of
from distmmf.mmf.engine.tiles import sum_strip, symmetric_strips, within
from distmmf.mmf.result.probes import probe_vectors
from distmmf.sources import Source
from distmmf.sources.derived.gram import Gram
from distmmf.sources.passes import Strip, StripPasses, add

DEEPEST_FACTOR = 2048
LEAST_SIZE = 16384
"""Below this, computing all entries exactly takes less time than the search."""
LINKED_SHARE = 0.9
"""Links are read off the leading directions of `Z` that hold this share of the matrix's squares."""
LEAST_DIRECTIONS = 128
PROJECTED_ROWS = 2048


class Projections(NamedTuple):
    """`Zᵀ` times `Z`, `W` and the probe vectors."""

    inner: np.ndarray
    random: np.ndarray
    probes: np.ndarray


def thin_factor(source: Source) -> Source | None:
    """The source's factor, if products by way of it are cheap."""
    factor = source.factor()
    return (
        factor
        if factor is not None and factor.shape[1] <= min(DEEPEST_FACTOR, factor.shape[0] // 4)
        else None
    )


def projections_of(factor: Source, job: Job, seed: int = 0) -> Projections:
    # One tree of sums, whatever the cluster, as their rounding reaches the graph.
    runs = StripPasses(job, factor, length=PROJECTED_ROWS).spans
    reduce = partial(job.runner.reduce, "Reading the factor", _project_rows, runs, add, factor, seed)
    return job.checkpoint("projections", reduce, Projections)


def sketch_product(
    factor: Source, dtype: np.dtype, job: Job, seed: int, sample: np.ndarray, folder: str
) -> tuple[Rows, list[Arrays]]:
    """The sketch's values, in a folder of scratch, and what `sum_strip` would have found in each run of rows."""
    projections, passes = projections_of(factor, job, seed), StripPasses(job, factor)
    values, vectors = np.linalg.eigh(projections.inner)
    squares = np.cumsum(np.square(values / _scale(projections)))
    dropped = int(np.searchsorted(squares, (1 - LINKED_SHARE) * squares[-1]))
    leading = vectors[:, max(0, min(dropped, len(values) - LEAST_DIRECTIONS)) :]
    sketch = new_rows(job, folder, passes.spans, WIDTH, dtype)
    rough = new_rows(job, f"{folder}/rough", passes.spans, leading.shape[1], np.dtype(np.float32))
    parts = passes.step("sketch", "Sketching", _sketch_rows, projections, leading, sample, sketch, rough)

    found = symmetric_strips(Gram(rough, rough.dtype, factor.name), job).step(
        "links", "Linking the rows", _links
    )
    links = {key: np.concatenate([part[key] for part in found]) for key in found[0]}
    with np.errstate(over="ignore"):  # The magnitude will call for scaling.
        links["strengths"] = links["strengths"] * np.square(_scale(projections))
    sampled = np.concatenate([part["sampled"] for part in parts])
    for run, part in zip(passes.spans, parts, strict=True):
        part |= {"block": sampled @ part["sampled"].T} | {key: links[key][run] for key in links}
    return sketch, parts


def _scale(projections: Projections) -> np.float64:
    """The trace of the matrix, by which its rough entries are divided to fit float32."""
    return np.float64(projections.inner.trace() or 1)


def _project_rows(run: slice, factor: Source, seed: int) -> Projections:
    rows, probes = Strip(factor, 0, run).read(), probe_vectors(factor.shape[0])[run]
    return Projections(rows.T @ rows, (random_rows(seed, run).T @ rows).T, rows.T @ probes)


def _sketch_rows(
    strip: Strip,
    projections: Projections,
    leading: np.ndarray,
    sample: np.ndarray,
    out: Rows,
    rough: Rows,
) -> Arrays:
    rows = strip.read()
    with np.errstate(over="ignore", invalid="ignore"):  # The magnitude will call for scaling.
        sketch, diagonal = rows @ projections.random, np.einsum("ij,ij->i", rows, rows)
        out.write(strip.span, sketch)
        rough.write(strip.span, rows @ leading / np.sqrt(_scale(projections)))
        return {
            "squares": np.einsum("ij,ij->i", rows @ projections.inner, rows).clip(0),
            "products": rows @ projections.probes,
            "diagonal": diagonal,
            "coordinates": coordinates_of(sketch[:, HELD_OUT]),
            "magnitude": diagonal.max(),
            "sampled": rows[within(sample, strip.span)],
        }


def _links(strip: Strip) -> Arrays:
    part = sum_strip(strip, 0)
    return {key: part[key] for key in ("neighbours", "strengths")}
