"""Views that need one pass over a table, for what centres and scales it."""

from __future__ import annotations

import operator
from abc import abstractmethod
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import ArraySource
from distmmf.sources.moments import Moments, block_moments
from distmmf.sources.protocol import Source, describe_entry, spans
from distmmf.sources.staging import SENT_BYTES, block_shape, read_reused
from distmmf.sources.views import View

if TYPE_CHECKING:
    from distmmf.jobs.job import Job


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


def row_blocks(table: Source) -> list[slice]:
    return spans(table.shape[0], block_shape(table.shape, table.chunks, 8)[0])


def column_blocks(table: Source) -> list[slice]:
    return spans(table.shape[1], block_shape(table.shape, table.chunks, 8)[1])


def measure_columns(table: Source, job: Job | None, gap_remedy: str | None) -> Moments:
    """A table's moments. Infinity is refused, and so is a gap unless `gap_remedy` is None."""
    return sum_over(job, "Measuring columns", _strip_moments, row_blocks(table), table, gap_remedy)


def _strip_moments(rows: slice, table: Source, gap_remedy: str | None) -> Moments:
    parts = []
    for columns in column_blocks(table):
        block = read_reused(table, rows, columns)
        moments = block_moments(block)
        is_sound = np.isfinite(moments.squares).all() and not (
            gap_remedy and (moments.count < len(block)).any()
        )
        if not is_sound and (refused := ~np.isfinite(block) if gap_remedy else np.isinf(block)).any():
            row, column = divmod(int(refused.argmax()), block.shape[1])
            place = describe_entry(table, rows.start + row, columns.start + column)
            if np.isinf(block[row, column]):
                raise InputError(f"{table.name} has {block[row, column]} at {place}; values must be finite")
            raise InputError(f"{table.name} has a gap at {place}; {gap_remedy}")
        parts.append((moments.count, moments.mean, moments.squares))
    return Moments(*map(np.concatenate, zip(*parts, strict=True)))
