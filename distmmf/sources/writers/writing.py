"""Writing an output: streamed from a source by a job's tasks, or at once from a table in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job, run_job
from distmmf.jobs.records import Arrays
from distmmf.sources.csv_output import write_csv
from distmmf.sources.labels import as_labels
from distmmf.sources.passes import Passes
from distmmf.sources.protocol import Coordinate, Source
from distmmf.sources.staging import BLOCK_BYTES
from distmmf.sources.writers.file_formats import FILE_FORMATS
from distmmf.sources.writers.template import Template, Variable
from distmmf.sources.writers.zarr_stores import ChunkWriter, as_result, describe, draft_folder, gather_draft
from distmmf.store.folder import Location, open_folder
from distmmf.store.outputs import FILE_ENDINGS, ending
from distmmf.store.publishing import Draft, FileOutput, Publication, ZarrOutput

if TYPE_CHECKING:
    import pandas as pd

Compute = Callable[[np.ndarray, tuple[int, int]], list[np.ndarray]]

ENDINGS = (*FILE_FORMATS, ".zarr")
_TABLE = "table"
# As text, and in the copies that make the text, a number takes about this much.
_CSV_BYTES = 80


def output_at(location: Location, kind: str, renew: bool = False) -> Publication:
    """The output that a name promises. Any name that promises no format of file is a Zarr store."""
    place = open_folder(location)
    suffix = ending(place)
    if suffix not in FILE_ENDINGS:
        return ZarrOutput(location, kind, renew)
    if suffix not in FILE_FORMATS:
        raise InputError(f"{place.url} cannot be written as {suffix}; choose among {', '.join(ENDINGS)}")
    if suffix == ".nc" and not find_spec("netCDF4"):
        raise InputError(
            f'writing {place.url} needs netCDF4; run pip install ".[netcdf]" in the distmmf folder'
        )
    return FileOutput(location, kind, renew)


def table_output(location: Location) -> Publication:
    """Where `write_table` or `write_bytes` would write."""
    suffix = ending(open_folder(location))
    return output_at(location, _TABLE) if suffix in ENDINGS else FileOutput(location, _TABLE)


def holds_one_table(output: Publication) -> bool:
    """Whether its format has room for only one variable."""
    return isinstance(output, FileOutput) and ending(output.folder) != ".nc"


def write_rows(
    output: Publication, source: Source, template: Template, compute: Compute, **job_options: Any
) -> None:
    """Write what `compute(block, origin)` makes of each block of a source's rows: an array for each variable.

    This is a job, with the options of `run_job`. If its output is there and intact, it does nothing.
    """
    if holds_one_table(output) and len(template.variables) > 1:
        names = " and ".join(variable.name for variable in template.variables)
        raise InputError(
            f"{output.folder.url} can hold only one table; write {names} to .nc or .zarr, or apart"
        )
    suffix = ending(output.folder) if isinstance(output, FileOutput) else None
    template = template if holds_one_table(output) else template.with_plain_names()
    row_bytes = sum(
        prod(each.shape[1:]) * (_CSV_BYTES if suffix == ".csv" else 16) for each in template.variables
    )

    def body(job: Job) -> Draft:
        passes = Passes(job, source.prepare(job), added_bytes=row_bytes)
        if suffix is None:
            return _write_group(passes, template, compute)
        draft, form = output.new_draft(), FILE_FORMATS[suffix]
        with closing(passes.stream("Writing", _encode, compute, form.encode)) as blocks:
            form.write(Path(draft.folder.url), template, zip(passes.spans, blocks, strict=True))
        return draft

    run_job(body, out=output, input_bytes=source.nbytes, **job_options)


def _write_group(passes: Passes, template: Template, compute: Compute) -> Draft:
    folder, step = draft_folder(passes.job, passes.length)
    writers = [
        ChunkWriter(folder, each, (passes.length, *each.shape[1:]), True) for each in template.variables
    ]
    results = passes.step(step, "Writing", _write_chunks, compute, writers)
    return describe(gather_draft(folder, results), template, writers)


def _write_chunks(
    block: np.ndarray, origin: tuple[int, int], compute: Compute, writers: list[ChunkWriter]
) -> Arrays:
    pairs = zip(writers, compute(block, origin), strict=True)
    return as_result(file for writer, values in pairs for file in writer.write(values, origin[0]))


def _encode(block: np.ndarray, origin: tuple[int, int], compute: Compute, encode: Callable[..., Any]) -> Any:
    return encode(compute(block, origin))


def write_table(
    location: Location,
    table: pd.DataFrame | pd.Series,
    name: str | None = None,
    overwrite: bool = False,
    inputs: Iterable[Location | None] = (),
) -> None:
    """Write a table that is in memory, with its index as the rows' labels.

    In NetCDF and Zarr it is one variable if it is given a `name`, and otherwise a variable for each column.
    """
    output = output_at(location, _TABLE)
    frame = table.to_frame(table.name or name or "value") if table.ndim == 1 else table
    frame = frame.rename_axis("label" if frame.index.name is None else frame.index.name)
    suffix = ending(output.folder) if isinstance(output, FileOutput) else None
    with _drafting(output, overwrite, inputs, job=_TABLE) as draft:
        path = Path(draft.folder.url)
        if suffix == ".csv":
            write_csv(frame, path, index=True)
        elif suffix == ".parquet":
            frame.rename(columns=str).to_parquet(path, index=True)
        elif suffix == ".npy":
            np.save(path, table.to_numpy(), allow_pickle=False)
        elif suffix == ".nc":
            template, arrays = _as_variables(frame, None if table.ndim == 1 else name)
            FILE_FORMATS[suffix].write(path, template, [(slice(None), arrays)])
        else:
            _draft_group(draft, *_as_variables(frame, None if table.ndim == 1 else name))


def write_bytes(
    location: Location, content: bytes, overwrite: bool = False, inputs: Iterable[Location | None] = ()
) -> None:
    """Write a file of any format, such as a figure."""
    with _drafting(FileOutput(location, _TABLE), overwrite, inputs) as draft:
        Path(draft.folder.url).write_bytes(content)


@contextmanager
def _drafting(
    output: Publication, overwrite: bool, inputs: Iterable[Location | None], job: str | None = None
) -> Iterator[Draft]:
    """Only a file that has a `job` gets a checksum beside it."""
    with output.locked(inputs):
        if not overwrite:
            output.require_vacant()
        yield (draft := output.new_draft())
        output.commit(draft, job)


def _as_variables(frame: pd.DataFrame, name: str | None) -> tuple[Template, list[np.ndarray]]:
    """Columns that are no numbers become coordinates."""
    row, column = str(frame.index.name), str(frame.columns.name or "column")
    coords = {row: Coordinate((row,), as_labels(frame.index), {})}
    if name is None:
        columns = {str(key): as_labels(series) for key, series in frame.items()}
        arrays = {key: values for key, values in columns.items() if values.dtype.kind in "iuf"}
        coords |= {key: Coordinate((row,), columns[key], {}) for key in columns if key not in arrays}
    else:
        coords[column] = Coordinate((column,), as_labels(frame.columns), {})
        arrays = {name: frame.to_numpy()}
    attrs = {str(key): value for key, value in frame.attrs.items()}
    variables = [
        Variable(key, (row, column)[: each.ndim], each.shape, each.dtype, attrs)
        for key, each in arrays.items()
    ]
    return Template(variables, coords).with_plain_names(), list(arrays.values())


def _draft_group(draft: Draft, template: Template, arrays: list[np.ndarray]) -> None:
    writers = []
    for variable, values in zip(template.variables, arrays, strict=True):
        height = max(1, min(len(values), BLOCK_BYTES // max(1, values[:1].nbytes)))
        writers.append(ChunkWriter(draft.folder, variable, (height, *values.shape[1:]), True))
        draft.checksums |= {path: checksum for path, _, checksum in writers[-1].write(values)}
    describe(draft, template, writers)
