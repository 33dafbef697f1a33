"""Arrays of NumPy and Dask, of any number of dimensions, seen as tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.sources.protocol import Source, digest, working_dtype
from distmmf.sources.staging import SENT_BYTES, Block, ScratchCopy, block_shape, copy_to_scratch

IN_MEMORY_BYTES = 2**26
"""Input up to this size is simply loaded."""
_MOST_ENTRIES = 2**50


def table_shape(shape: tuple[int, ...], sample_axis: int, name: str) -> tuple[int, int]:
    """The shape of an array once all but one of its dimensions are flattened."""
    if len(shape) < 2:
        advice = ", or --format condensed (format=) for SciPy's condensed distances" * len(shape)
        raise InputError(f"{name} has shape {shape}; rows and columns are needed{advice}")
    if 0 in shape:
        raise InputError(f"{name} is empty: its shape is {shape}")
    if prod(shape) > _MOST_ENTRIES:
        raise InputError(f"{name} claims the impossible shape {shape}; its header may be damaged")
    return int(shape[sample_axis]), int(prod(shape) // shape[sample_axis])


class ArraySource(Source):
    """A NumPy array, never copied whole."""

    def __init__(self, array: np.ndarray, name: str, sample_axis: int = 0) -> None:
        self.name, self.shape, self.chunks = name, table_shape(array.shape, sample_axis, name), (1, 1)
        self.dtype, self.stored_dtype = working_dtype(array.dtype, name), array.dtype
        self.array, self.grid_shape = np.moveaxis(array, sample_axis, 0).reshape(self.shape), array.shape

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        out[...] = self.array[rows, columns]
        return out

    def fingerprint(self) -> str:
        return digest(self.array)

    def prepare(self, job: Job) -> Source:
        if job.runner.in_process or self.array.nbytes <= SENT_BYTES:
            return self
        return copy_to_scratch(self, job, on_driver=True)


class DaskSource(Source):
    """A Dask array, which a job computes once, on the job's own client, into scratch.

    `folders` are those of the Zarr arrays that the graph reads, which would give zeros where they are not seen.
    """

    is_lazy = True

    def __init__(self, array: Any, name: str, sample_axis: int = 0, folders: Sequence[str] = ()) -> None:
        import dask.array

        if np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
        self.name, self.shape = name, table_shape(array.shape, sample_axis, name)
        self.dtype, self.stored_dtype = working_dtype(array.dtype, name), array.dtype
        if hasattr(dask.array.utils.meta_from_array(array), "toarray"):
            # Dask can neither turn nor join chunks of SciPy's sparse types.
            array = array.map_blocks(dense_values, meta=np.empty((0, 0), array.dtype))
        self.array = dask.array.moveaxis(array, sample_axis, 0).reshape(self.shape)
        self.chunks, self.grid_shape, self._folders = self.array.chunksize, array.shape, folders

    def mapped(self, change: Callable[[np.ndarray], None]) -> DaskSource:
        """The array after a function has changed each block in place."""
        changed = partial(_changed, change, self.dtype)
        return self.replace(array=self.array.map_blocks(changed, meta=np.empty((0, 0), self.dtype)))

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        out[...] = dense_values(self.array[rows, columns].compute())
        return out

    def fingerprint(self) -> str:
        """The graph's name. It does not change with the files behind the graph, so `prepare` confirms the values."""
        return digest(self.array.name)

    def prepare(self, job: Job) -> Source:
        import dask

        block = block_shape(self.shape, self.chunks, self.dtype.itemsize)
        copy = ScratchCopy(self, job, self.array.name, block).replace(is_lazy=False)
        values = self.array.rechunk(block).to_delayed().ravel()
        target = dask.delayed(copy.replace(row_labels=None, column_labels=None), traverse=False)
        tasks = [
            dask.delayed(_write_block)(target, *each) for each in zip(copy.blocks(), values, strict=True)
        ]
        self._require_folders(job)
        with job.runner.timed("Computing the Dask array"):
            digests = dask.compute(
                *tasks, scheduler="threads" if job.runner.in_process else job.runner.client
            )
        # Workers may have joined meanwhile.
        self._require_folders(job)
        job.confirm_input(digest(self.shape, digests))
        return copy

    def _require_folders(self, job: Job) -> None:
        unseen = partial(_first_unseen, self._folders)
        for worker, folder in (job.runner.everywhere(unseen) if self._folders else {}).items():
            if isinstance(folder, str):
                raise InputError(
                    f"the worker at {worker} cannot see {folder}, which {self.name} reads; every worker must see "
                    "the input at the same path or URL"
                )


def dense_values(values: Any) -> np.ndarray:
    """A plain array, with NaN where the values are masked."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(working_dtype(values.dtype, "the masked array")), np.nan)
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


def _first_unseen(folders: Sequence[str]) -> str | None:
    return next((folder for folder in folders if not any(Path(folder).glob("*"))), None)


def _changed(change: Callable[[np.ndarray], None], dtype: np.dtype, block: Any) -> np.ndarray:
    change(values := dense_values(block).astype(dtype))
    return values


def _write_block(copy: ScratchCopy, block: Block, values: Any) -> str:
    copy.write(block, values := dense_values(values))
    return digest(values)
