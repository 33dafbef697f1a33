"""Read a grown matrix's new rows, and check old ones against the probes that the factorization keeps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distmmf.jobs.job import Arrays, Job
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.mmf.engine.dense import read_panel, survey_columns
from distmmf.mmf.engine.intake import ScaledPanels
from distmmf.mmf.engine.plan import largest_core
from distmmf.mmf.engine.start import safe_exponent
from distmmf.mmf.engine.survey import probe_vectors
from distmmf.mmf.result.factorization import Factorization, Trunk
from distmmf.runtime.memory import panel_budget
from distmmf.sources import Source, compare_marks, open_panels, rounding_tolerance
from distmmf.sources.protocol import Marks, spans
from distmmf.sources.sparse import in_memory

CHANGE = {"float32": 3e-5, "float64": 1e-9}
"""A row that moved by more than this share of its norm has changed."""
TRUNK_ROOM = 0.7
"""Of the largest core's rows, as the bordered trunk is held twice as often."""
SPOT_SHARE = 1 / 64
MIRROR_COLUMNS = 8192


@dataclass(frozen=True)
class Border:
    """The new rows, divided by 2 to the power `exponent`."""

    exponent: int
    against_trunk: np.ndarray
    """(trunk rows, new): after the levels before the trunk."""
    among_themselves: np.ndarray | None
    """(new, new), unless they are too many for the trunk."""
    diagonal: np.ndarray
    squares: np.ndarray
    """(new,) of their entries in the old columns."""
    lost: np.ndarray
    """(new,) the part of `squares` that falls on the wavelets before the trunk."""
    probes: np.ndarray
    """(m, 4) every row's products with the probe vectors, if the trunk has room."""


@dataclass(frozen=True)
class Reading:
    border: Border
    changed_row: int | None
    """An old row that is no longer what it was."""
    is_symmetric: bool
    """Whether the new rows are finite and mirror the new columns."""


@dataclass(frozen=True)
class _Old:
    """What a task needs of the factorization."""

    size: int
    tuples: np.ndarray
    rotations: np.ndarray
    trunk_rows: np.ndarray
    has_room: bool
    """Whether the trunk can take the new rows."""
    needs_probes: bool


def read_border(
    f: Factorization,
    trunk: Trunk,
    source: Source,
    marks: tuple[Marks, Marks | None] | None,
    job: Job,
    memory: int,
) -> Reading:
    """Read a prepared source's new rows. Old rows are checked as the old and new `marks` suggest; without, all."""
    size, exponent = f.shape[0], safe_exponent(f.norm, source.dtype)
    added, panels = source.shape[0] - size, open_panels(source, job, panel_budget(memory))
    stops = np.array([stop for _, stop in panels.bounds])
    chosen = np.flatnonzero(stops > size)
    if not source.is_sparse:
        chosen = np.union1d(chosen, _suspect_panels(stops, size, marks))
    fine = slice(trunk.first_level)
    has_room = len(trunk.indices) + added <= TRUNK_ROOM * largest_core(memory)
    levels = np.array(f.tuples[fine]), f.rotations[fine].astype(source.dtype)
    old = _Old(size, *levels, trunk.indices, has_room, needs_probes=has_room and not source.is_sparse)
    shared = ScaledPanels(panels, exponent), old, rounding_tolerance(source)
    parts = job.step("border", "Reading the new rows", _read_panel, chosen.tolist(), *shared)

    stored = np.ldexp(f.extras["probes"], -exponent)
    found, sparse = stored.copy(), in_memory(source).matrix if source.is_sparse else None
    if sparse is not None:
        found = np.ldexp(sparse[:size, :size] @ probe_vectors(size), -exponent)
    for index, part in zip(chosen, parts, strict=True):
        found[panels.bounds[index][0] : stops[index]] = part["old_products"]
    moved = np.linalg.norm(found - stored, axis=1)
    changed = np.flatnonzero(~(moved <= CHANGE[source.dtype.name] * np.linalg.norm(stored, axis=1)))

    new = [part for part in parts if "lost" in part]

    def joined(key: str, *height: int) -> np.ndarray:
        return np.concatenate([np.empty((*height, 0)), *(part[key] for part in new)], axis=-1)

    probes = stored
    if old.needs_probes:
        probes = np.vstack(
            [stored + sum(part["gains"] for part in new), joined("products", stored.shape[1]).T]
        )
    elif sparse is not None:
        probes = np.ldexp(sparse @ probe_vectors(size + added), -exponent)
    border = Border(
        exponent=exponent,
        against_trunk=joined("against_trunk", len(trunk.indices)),
        among_themselves=joined("among_themselves", added) if has_room else None,
        diagonal=joined("diagonal"),
        squares=joined("squares"),
        lost=joined("lost"),
        probes=probes,
    )
    return Reading(
        border, int(changed[0]) if len(changed) else None, all(part["is_symmetric"] for part in new)
    )


