"""CIFTI-2 files, such as .dconn.nii connectomes. NiBabel reads the header, and the values are plain bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.boxes import BoxSource, column_major
from distmmf.sources.labels import as_labels
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers import cf
from distmmf.sources.readers.claims import require_uncompressed
from distmmf.sources.readers.input_file import InputFile, import_extra
from distmmf.sources.readers.raw import RawArray

SIGNATURES: tuple[bytes, ...] = (b"\x1c\x02\0\0n+2\0", b"\0\0\x02\x1cn+2\0")
_CORNER = slice(0, 256)


def read_cifti(file: InputFile, role: Role, options: ReadOptions) -> Source:
    with file.open() as stream:
        if not stream.read(8).startswith(SIGNATURES):
            raise InputError(
                f"{file.name} is no CIFTI-2 file; for a NIfTI volume, pass its voxels as an array"
            )
        require_uncompressed(file)
        stream.seek(0)
        image = import_extra("nibabel", "cifti", file.name).Cifti2Image.from_stream(stream)
    stored, axes = image.dataobj, [image.header.get_axis(axis) for axis in range(image.ndim)]
    reader = RawArray(file, file.name, stored.offset, image.shape[::-1], stored.dtype)
    is_connectome = len(axes) == 2 and axes[0] == axes[1]
    source = column_major(reader)
    if (
        is_connectome
        and role in ("matrix", "graph")
        and np.allclose(corner := source.read(_CORNER, _CORNER), corner.T, equal_nan=True)
    ):
        # The job requires symmetry, under which the file's rows serve as they lie.
        source = BoxSource(reader)
    source = cf.decoded(
        source, {"scale_factor": stored.slope, "add_offset": stored.inter}, options, is_netcdf=False
    )
    rows = _labels(axes[0])
    columns = rows if is_connectome else _labels(axes[1]) if len(axes) == 2 else None
    return source.replace(row_labels=rows, column_labels=columns)


def _labels(axis: Any) -> np.ndarray:
    """Times, the names of parcels or maps, or such places as "CORTEX_LEFT 17" and "THALAMUS_LEFT 51 50 40"."""
    if not hasattr(axis, "name"):
        return axis.time
    if not hasattr(axis, "vertex"):
        return as_labels(axis.name)
    places = zip(axis.name.tolist(), axis.vertex.tolist(), axis.voxel.tolist(), strict=True)
    return as_labels(
        [
            " ".join(
                map(str, [structure.removeprefix("CIFTI_STRUCTURE_"), *(voxel if vertex < 0 else [vertex])])
            )
            for structure, vertex, voxel in places
        ]
    )
