"""The small files that commands write: checked before the work, and whole or absent after it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from distmmf.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame, Series

TABLE_ENDINGS = (".csv", ".parquet", ".nc", ".npy", ".zarr")


def check_result_file(out: str, suffixes: tuple[str, ...], overwrite: bool) -> None:
    """Refuse a name that cannot be written, or only at a loss."""
    from distmmf.sources.writers import table_output
    from distmmf.store.folder import open_folder
    from distmmf.store.outputs import ending

    if ending(open_folder(out)) not in suffixes:
        raise InputError(f"{out} must end in {' or '.join(suffixes)}")
    output = table_output(out)
    output.check(_inputs())
    if not overwrite:
        output.require_vacant()


def write_result_table(out: str, table: DataFrame | Series, name: str | None = None) -> None:
    """Write a table in the format of its name's ending; see `write_table`."""
    from distmmf.sources.writers import write_table

    write_table(out, table, name, _may_overwrite(), _inputs())


def write_result_file(out: str, content: bytes) -> None:
    from distmmf.sources.writers import write_bytes

    write_bytes(out, content, _may_overwrite(), _inputs())


def _may_overwrite() -> bool:
    return bool(click.get_current_context().params.get("overwrite"))


def _inputs() -> list[str]:
    given = map(click.get_current_context().params.get, ("source", "rhs", "vectors", "labels"))
    return [name for name in given if isinstance(name, str)]
