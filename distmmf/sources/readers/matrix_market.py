"""Matrix Market files."""

from __future__ import annotations

from typing import IO

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import ArraySource, table_shape
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, working_dtype
from distmmf.sources.readers.claims import check_claim, require_room
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.sparse import SparseSource


def read_matrix_market(file: InputFile, role: Role, options: ReadOptions) -> Source:
    from scipy.io import mminfo, mmread

    with file.open_text(options.encoding) as text:
        if not (banner := text.readline(200)).lstrip().lower().startswith("%%matrixmarket"):
            raise InputError(
                f"{file.name} lacks its Matrix Market banner, which says whether one triangle is stored or both; "
                "add a first line such as '%%MatrixMarket matrix coordinate real symmetric'"
            )
    if "complex" in banner.lower():
        working_dtype(np.dtype(complex), file.name)
    with file.open_text(options.encoding) as text:
        rows, columns, entries, layout, _, symmetry = mminfo(_AsBytes(text))
    table_shape((rows, columns), 0, file.name)
    entries = rows * columns if layout == "array" else entries
    check_claim(f"{entries:,} entries", entries, file.most_bytes(), file.name)
    require_room(entries * (8 if layout == "array" else 48), file.name)
    with file.open_text(options.encoding) as text:
        matrix = mmread(_AsBytes(text))
    if layout == "array":
        return ArraySource(matrix, file.name)
    if symmetry != "general":
        _refuse_mirrored_entries(matrix.row[:entries], matrix.col[:entries], file.name)
    return SparseSource(matrix, file.name)


class _AsBytes:
    """Decoded text for SciPy's parser, which knows no byte order mark and needs a final line end."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._ended = text, False

    def read(self, size: int = -1) -> bytes:
        if text := self._text.read(max(size, 2**16) if size >= 0 else -1):
            return text.replace("\0", " ").encode()
        self._ended, ending = True, b"" if self._ended else b"\n"
        return ending


def _refuse_mirrored_entries(rows: np.ndarray, columns: np.ndarray, name: str) -> None:
    """A file that is declared symmetric and lists both triangles would have its entries doubled."""
    below, above = rows > columns, rows < columns
    if below.any() and above.any():
        size = np.int64(max(rows.max(), columns.max())) + 1
        both = np.intersect1d(rows[below] * size + columns[below], columns[above] * size + rows[above])
        if len(both):
            row, column = (int(index) + 1 for index in divmod(both[0], size))
            raise InputError(
                f"{name} is declared symmetric but lists both ({row}, {column}) and ({column}, {row}); "
                "change its banner to 'general'"
            )
