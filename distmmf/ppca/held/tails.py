"""Recognize a table without labels in which every row has changed, as after rounding or a change of units.

No digest matches then, but the steps from row to row keep their shape. A *tail* holds those of a table's last rows,
in a few columns.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from distmmf.jobs.job import Job
from distmmf.ppca.summary import Summary
from distmmf.sources import Source
from distmmf.sources.passes import Passes

_ROWS, _LEAST_ROWS = 32, 8
_COLUMNS = 5
_SAME_SHAPE = 0.99


def take_tail(job: Job, source: Source, seen: Summary) -> dict[str, Any] | None:
    varying = np.flatnonzero(seen.squares > 0)
    if source.shape[0] < _LEAST_ROWS or not len(varying):
        return None
    # Neighbouring columns are cheap to read together.
    columns = varying[max(0, (len(varying) - _COLUMNS) // 2) :][:_COLUMNS]
    [steps] = job.runner.map("Reading the last rows", _last_steps, [columns], source)
    steps -= steps.mean(axis=0)
    lengths = np.linalg.norm(steps, axis=0)
    shapes = steps[:, lengths > 0] / lengths[lengths > 0]
    return {"columns": columns[lengths > 0].tolist(), "shapes": shapes.T.round(4).tolist()}


def has_tail(job: Job, source: Source, tail: dict[str, Any]) -> bool:
    """Whether most of the tail's columns have its shape, at one place anywhere in the table."""
    shapes = np.array(tail["shapes"])
    if not len(shapes) or shapes.shape[1] >= source.shape[0]:
        return False
    values = np.concatenate(Passes(job, source).map("Looking for revised rows", _take, tail["columns"]))
    agreeing = sum(_correlations(*each) > _SAME_SHAPE for each in zip(_steps(values).T, shapes, strict=True))
    return bool(np.any(agreeing > len(shapes) / 2))


def _last_steps(columns: np.ndarray, source: Source) -> np.ndarray:
    block = source.read(slice(max(0, source.shape[0] - _ROWS), None), slice(columns[0], columns[-1] + 1))
    return _steps(block[:, columns - columns[0]])


def _take(block: np.ndarray, _: object, columns: list[int]) -> np.ndarray:
    return block[:, columns]


def _steps(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.diff(values.astype(float), axis=0), posinf=0, neginf=0)


def _correlations(steps: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Of each run of steps with a shape of mean 0 and length 1."""
    ones, steps = np.ones(len(shape)), steps - np.median(steps)
    scatter = np.correlate(steps**2, ones) - np.correlate(steps, ones) ** 2 / len(ones)
    return np.correlate(steps, shape - shape.mean()) / np.sqrt(np.where(scatter > 0, scatter, np.inf))
