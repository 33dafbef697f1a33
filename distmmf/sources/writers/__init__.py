"""Outputs in the format that their name's ending promises: NetCDF, CSV, Parquet, .npy or Zarr."""

from distmmf.sources.writers.template import Template, Variable
from distmmf.sources.writers.writing import (
    ENDINGS,
    holds_one_table,
    output_at,
    table_output,
    write_bytes,
    write_rows,
    write_table,
)

__all__ = [
    "ENDINGS",
    "Template",
    "Variable",
    "holds_one_table",
    "output_at",
    "table_output",
    "write_bytes",
    "write_rows",
    "write_table",
]
