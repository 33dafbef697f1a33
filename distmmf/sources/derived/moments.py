"""One pass over a table for what centres and scales it."""

from __future__ import annotations

import operator
from abc import abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime import workspace
from distmmf.sources.arrays import ArraySource
from distmmf.sources.protocol import Source, describe_entry, spans
from distmmf.sources.staging import SENT_BYTES, block_shape, read_reused
from distmmf.sources.views import View

if TYPE_CHECKING:
    from distmmf.jobs.job import Job


@dataclass(frozen=True)
class Moments:
    """For each column: how many values it has, their mean, and the sum of their squared deviations."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    def __add__(self, other: Moments) -> Moments:
        count, shift = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + shift * (shift * self.count * share)
        return Moments(count, self.mean + shift * share, squares)


class Measured(View):
    """A view that needs a pass over its base: on the job's workers, or here if it is read unprepared."""

    _measured: Any = None
    _is_prepared = False

    @abstractmethod
    def _measure(self, job: Job | None) -> Any:
        """Make the pass."""

    @property
    def measured(self) -> Any:
        if self._measured is None:
            self._measured = self._measure(None)
        return self._measured

    def prepare(self, job: Job) -> Source:
        base = self.base.prepare(job)
        if base.nbytes <= SENT_BYTES and not (base.is_sparse or isinstance(base, ArraySource)):
            # Every block reads the base again.
            whole = ArraySource(base.read(slice(None), slice(None)), base.name)
            base = whole.replace(row_labels=base.row_labels, column_labels=base.column_labels)
        prepared = self.replace(base=base, chunks=self._chunks_over(base), _is_prepared=True)
        if not self._is_prepared:
            prepared._measured = prepared._measure(job)
        return prepared


def sum_over(job: Job | None, label: str, function: Any, items: list[Any], *shared: Any) -> Any:
    """The sum of `function(item, *shared)`, by a job's workers if there is one."""
    if job is None or len(items) == 1:
        return reduce(operator.add, (function(item, *shared) for item in items))
    return job.runner.reduce(label, function, items, operator.add, *shared)


def row_strips(table: Source) -> list[slice]:
    return spans(table.shape[0], block_shape(table.shape, table.chunks, 8)[0])


def column_blocks(table: Source) -> list[slice]:
    return spans(table.shape[1], block_shape(table.shape, table.chunks, 8)[1])


def measure_columns(table: Source, job: Job | None, gap_remedy: str | None) -> Moments:
    """A table's moments. Infinity is refused, and so is a gap unless `gap_remedy` is None."""
    return sum_over(job, "Measuring columns", _strip_moments, row_strips(table), table, gap_remedy)


def _strip_moments(rows: slice, table: Source, gap_remedy: str | None) -> Moments:
    parts = []
    for columns in column_blocks(table):
        block = read_reused(table, rows, columns)
        finite = np.isfinite(block)
        is_whole = finite.all()
        if not is_whole and (refused := ~finite if gap_remedy else np.isinf(block)).any():
            row, column = divmod(int(refused.argmax()), block.shape[1])
            place = describe_entry(table, rows.start + row, columns.start + column)
            if np.isinf(block[row, column]):
                raise InputError(f"{table.name} has {block[row, column]} at {place}; values must be finite")
            raise InputError(f"{table.name} has a gap at {place}; {gap_remedy}")
        # Measured from one of its own values, a constant column has exactly no spread.
        origin = block[0] if is_whole else np.nan_to_num(np.fmax.reduce(block))
        values = np.subtract(block, origin, out=workspace(block.shape, np.float64), dtype=np.float64)
        count = np.full(block.shape[1], len(block)) if is_whole else finite.sum(axis=0)
        if not is_whole:
            values[~finite] = 0
        mean = values.sum(axis=0) / np.maximum(count, 1)
        np.subtract(values, mean, out=values, where=True if is_whole else finite)
        parts.append((count, origin + mean, np.einsum("ij,ij->j", values, values)))
    return Moments(*map(np.concatenate, zip(*parts, strict=True)))
