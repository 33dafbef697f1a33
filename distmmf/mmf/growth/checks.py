"""Check by random products that old entries are as they were, and that new rows mirror the new columns."""

from __future__ import annotations

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.mmf.engine.scaling import safe_exponent, scaled
from distmmf.mmf.engine.tiles import symmetric_strips
from distmmf.mmf.growth.blocks import window
from distmmf.mmf.record import stored_marks
from distmmf.mmf.result.factorization import Factorization
from distmmf.mmf.result.probes import probe_vectors
from distmmf.sources import Source, compare_marks, rounding_tolerance
from distmmf.sources.passes import Strip, StripPasses
from distmmf.sources.protocol import Marks
from distmmf.sources.symmetry import Mending

CHANGE = {"float32": 3e-5, "float64": 1e-9}
"""A row that moved by more than this share of its norm has changed."""
SPOT_SHARE = 1 / 64
MOST_GAIN = 2**20
"""New rows of more than this times the old norm need another scale."""
EMPTY_SHARE = 0.1
"""One side of the new rows counts as empty below this share of the other's norm."""


def first_changed_row(f: Factorization, matrix: Source, marks: Marks | None, job: Job) -> int | None:
    """An old row of a prepared matrix that is not what it was. Without the matrix's `marks`, all are reread."""
    size, exponent = f.shape[0], safe_exponent(f.norm, matrix.dtype)
    old = scaled(window(matrix, slice(0, size), slice(0, size)), exponent)
    strips = [(0, slice(0, size))] if matrix.is_sparse else _suspect_strips(f, old, marks, job)
    stored, changed = np.ldexp(f.extras["probes"], -exponent), []
    for (_, span), found in zip(strips, _products(old, strips, job, "Checking the old rows"), strict=True):
        moved = np.linalg.norm(found - stored[span], axis=1)
        is_same = moved <= CHANGE[matrix.dtype.name] * np.linalg.norm(stored[span], axis=1)
        changed += (span.start + np.flatnonzero(~is_same)[:1]).tolist()
    return min(changed, default=None)


def mirrors_new_rows(f: Factorization, matrix: Source, mending: Mending | None, job: Job) -> bool:
    """Whether the new rows are finite and, unless they are mended, equal to their mirror image."""
    old, new, exponent = (
        slice(0, f.shape[0]),
        slice(f.shape[0], matrix.shape[0]),
        safe_exponent(f.norm, matrix.dtype),
    )
    across, sides = slice(0, new.stop) if mending is None else old, {}
    for side, axis, block in (("lower", 0, (new, across)), ("upper", 1, (across, new))):
        part = scaled(window(matrix, *block), exponent)
        strips = [(axis, span) for span in StripPasses(job, part, axis).spans]
        sides[side] = np.concatenate(_products(part, strips, job, "Checking the new rows"))
    with np.errstate(all="ignore"):
        norms = {side: np.linalg.norm(products) for side, products in sides.items()}
        gap = np.linalg.norm(sides["lower"] - sides["upper"])
    if mending is None:
        is_in_range = norms["lower"] < MOST_GAIN * np.ldexp(f.norm or np.inf, -exponent)
        return bool(is_in_range and gap <= rounding_tolerance(matrix) * norms["lower"])
    for side, other in (("lower", "upper"), ("upper", "lower")):
        if mending != other and norms[side] < EMPTY_SHARE * norms[other]:
            how = (
                "averaged with its transpose"
                if mending == "average"
                else f"mirrored from its {mending} triangle"
            )
            raise InputError(
                f"The factorized matrix was {how}, but the new entries of {matrix.name} are in its {other} triangle."
            )
    return bool(np.isfinite(sum(norm for side, norm in norms.items() if mending in (side, "average"))))


def _suspect_strips(f: Factorization, old: Source, marks: Marks | None, job: Job) -> list[tuple[int, slice]]:
    """The axes and spans of the strips that hold a rewritten chunk, and of a sample of the others."""
    passes = symmetric_strips(old, job)
    axis, size, changes = passes.axis, old.shape[0], compare_marks(stored_marks(f), marks)
    if changes is None:
        return [(axis, span) for span in passes.spans]
    count = len(passes.spans)
    chosen = np.zeros(count, bool)
    chosen[np.random.default_rng(size).choice(count, 1 + int(SPOT_SHARE * count), replace=False)] = True
    # The chunks that new rows extended meet every strip, so they are checked by one strip across.
    boxes = changes.extended.reshape(-1, 2, 2)
    is_across = (boxes[:, 1 - axis, 1] == size) & (boxes[:, axis, 1] < size)
    for start, stop in np.unique(
        np.r_[changes.changed.reshape(-1, 2, 2), boxes[~is_across]][:, axis], axis=0
    ):
        chosen[start // passes.length : -(-stop // passes.length)] = True
    across = [(1 - axis, slice(boxes[is_across, 1 - axis, 0].min(), size))] if is_across.any() else []
    return across + [(axis, span) for span, is_chosen in zip(passes.spans, chosen, strict=True) if is_chosen]


def _products(source: Source, strips: list[tuple[int, slice]], job: Job, label: str) -> list[np.ndarray]:
    if not source.is_sparse:
        return job.runner.map(label, _strip_products, strips, source)
    whole = source.read_sparse(slice(0, source.shape[0]))
    by_axis = {
        axis: (whole.T if axis else whole) @ probe_vectors(source.shape[1 - axis]) for axis, _ in strips[:1]
    }
    return [by_axis[axis][span] for axis, span in strips]


def _strip_products(task: tuple[int, slice], source: Source) -> np.ndarray:
    """The products of some rows, or columns, with the probe vectors."""
    axis, span = task
    probes = probe_vectors(source.shape[1 - axis]).astype(source.dtype, copy=False)
    products = np.zeros((span.stop - span.start, probes.shape[1]))
    with np.errstate(all="ignore"):  # An entry that is not finite shows as a difference.
        for part, tile in Strip(source, axis, span).tiles():
            products += (probes[part].T @ tile).T if axis else tile @ probes[part]
    return products
