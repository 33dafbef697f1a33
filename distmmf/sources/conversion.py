"""Any source as a Zarr store that is quick to read."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.absent import check_absent_chunks, check_absent_table_chunks
from distmmf.sources.labels import as_labels
from distmmf.sources.opening import open_any
from distmmf.sources.protocol import Layout, Source, require_unchanged, spans
from distmmf.sources.sparse import in_memory
from distmmf.sources.staging import (
    BLOCK_BYTES,
    PANEL_WIDTH,
    Block,
    copy_to_scratch,
    preferred_width,
    read_reused,
)
from distmmf.store.folder import Folder, open_folder

if TYPE_CHECKING:
    from distributed import Client

    from distmmf.jobs.job import Job

VARIABLE = "matrix"
_MARK = "distmmf_converted"
_CHUNK_ENTRIES = PANEL_WIDTH**2


def convert(
    source: Any,
    out: str | os.PathLike[str],
    *,
    compress: bool = False,
    overwrite: bool = False,
    client: Client | None = None,
    memory_limit: str | int | None = None,
    scratch: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write a matrix or a table, with its labels, as a Zarr group whose variable is called "matrix".

    Parameters
    ----------
    source : path, URL or object
        Anything that `open_matrix` or `open_table` accepts. A sparse source is stored as CSR arrays.
    out : path or URL
        The store. It can be opened only once it is complete.
    compress : bool
        Compress the chunks with Zstandard. Uncompressed ones are read several times faster.
    overwrite : bool
        Replace a local store that this function wrote, once the new one is complete.
    client, memory_limit, scratch
        As for `factorize`.
    **options
        For `open_table`.

    Returns
    -------
    dict
        The store's `shape`, `dtype`, `chunks`, and whether it is `sparse`.
    """
    from distmmf.jobs.job import run_job

    target, opened = open_folder(out), open_any(source, **options)
    _require_replaceable(target, overwrite, opened.origin)
    layout = _layout(opened)
    is_matrix = layout.feature_shape == opened.shape[:1]
    (check_absent_chunks if is_matrix else check_absent_table_chunks)(opened)
    write = _write_sparse if opened.is_sparse else _write_dense

    def body(job: Job) -> dict[str, Any]:
        prepared = opened.prepare(job)
        fingerprint = prepared.fingerprint()
        with _draft(target) as url:
            chunks = write(prepared, layout, f"{url}/{VARIABLE}", compress, job)
            require_unchanged(prepared, fingerprint)
            _finish(url, layout)
            if "://" not in url:
                _require_replaceable(target, overwrite, opened.origin)
        return {
            "shape": opened.shape,
            "dtype": str(opened.dtype),
            "chunks": chunks,
            "sparse": opened.is_sparse,
        }

    return run_job(
        body,
        input_bytes=opened.nbytes,
        client=client,
        memory_limit=memory_limit,
        scratch=scratch,
    )


def _require_replaceable(target: Folder, overwrite: bool, origin: str | None) -> None:
    if origin and f"{open_folder(origin).url}/".startswith(f"{target.url}/"):
        raise InputError(f"{target.url} is the input; choose another output")
    names = set(target.names())
    if not names and not target.is_file():
        return
    metadata = json.loads(target.read("zarr.json")) if "zarr.json" in names else {}
    if not names or not names <= set(metadata.get("attributes", {}).get(_MARK, ())):
        raise InputError(
            f"{target.url} exists and holds what `distmmf convert` did not write; choose another output"
        )
    if not overwrite:
        raise InputError(f"{target.url} exists; pass --overwrite (overwrite=True) to replace it")
    if "://" in target.url:
        raise InputError(
            f"{target.url} cannot be replaced in one step on an object store; choose another output"
        )


@contextmanager
def _draft(target: Folder) -> Iterator[str]:
    """Where to write: beside a local store, which is replaced at the end; on an object store, in place."""
    if "://" in target.url:
        try:
            yield target.url
        except BaseException:
            target.remove()
            raise
        return
    path = Path(target.url)
    path.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=f".{path.name}.", suffix=".partial", dir=path.parent))
    try:
        yield str(holder / "new")
        if path.exists():
            path.rename(holder / "old")
        (holder / "new").rename(path)
    finally:
        if (holder / "old").exists() and not path.exists():
            (holder / "old").rename(path)
        shutil.rmtree(holder, ignore_errors=True)