def _suspect_panels(stops: np.ndarray, size: int, marks: tuple[Marks, Marks | None] | None) -> np.ndarray:
    """Those that hold a rewritten chunk, and a sample of the others. Extended chunks lie in the border's panels."""
    old_panels = np.arange(np.searchsorted(stops, size) + 1)
    changes = None if marks is None else compare_marks(*marks)
    if changes is None:
        return old_panels
    # A chunk that new rows extended is compared with its mirror image, unless that lies in a panel not read.
    border_start = np.r_[0, stops][np.searchsorted(stops, size, "right")]
    boxes = np.vstack([changes.changed, changes.extended[changes.extended[:, 0] < border_start]])
    firsts, lasts = (np.searchsorted(stops, ends, "right") for ends in (boxes[:, 2], boxes[:, 3] - 1))
    rewritten = [np.arange(first, last + 1) for first, last in set(zip(firsts, lasts, strict=True))]
    sample = np.random.default_rng(stops[-1]).choice(
        old_panels, 1 + int(SPOT_SHARE * len(old_panels)), replace=False
    )
    return np.concatenate([sample, *rewritten])


def _read_panel(index: int, panels: ScaledPanels, old: _Old, tolerance: float) -> Arrays:
    panel, (start, stop) = read_panel(panels, index), panels.bounds[index]
    upper, first_new = panel[: old.size], min(max(old.size, start), stop) - start
    survey = survey_columns(upper, start)
    result = {"old_products": survey["products"][:first_new]}
    if stop <= old.size:
        return result

    new, probes = slice(first_new, None), probe_vectors(panels.size).astype(panel.dtype)
    lower = panel[old.size :, new]
    result |= {
        "diagonal": panel[start:stop].diagonal()[new].astype(np.float64),
        "squares": survey["squares"][new],
    }
    if old.has_room:
        result["among_themselves"] = lower.astype(np.float64)
    with np.errstate(all="ignore"):  # What is not finite shows as asymmetry.
        result["is_symmetric"] = np.array(_mirrors_rows(panel, panels, start, tolerance))
        if old.needs_probes:
            result["products"] = survey["products"][new].T + probes[old.size :].T @ result["among_themselves"]
            result["gains"] = (upper[:, new] @ probes[start:stop][new]).astype(np.float64)
    rotate_rows(upper, old.tuples, old.rotations)
    against_trunk = upper[old.trunk_rows, new]
    upper[old.trunk_rows] = 0
    return result | {"against_trunk": against_trunk, "lost": survey_columns(upper, start)["squares"][new]}


def _mirrors_rows(panel: np.ndarray, panels: ScaledPanels, start: int, tolerance: float) -> bool:
    """Whether the panel equals the rows of the same numbers, by their products with probes."""
    source, own = panels.panels.source, slice(start, start + panel.shape[1])
    probes, gap, scale = probe_vectors(len(panel)).astype(panel.dtype), 0.0, 0.0
    for span in spans(len(panel), source.chunks[1] * max(1, MIRROR_COLUMNS // source.chunks[1])):
        mirror = source.read(span, own).T if panels.panels.transposed else source.read(own, span)
        products = panel[span].T @ probes[span]
        mirrored = (np.ldexp(mirror, -panels.exponent) if panels.exponent else mirror) @ probes[span]
        gap, scale = (
            np.hypot(gap, np.linalg.norm(products - mirrored)),
            np.hypot(scale, np.linalg.norm(products)),
        )
    return bool(gap <= tolerance * scale < np.inf)
