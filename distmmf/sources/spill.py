"""Streams of rows, parsed once and kept: in memory if they are small, else in a temporary file."""

from __future__ import annotations

import logging
import tempfile
import weakref
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime import workspace
from distmmf.sources.arrays import IN_MEMORY_BYTES, ArraySource, Box, GridSource
from distmmf.sources.protocol import Source, digest, spans
from distmmf.sources.staging import copy_to_scratch
from distmmf.store.files import LocalFile

if TYPE_CHECKING:
    from distmmf.jobs.job import Job


def collect_rows(strips: Iterable[np.ndarray], name: str) -> Source:
    """A source of the rows of all the strips, which have one type and width."""
    strips, held, size = iter(strips), [], 0
    for strip in strips:
        held.append(strip)
        if (size := size + strip.nbytes) > IN_MEMORY_BYTES:
            logging.getLogger("distmmf").info("Streaming %s through %s", name, tempfile.gettempdir())
            return SpilledSource(chain((held.pop(0) for _ in range(len(held))), strips), name)
    if not size:
        raise InputError(f"{name} is empty: it has no rows of numbers")
    return ArraySource(np.concatenate(held), name)


def in_rows_of(width: int, column: Source) -> Source:
    """The entries of one column, as rows of this width."""
    runs = spans(column.shape[0], max(1, 2**20 // width) * width)
    return collect_rows((column.read(run, slice(0, 1)).reshape(-1, width) for run in runs), column.name)


def load_if_small(source: Source) -> Source:
    """A small source is decoded once, here, so that its faults show at once and no worker needs its files."""
    if source.nbytes > IN_MEMORY_BYTES:
        return source
    loaded = ArraySource(source.read(slice(None), slice(None)), source.name)
    loaded._describe_like(source)
    return loaded.replace(chunks=(1, 1), has_dropped=source.has_dropped, is_symmetric=source.is_symmetric)


class SpilledSource(GridSource):
    """Rows in a file without a name, which goes with this object or its process."""

    def __init__(self, strips: Iterable[np.ndarray], name: str) -> None:
        self._file = file = tempfile.TemporaryFile()  # noqa: SIM115
        self._local = LocalFile(file.fileno())
        weakref.finalize(self._local, file.close)
        rows, digests = 0, []
        for strip in map(np.ascontiguousarray, strips):
            file.write(strip.data)
            rows += len(strip)
            digests.append(digest(strip))
        file.flush()
        self._digest, self._stored = digest(digests), strip.dtype
        super().__init__(name, (rows, strip.shape[1]), (1, strip.shape[1]), strip.dtype, 0)

    def _fill(self, box: Box, out: np.ndarray) -> None:
        (rows, columns), width = box, self.shape[1]
        for band in spans(len(out), max(1, 2**19 // width)):
            whole = workspace((band.stop - band.start, width), self._stored)
            self._local.read_into((rows.start + band.start) * whole[0].nbytes, whole)
            out[band] = whole[:, columns]

    def fingerprint(self) -> str:
        return self._digest

    def prepare(self, job: Job) -> Source:
        return self if job.runner.in_process else copy_to_scratch(self, job, on_driver=True)
