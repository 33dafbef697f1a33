"""Arrays that lie in a file as they would in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distmmf.runtime import workspace
from distmmf.sources.protocol import spans
from distmmf.sources.readers.byte_ranges import Extent, Files, LocalFile
from distmmf.sources.readers.input_file import InputFile


def read_runs(file: InputFile, starts: np.ndarray, dtype: np.dtype, out: np.ndarray) -> None:
    """Fill each row of `out` with the numbers of type `dtype` that begin at its byte in `starts`, which ascend."""
    length, steps = out.shape[1] * dtype.itemsize, np.diff(starts)
    is_direct = out.dtype == dtype and out[0].flags.c_contiguous
    if is_direct and out.flags.c_contiguous and (steps == length).all():
        _read_into(file, starts[:1].tolist(), [out])
        return
    # Reading what lies between two runs costs less than another request, up to this many bytes.
    widest_gap, band_bytes = (2**14, 2**19) if file.is_local else (2**20, 2**25)
    step = int(steps.mean()) + 1 if len(steps) else length
    if step - length > widest_gap:
        runs = out if is_direct else workspace(out.shape, dtype)
        _read_into(file, starts.tolist(), runs)
        if runs is not out:
            out[...] = runs
        return
    for rows in spans(len(out), max(1, band_bytes // step)):
        offsets = starts[rows] - starts[rows.start]
        band = workspace(int(offsets[-1]) + length, np.uint8)
        _read_into(file, [int(starts[rows.start])], [band])
        out[rows] = sliding_window_view(band, length)[offsets].view(dtype)


def _read_into(file: InputFile, starts: list[int], targets: Sequence[np.ndarray] | np.ndarray) -> None:
    if file.is_local:
        with LocalFile(file.url) as local:
            for start, target in zip(starts, targets, strict=True):
                local.read_into(start, target)
        return
    folder, _, key = file.url.rpartition("/")
    extents = [Extent(key, start, target.nbytes) for start, target in zip(starts, targets, strict=True)]
    for data, target in zip(Files(folder).fetch(extents, targets[0].nbytes), targets, strict=True):
        target[...] = np.frombuffer(data, target.dtype).reshape(target.shape)
