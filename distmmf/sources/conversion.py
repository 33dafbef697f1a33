"""Any source as a Zarr store that is quick to read, or as a file of another format."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job, run_job
from distmmf.jobs.records import Arrays
from distmmf.sources.absent import check_absent_chunks, check_absent_table_chunks
from distmmf.sources.opening import open_any
from distmmf.sources.protocol import Coordinate, Layout, Source, spans
from distmmf.sources.sparse import in_memory
from distmmf.sources.staging import (
    BLOCK_BYTES,
    PANEL_WIDTH,
    Block,
    copy_to_scratch,
    preferred_width,
    read_reused,
)
from distmmf.sources.writers import Template, Variable, output_at, write_rows
from distmmf.sources.writers.zarr_stores import ChunkWriter, as_result, describe, draft_folder, gather_draft
from distmmf.store.contents import METADATA, group_metadata, to_json
from distmmf.store.publishing import Draft, FileOutput

if TYPE_CHECKING:
    from distributed import Client

VARIABLE = "matrix"
_KIND = "converted table"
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
    """Write a matrix or a table, with its labels, in the format that the name of `out` promises.

    Parameters
    ----------
    source : path, URL or object
        Anything that `open_matrix` or `open_table` accepts.
    out : path or URL
        A `.nc`, `.csv`, `.parquet` or `.npy` file, or else a Zarr group, whose variable is called "matrix" and
        which holds a sparse source as CSR arrays. It can be opened only once it is complete.
    compress : bool
        Compress a Zarr store's chunks with Zstandard. Uncompressed ones are read several times faster.
    overwrite : bool
        Replace a file, or a store that this function wrote, once the new one is complete.
    client, memory_limit, scratch
        As for `factorize`.
    **options
        For `open_table`.

    Returns
    -------
    dict
        The output's `shape`, `dtype`, `chunks` (None for a file), and whether it is `sparse`.
    """
    output, opened = output_at(out, _KIND), open_any(source, **options)
    is_file = isinstance(output, FileOutput)
    if compress and is_file:
        raise InputError(f"--compress (compress=True) is for Zarr stores, not for {output.folder.url}")
    is_sparse = opened.is_sparse and not is_file
    layout = _layout(opened)
    is_matrix = layout.feature_shape == opened.shape[:1]
    (check_absent_chunks if is_matrix else check_absent_table_chunks)(opened)
    name = layout.name if is_file and layout.name and layout.name not in layout.coords else VARIABLE
    dims, shape = (layout.sample_dim, *layout.feature_dims), (opened.shape[0], *layout.feature_shape)
    template = Template(
        [Variable(name, dims, shape, opened.dtype, layout.attrs)],
        {key: Coordinate(*each, layout.coord_attrs.get(key, {})) for key, each in layout.coords.items()},
    )
    running: dict[str, Any] = {
        "client": client,
        "memory_limit": memory_limit,
        "scratch": scratch,
        "overwrite": overwrite,
    }
    chunks = None
    if is_file:
        write_rows(output, opened, template, partial(_on_grid, layout.feature_shape), **running)
    else:
        chunks = (_CHUNK_ENTRIES // 4,) if is_sparse else _chunks(shape)
        write = partial(
            _write_sparse if is_sparse else _write_dense,
            opened,
            template.with_plain_names(),
            chunks,
            compress,
        )
        run_job(write, out=output, input_bytes=opened.nbytes, **running)
    return {"shape": opened.shape, "dtype": str(opened.dtype), "chunks": chunks, "sparse": is_sparse}


def _on_grid(feature_shape: tuple[int, ...], block: np.ndarray, origin: tuple[int, int]) -> list[np.ndarray]:
    return [block.reshape(len(block), *feature_shape)]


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
            return replace(layout, coords=labels | layout.coords)
    sides = {"row": source.row_labels, "column": source.column_labels}
    coords: dict[str, Any] = {dim: ((dim,), labels) for dim, labels in sides.items() if labels is not None}
    return Layout("row", ("column",), source.shape[1:], coords, attrs=layout.attrs if layout else {})


def _chunks(shape: tuple[int, ...]) -> tuple[int, ...]:
    """About a million entries, and whole in all but the first two dimensions."""
    rows, columns, inner = shape[0], prod(shape[1:]), prod(shape[2:])
    if rows == columns and inner == 1:
        height = width = preferred_width(rows)
    else:
        width = min(columns, inner * max(1, max(PANEL_WIDTH, _CHUNK_ENTRIES // rows) // inner))
        height = min(rows, max(1, _CHUNK_ENTRIES // width))
    return height, width // inner, *shape[2:]


def _write_dense(
    source: Source, template: Template, chunks: tuple[int, ...], compress: bool, job: Job
) -> Draft:
    folder, step = draft_folder(job, chunks)
    source, (height, width) = source.prepare(job), (chunks[0], prod(chunks[1:]))
    writer = ChunkWriter(folder, template.variables[0], chunks, compress)
    # A block is whole chunks of the output, and covers at least one of the input.
    block = [step * -(-size // step) for size, step in zip(source.chunks, (height, width), strict=True)]
    if prod(block) * source.dtype.itemsize > max(BLOCK_BYTES, job.runner.memory // 4):
        source, block = copy_to_scratch(source, job, tile_width=width), [height, width]
    block[1] *= max(1, BLOCK_BYTES // (prod(block) * source.dtype.itemsize))
    blocks = product(spans(source.shape[0], block[0]), spans(source.shape[1], block[1]))
    results = job.step(step, "Writing", _write_block, blocks, source, writer)
    return describe(gather_draft(folder, results), template, [writer])


def _write_block(block: Block, source: Source, writer: ChunkWriter) -> Arrays:
    (rows, columns), inner = block, writer.chunks[2:]
    values = read_reused(source, rows, columns)
    return as_result(
        writer.write(values.reshape(len(values), -1, *inner), rows.start, columns.start // prod(inner))
    )


def _write_sparse(
    source: Source, template: Template, chunks: tuple[int, ...], compress: bool, job: Job
) -> Draft:
    """In anndata's layout."""
    job.draft.create()
    matrix, writers, written = in_memory(source.prepare(job)).matrix, [], []
    parts = {"data": matrix.data.astype(source.dtype), "indices": matrix.indices, "indptr": matrix.indptr}
    for part, values in parts.items():
        variable = Variable(f"{VARIABLE}/{part}", (), values.shape, values.dtype)
        writers.append(ChunkWriter(job.draft, variable, (max(1, min(len(values), *chunks)),), compress))
        written += writers[-1].write(values)
    draft = describe(gather_draft(job.draft, [as_result(written)]), template, writers)
    attributes = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": source.shape}
    group = group_metadata(attributes | {"dimensions": template.variables[0].dims})
    draft.write(f"{VARIABLE}/{METADATA}", to_json(group, indent=1).encode())
    return draft
