"""A model's outputs for a table, streamed to a file or a store."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.ppca.model import Model
from distmmf.ppca.outputs.apply import labelled, outputs_for
from distmmf.ppca.outputs.rows import Outputs
from distmmf.sources import Source
from distmmf.sources.writers import Template, holds_one_table, output_at, write_rows
from distmmf.store.folder import Location

_KIND = "model outputs"


def check_outputs(out: Location, names: tuple[str, ...], source: Source, overwrite: bool) -> tuple[str, ...]:
    """Refuse, before the fit, a place that no model's outputs could take. Returns the names that it has room for."""
    output = output_at(out, _KIND)
    output.check([source.origin, *source.other_origins])
    if output.job is None and not overwrite:
        output.require_vacant()
    return names[:1] if holds_one_table(output) else names


def stream_outputs(
    model: Model,
    source: Source,
    names: tuple[str, ...],
    out: Location,
    update: bool = False,
    **job_options: Any,
) -> None:
    """Write the named outputs as variables, unless the same are there. `job_options` go to `run_job`.

    With `update` they replace those of another model or table, once they are complete.
    """
    outputs, arrays = outputs_for(model, source, names), []
    for name in names:
        shape = (source.shape[0], *outputs.shape(name))
        if 0 in shape:
            raise InputError(f"a model without components has no {name} vectors to write")
        arrays.append(labelled(model, source, name, np.broadcast_to(np.nan, shape)))
    compute = partial(_compute, outputs, [array.shape[1:] for array in arrays])
    write_rows(output_at(out, _KIND, renew=update), source, Template.like(arrays), compute, **job_options)


def _compute(
    outputs: Outputs, shapes: list[tuple[int, ...]], block: np.ndarray, origin: tuple[int, int]
) -> list[np.ndarray]:
    flat = outputs(block, origin)
    return [
        flat[:, place].reshape(len(flat), *shape)
        for place, shape in zip(outputs.columns.values(), shapes, strict=True)
    ]