def _layout(source: Source) -> Layout:
    """A grid keeps its dimensions. Anything else has rows and columns, with their labels as coordinates."""
    layout = source.layout
    if layout and not source.is_sparse:
        dims = {layout.sample_dim, *layout.feature_dims}
        if len(dims) > len(layout.feature_dims) and VARIABLE not in {*dims, *layout.coords}:
            labels = (
                {}
                if source.row_labels is None
                else {layout.sample_dim: ((layout.sample_dim,), source.row_labels)}
            )
            return replace(layout, coords=layout.coords | labels)
    sides = {"row": source.row_labels, "column": source.column_labels}
    coords: dict[str, Any] = {dim: ((dim,), labels) for dim, labels in sides.items() if labels is not None}
    return Layout("row", ("column",), source.shape[1:], coords)


def _create(url: str, compress: bool, **description: Any) -> Any:
    import zarr

    compressors = zarr.codecs.ZstdCodec(checksum=True) if compress else None
    return zarr.create_array(url, compressors=compressors, config={"write_empty_chunks": True}, **description)


def _write_dense(source: Source, layout: Layout, url: str, compress: bool, job: Job) -> tuple[int, ...]:
    (rows, columns), inner = source.shape, prod(layout.feature_shape[1:])
    if rows == columns and inner == 1:
        height = width = preferred_width(rows)
    else:
        width = min(columns, inner * max(1, max(PANEL_WIDTH, _CHUNK_ENTRIES // rows) // inner))
        height = min(rows, max(1, _CHUNK_ENTRIES // width))
    chunks = (height, width // inner, *layout.feature_shape[1:])
    dims = (layout.sample_dim, *layout.feature_dims)
    auxiliary = " ".join(name for name in layout.coords if name not in dims)
    _create(
        url,
        compress,
        shape=(rows, *layout.feature_shape),
        chunks=chunks,
        dtype=source.dtype,
        fill_value=np.nan,
        dimension_names=dims,
        attributes={"coordinates": auxiliary} if auxiliary else {},
    )
    # A block is whole chunks of the output, and covers at least one of the input.
    block = [step * -(-size // step) for size, step in zip(source.chunks, (height, width), strict=True)]
    if prod(block) * source.dtype.itemsize > max(BLOCK_BYTES, job.runner.memory // 4):
        source, block = copy_to_scratch(source, job, tile_width=width), [height, width]
    block[1] *= max(1, BLOCK_BYTES // (prod(block) * source.dtype.itemsize))
    blocks = product(spans(rows, block[0]), spans(columns, block[1]))
    job.runner.map("Writing", _write_block, blocks, source, url)
    return chunks


def _write_block(block: Block, source: Source, url: str) -> None:
    import zarr

    array = zarr.open_array(url, mode="r+").with_config({"write_empty_chunks": True})
    (rows, columns), inner = block, prod(array.shape[2:])
    values = read_reused(source, rows, columns)
    array[rows, columns.start // inner : columns.stop // inner] = values.reshape(
        len(values), -1, *array.shape[2:]
    )


def _write_sparse(source: Source, layout: Layout, url: str, compress: bool, job: Job) -> tuple[int, ...]:
    import zarr

    matrix = in_memory(source).matrix
    attributes = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": source.shape}
    parts = {"data": matrix.data.astype(source.dtype), "indices": matrix.indices, "indptr": matrix.indptr}
    for part, values in parts.items():
        chunks = (max(1, min(len(values), _CHUNK_ENTRIES // 4)),)
        _create(f"{url}/{part}", compress, shape=values.shape, dtype=values.dtype, chunks=chunks)[:] = values
    zarr.create_group(url, attributes={**attributes, "dimensions": [layout.sample_dim, *layout.feature_dims]})
    return chunks


def _finish(url: str, layout: Layout) -> None:
    """Write the coordinates, and last the group, without which the store does not open."""
    import zarr

    for name, (dims, values) in layout.coords.items():
        values, attributes = _storable(values)
        dtype = str if values.dtype.kind == "U" else values.dtype
        array = _create(
            f"{url}/{name}",
            True,
            shape=values.shape,
            dtype=dtype,
            dimension_names=dims,
            attributes=attributes,
        )
        array[...] = values
    zarr.create_group(url, attributes={_MARK: ["zarr.json", VARIABLE, *layout.coords]})


def _storable(values: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    if values.dtype.kind == "M":
        # Nanoseconds span only the years 1678 to 2261.
        unit, word = ("ns", "nanoseconds") if values.dtype == "M8[ns]" else ("us", "microseconds")
        return values.astype(f"M8[{unit}]").view(np.int64), {
            "units": f"{word} since 1970-01-01",
            "calendar": "proleptic_gregorian",
        }
    return as_labels(values.ravel()).reshape(values.shape), {}
