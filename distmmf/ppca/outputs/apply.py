"""Apply a model to a table: at once if the table is in memory, else lazily."""

from __future__ import annotations

from typing import Any

import numpy as np

from distmmf.jobs.job import Job, run_job
from distmmf.ppca.model import Model
from distmmf.ppca.outputs.rows import AXES, Outputs
from distmmf.ppca.request import NAMES
from distmmf.runtime.native import single_threaded_blas
from distmmf.sources import Source
from distmmf.sources.arrays import ArraySource, DaskSource, dense_values
from distmmf.sources.passes import Passes
from distmmf.sources.protocol import spans, working_dtype
from distmmf.sources.staging import BLOCK_BYTES, block_shape
from distmmf.sources.views import View

_LONG_NAMES = {
    "latent": "posterior mean of the latent vector",
    "scores": "principal component score",
    "latent_covariance": "posterior covariance of the latent vector",
    "log_likelihood": "log-likelihood of the observed entries",
    "variance": "variance of the filled value",
}


def apply_model(model: Model, source: Source, names: tuple[str, ...], **job_options: Any) -> list[Any]:
    """The named outputs for each row: NumPy arrays, or Dask arrays for a table that is lazy or stored."""
    outputs = outputs_for(model, source, names)

    def body(job: Job) -> Any:
        prepared = source.prepare(job)
        if prepared is source and not _is_in_memory(source):
            return _lazily(_as_dask(source), outputs)
        blocks = Passes(job, prepared, added_bytes=8 * outputs.width).map("Applying the model", outputs)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    if isinstance(source, DaskSource):
        flat = _lazily(source.array, outputs)
    else:
        flat = run_job(body, input_bytes=source.nbytes, **job_options)
    return [
        flat[:, place].reshape(len(flat), *outputs.shape(name)) for name, place in outputs.columns.items()
    ]


def labelled(model: Model, source: Source, name: str, values: Any) -> Any:
    """An output as a DataArray, on the table's dimensions and coordinates, or else the model's."""
    from xarray import DataArray

    layout = source.layout
    coords: dict[str, Any] = {}
    sample_dim = layout.sample_dim if layout else "sample"
    grid = layout or model.features.layout
    dims: tuple[str, ...] = (sample_dim,)
    if AXES[name] == ("features",):
        dims += grid.feature_dims if grid else ("feature",)
        values = values.reshape(len(values), *(grid.feature_shape if grid else values.shape[1:]))
        if grid:
            coords = grid.coordinates(*(dims if layout else dims[1:]))
        elif source.column_labels is not None:
            coords = {"feature": (("feature",), source.column_labels)}
    else:
        component = model.features.component_dim
        dims += (component, f"other_{component}")[: len(AXES[name])]
        coords = layout.coordinates(sample_dim) if layout else {}
        coords |= {dim: np.arange(values.shape[1]) for dim in dims[1:]}
    if not layout and source.row_labels is not None:
        coords[sample_dim] = ((sample_dim,), source.row_labels)
    return DataArray(values, coords, dims, name, _attributes(name, grid.attrs if grid else {}))


def _attributes(name: str, table: dict[str, Any]) -> dict[str, Any]:
    """Fills are quantities of the table's own kind, and their variances have its units squared."""
    if name in ("imputed", "reconstructed"):
        return {key: value for key, value in table.items() if key != "actual_range"}
    attrs = {"long_name": _LONG_NAMES[name]}
    if name == "variance" and "units" in table:
        attrs["units"] = f"({table['units']})^2"
    return attrs


def outputs_for(model: Model, source: Source, names: tuple[str, ...]) -> Outputs:
    model.features.require_in(source, NAMES[model.request.kind])
    return Outputs(model.solution.gaussian, model.components, model.active, names)


def _is_in_memory(source: Source) -> bool:
    if isinstance(source, View):
        return _is_in_memory(source.base)
    return isinstance(source, ArraySource) or source.is_sparse


def _as_dask(source: Source) -> Any:
    import dask.array

    chunks = dask.array.core.normalize_chunks(block_shape(source.shape, source.chunks, 8), source.shape)
    meta = np.empty((0, 0), source.dtype)
    return dask.array.map_blocks(_read_block, source=source, chunks=chunks, dtype=source.dtype, meta=meta)


def _read_block(source: Source, block_info: Any) -> np.ndarray:
    rows, columns = block_info[None]["array-location"]
    return source.read(slice(*rows), slice(*columns))


def _lazily(table: Any, outputs: Outputs) -> Any:
    most_rows = max(1, 2 * BLOCK_BYTES // (8 * (table.shape[1] + outputs.width)))
    heights = [part.stop - part.start for height in table.chunks[0] for part in spans(height, most_rows)]
    table = table.rechunk((tuple(heights), -1))
    chunks = (table.chunks[0], (outputs.width,))
    return table.map_blocks(_apply_block, outputs=outputs, chunks=chunks, dtype=float, meta=np.empty((0, 0)))


def _apply_block(block: Any, outputs: Outputs, block_info: Any) -> np.ndarray:
    rows = dense_values(block)
    with single_threaded_blas():
        top = block_info[0]["array-location"][0][0]
        return outputs(rows.astype(working_dtype(rows.dtype, "the table"), copy=False), (top, 0))
