"""SciPy's condensed distances in a file: a .npy array, or one row or column of text."""

from __future__ import annotations

from dataclasses import replace

from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.numpy_files import read_npy
from distmmf.sources.readers.streams import Streamed
from distmmf.sources.readers.text.tables import read_text
from distmmf.sources.spill import collect_rows
from distmmf.sources.triangles import from_condensed


def read_condensed(file: InputFile, role: Role, options: ReadOptions) -> Source:
    if file.suffix == ".npy":
        options.require_use("npy", file.name)
        entries = read_npy(file, "table", options)
    else:
        entries = read_text(file, "table", replace(options, totals=False))
    if isinstance(entries, Streamed):
        # Each row of the matrix is read by itself, which in a text would take parsing a passage.
        entries = collect_rows(entries.strips(*(slice(0, size) for size in entries.shape)), file.name)
    return from_condensed(entries.replace(origin=file.url))
