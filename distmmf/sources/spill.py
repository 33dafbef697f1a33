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
from distmmf.sources.arrays import ArraySource, Box, GridSource
from distmmf.sources.protocol import Source, digest
from distmmf.sources.readers.byte_ranges import LocalFile
from distmmf.sources.staging import copy_to_scratch

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

IN_MEMORY_BYTES = 2**26


def collect_rows(strips: Iterable[np.ndarray], name: str) -> Source:
    """A source of the rows of all the strips, which have one type and width."""
    strips, held, size = iter(strips), [], 0
    for strip in strips:
        held.append(strip)
        if (size := size + strip.nbytes) > IN_MEMORY_BYTES:
            logging.getLogger("distmmf").info("Streaming %s through %s", name, tempfile.gettempdir())
            return SpilledSource(chain((held.pop(0) for _ in range(len(held))), strips), name)
    if not held:
        raise InputError(f"{name} is empty: it has no rows of numbers")
    return ArraySource(np.concatenate(held), name)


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
        self._local.read_box(0, self.grid_shape, self._stored, box, out)

    def fingerprint(self) -> str:
        return self._digest

    def prepare(self, job: Job) -> Source:
        return self if job.runner.in_process else copy_to_scratch(self, job, on_driver=True)
