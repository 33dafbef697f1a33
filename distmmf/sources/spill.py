"""Values that can be parsed only once, from start to end. They are kept in memory or, if many, in a temporary file."""

from __future__ import annotations

import logging
import tempfile
import weakref
from collections.abc import Iterable
from itertools import chain

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.runtime import workspace
from distmmf.sources.arrays import IN_MEMORY_BYTES, ArraySource
from distmmf.sources.protocol import Source, digest, spans, working_dtype
from distmmf.sources.staging import copy_to_scratch
from distmmf.store.files import LocalFile


def collect_rows(strips: Iterable[np.ndarray], name: str, width: int | None = None) -> Source:
    """The strips' values, which have one type, as rows of this width or else of their own."""
    strips, held, size = iter(strips), [], 0
    for strip in strips:
        held.append(strip)
        if (size := size + strip.nbytes) > IN_MEMORY_BYTES:
            logging.getLogger("distmmf").info("Streaming %s through %s", name, tempfile.gettempdir())
            released = (held.pop(0) for _ in range(len(held)))
            return SpilledSource(chain(released, strips), name, width or strip.shape[1])
    if not size:
        raise InputError(f"{name} is empty: it has no rows of numbers")
    return ArraySource(np.concatenate(held).reshape(-1, width or strip.shape[1]), name)


def load_if_small(source: Source) -> Source:
    """A small source is decoded once, here, so that its faults show at once and no worker needs its files."""
    if source.nbytes > IN_MEMORY_BYTES:
        return source
    loaded = ArraySource(source.read(slice(None), slice(None)), source.name)
    loaded._describe_like(source)
    return loaded.replace(chunks=(1, 1), has_dropped=source.has_dropped, is_symmetric=source.is_symmetric)


class SpilledSource(Source):
    """Rows in a file without a name, which goes with this object or its process."""

    def __init__(self, strips: Iterable[np.ndarray], name: str, width: int) -> None:
        file, digests = tempfile.TemporaryFile(), []  # noqa: SIM115
        self._file = LocalFile(file.fileno())
        weakref.finalize(self._file, file.close)
        for strip in map(np.ascontiguousarray, strips):
            file.write(strip.data)
            digests.append(digest(strip))
        file.flush()
        self.name, self.shape, self.chunks = (
            name,
            (file.tell() // (width * strip.itemsize), width),
            (1, width),
        )
        self.dtype, self.stored_dtype, self._digest = (
            working_dtype(strip.dtype, name),
            strip.dtype,
            digest(digests),
        )

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        for band in spans(len(out), max(1, 2**19 // self.shape[1])):
            whole = workspace((band.stop - band.start, self.shape[1]), self.stored_dtype or self.dtype)
            self._file.read_into((rows.start + band.start) * whole[0].nbytes, whole)
            out[band] = whole[:, columns]
        return out

    def fingerprint(self) -> str:
        return self._digest

    def prepare(self, job: Job) -> Source:
        return self if job.runner.in_process else copy_to_scratch(self, job, on_driver=True)
