"""A model's outputs for a table, written to a Zarr group by the tasks that compute them."""

from __future__ import annotations

import json
import uuid
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import zarr
from zarr.codecs import ZstdCodec

from distmmf.errors import InputError
from distmmf.jobs.job import Job, run_job
from distmmf.ppca.model import Model
from distmmf.ppca.outputs.apply import labelled, outputs_for
from distmmf.ppca.outputs.rows import Outputs
from distmmf.sources import Source, require_unchanged
from distmmf.sources.passes import Passes
from distmmf.sources.protocol import digest
from distmmf.store.contents import METADATA, group_metadata, to_json
from distmmf.store.folder import Folder, Location, open_folder
from distmmf.store.generations import require_apart
from distmmf.store.lock import Lock

# The attribute that says "unfinished", or else holds a digest of the model, the table and the outputs' names.
_STATE = "distmmf_outputs"
_UNFINISHED = "unfinished"
# The attribute that lists the arrays that we wrote. Nothing else is ever removed.
_ARRAYS = "distmmf_arrays"
_WORK = ".distmmf-outputs"


def stream_outputs(
    model: Model,
    source: Source,
    names: tuple[str, ...],
    out: Location,
    overwrite: bool = False,
    update: bool = False,
    scratch: Location | None = None,
    **job_options: Any,
) -> None:
    """Write the named outputs as variables, unless the same are there.

    With `update` they replace others, once complete. With `overwrite` they also replace the same.
    """
    outputs, folder = outputs_for(model, source, names), open_folder(out)
    gaussian, labels = outputs.gaussian, (source.row_labels, source.column_labels)
    finished = digest(gaussian.mean, gaussian.loadings, gaussian.noise, names, source.fingerprint(), *labels)
    if check_place(folder, source).get(_STATE) == finished and not overwrite:
        return
    work = folder / _WORK / "unfinished"
    # A name of its own keeps it apart from whatever an earlier run left, or is still writing.
    draft = work / uuid.uuid4().hex

    def body(job: Job) -> None:
        prepared = source.prepare(job)
        mark = prepared.fingerprint()
        rows = Passes(job, prepared, added_bytes=8 * outputs.width)
        _create_group(model, source, outputs, rows.length, draft.url)
        rows.map("Writing", _write_block, outputs, draft.url)
        require_unchanged(prepared, mark)

    with ExitStack() as stack:
        if not folder.exists():
            stack.callback(folder.remove_if_empty)
        lock = stack.enter_context(Lock(folder / _WORK, folder.url))
        earlier = check_place(folder, source)
        if earlier.get(_STATE) not in (None, _UNFINISHED, finished) and not (overwrite or update):
            raise InputError(
                f"{folder.url} holds the outputs of another model or table; remove it, choose another place, or "
                "give the command --overwrite"
            )
        work.remove()
        stack.callback(work.remove)
        # Workers that can write the outputs can also see scratch that lies beside them.
        scratch = scratch or work.url
        run_job(body, input_bytes=source.nbytes, scratch=scratch, **job_options)
        lock.check()
        _publish(draft, folder, earlier.get(_ARRAYS, []), finished)


def check_place(folder: Folder, source: Source) -> dict[str, Any]:
    """The attributes of the outputs in a folder; none if it is vacant. Any other content is refused."""
    require_apart(folder, [source.origin])
    if not (
        folder.is_file()
        or [name for name in folder.names() if name != _WORK and not name.endswith(".partial")]
    ):
        return {}
    with suppress(FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeError, LookupError):
        if _STATE in (attributes := json.loads(folder.read(METADATA))["attributes"]):
            return attributes
    raise InputError(f"{folder.url} exists, and is never overwritten; choose another place for the outputs")


def _publish(draft: Folder, folder: Folder, earlier: list[str], finished: str) -> None:
    def mark(state: str, arrays: list[str]) -> None:
        root = group_metadata({_STATE: state, _ARRAYS: arrays})
        folder.write(METADATA, [to_json(root).encode()], durable=True)

    arrays = [name for name in draft.names() if name != METADATA]
    stale = [name for name in folder.names() if name in earlier or name in arrays]
    mark(_UNFINISHED, sorted({*stale, *arrays}))
    for name in stale:
        folder.remove(name)
    for name in arrays:
        (draft / name).move(folder / name)
    mark(finished, arrays)


def _create_group(model: Model, source: Source, outputs: Outputs, height: int, url: str) -> None:
    import dask.array
    import xarray

    variables = {}
    for name in outputs.names:
        shape = (source.shape[0], *outputs.shape(name))
        if 0 in shape:
            raise InputError(f"a model without components has no {name} vectors to write")
        variables[name] = labelled(model, source, name, dask.array.empty(shape, chunks=(height, *shape[1:])))
    dataset = xarray.Dataset(variables)
    # Zarr's format specifies text of variable length only.
    texts = {name: coord.astype(object) for name, coord in dataset.coords.items() if coord.dtype.kind == "U"}
    encoding = {name: {"compressors": ZstdCodec(checksum=True)} for name in variables}
    dataset.assign_coords(texts).to_zarr(
        url, mode="w", encoding=encoding, compute=False, consolidated=False, zarr_format=3
    )


def _write_block(block: np.ndarray, origin: tuple[int, int], outputs: Outputs, url: str) -> None:
    flat = outputs(block, origin)
    for name, place in outputs.columns.items():
        array = zarr.open_array(f"{url}/{name}", mode="r+")
        array[origin[0] : origin[0] + len(flat)] = flat[:, place].reshape(len(flat), *array.shape[1:])
