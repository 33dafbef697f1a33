"""Drafts of Zarr stores, whose chunks the tasks write themselves."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from distmmf.errors import InputError
from distmmf.jobs.identity import digest_of
from distmmf.jobs.job import Job
from distmmf.jobs.records import Arrays
from distmmf.jobs.scratch import DamagedScratchError
from distmmf.jobs.visibility import blind_worker
from distmmf.runtime import workspace
from distmmf.sources.writers.template import Template, Variable
from distmmf.store.contents import METADATA, to_json
from distmmf.store.files import as_bytes
from distmmf.store.folder import Bytes, Folder
from distmmf.store.publishing import Draft

# With this attribute, a reader knows that an absent chunk was lost. NetCDF could not take it as a boolean.
_COMPLETE = {"distmmf_all_chunks_written": 1}


@dataclass(frozen=True)
class ChunkWriter:
    """Writes one array of a draft; the array without a name is the store itself.

    Zarr writes the metadata. Its own encoding of the chunks copies them, which slows a conversion.
    """

    folder: Folder
    variable: Variable
    chunks: tuple[int, ...]
    compress: bool

    def metadata(self, attributes: dict[str, Any]) -> dict[str, Any]:
        import zarr

        files: dict[str, Any] = {}
        zarr.create_array(
            files,
            shape=self.variable.shape,
            chunks=self.chunks,
            dtype=self.variable.dtype,
            fill_value=np.nan if self.variable.dtype.kind == "f" else 0,
            compressors=zarr.codecs.ZstdCodec(checksum=True) if self.compress else None,
            dimension_names=self.variable.dims or None,
            attributes=json.loads(to_json(attributes | _COMPLETE)),
            zarr_format=3,
        )
        return json.loads(files[METADATA].to_bytes())

    def write(self, values: np.ndarray, *origin: int) -> list[tuple[str, int, str]]:
        """Write whole chunks from `origin` on. Returns each file's path, size and checksum."""
        written = []
        origin += (0,) * (values.ndim - len(origin))
        for corner in product(
            *(range(0, size, step) for size, step in zip(values.shape, self.chunks, strict=True))
        ):
            cell = (
                (first + start) // step
                for first, start, step in zip(origin, corner, self.chunks, strict=True)
            )
            path = "/".join([self.variable.name, "c", *map(str, cell)]).lstrip("/")
            data = self._encode(values[tuple(map(slice, corner, np.add(corner, self.chunks)))])
            self.folder.write(path, [data])
            written.append((path, len(data), xxh3_128_hexdigest(data)))
        return written

    def _encode(self, part: np.ndarray) -> Bytes:
        chunk, dtype = part, self.variable.dtype.newbyteorder("<")
        if part.shape != self.chunks or part.dtype != dtype or not part.flags.c_contiguous:
            chunk = workspace(self.chunks, dtype)
            if part.shape != self.chunks:
                chunk[...] = np.nan if dtype.kind == "f" else 0
            chunk[tuple(map(slice, part.shape))] = part
        if not self.compress:
            return as_bytes(chunk)
        from numcodecs import Zstd

        return Zstd(checksum=True).encode(chunk)


def draft_folder(job: Job, chunks: object) -> tuple[Folder, str]:
    """A folder that all workers can write, and the name of the step that does. Other chunks get others."""
    name = f"chunks-{digest_of(chunks)}"
    folder = job.draft / name
    folder.create()
    if blind := blind_worker(job.draft, job.runner):
        raise InputError(
            f"the worker at {blind[0]} cannot write the output ({blind[1]}); name a shared folder or an S3 URL"
        )
    return folder, name


def as_result(written: Iterable[tuple[str, int, str]]) -> Arrays:
    """What a task returns of the files that it wrote."""
    return {"files": np.array(list(written), str).reshape(-1, 3)}


def gather_draft(folder: Folder, results: Iterable[Arrays]) -> Draft:
    """The files that the tasks wrote, in this run or an earlier one, once all are seen to be there."""
    draft, found = Draft(folder), folder.listing()
    for path, size, checksum in (file for result in results for file in result["files"].tolist()):
        if path not in found or found.pop(path).size != int(size):
            raise DamagedScratchError(f"the chunk {(folder / path).url} is lost")
        draft.checksums[path] = checksum
    for stray in found:
        folder.remove(stray)
    return draft


def describe(draft: Draft, template: Template, writers: Iterable[ChunkWriter]) -> Draft:
    """Add the arrays' metadata, and the coordinates."""
    for writer in writers:
        metadata = writer.metadata(template.attributes(writer.variable))
        draft.write(f"{writer.variable.name}/{METADATA}", to_json(metadata, indent=1).encode())
    if template.coords:
        from zarr.codecs import ZstdCodec
        from zarr.storage import MemoryStore

        files: dict[str, Any] = {}
        dataset = template.coordinate_dataset()
        for coordinate in dataset.variables.values():
            coordinate.attrs |= _COMPLETE
            coordinate.encoding["compressors"] = ZstdCodec(checksum=True)
        dataset.to_zarr(MemoryStore(files), consolidated=False, zarr_format=3, write_empty_chunks=True)
        for path in files.keys() - {METADATA}:
            draft.write(path, files[path].to_bytes())
    return draft
