"""NumPy's .npy and .npz, SciPy's sparse .npz, Matrix Market and Parquet."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from math import prod
from typing import IO, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime import format_bytes, require_memory
from distmmf.runtime.memory import machine_memory
from distmmf.sources.arrays import ArraySource, Box, GridSource, table_shape
from distmmf.sources.labels import as_labels
from distmmf.sources.objects import FIRST_CELLS, frame_columns
from distmmf.sources.options import Options, Role
from distmmf.sources.protocol import Source, digest, spans, working_dtype
from distmmf.sources.readers.byte_ranges import Extent, Files, LocalFile, file_mark
from distmmf.sources.readers.datasets import choose_variable
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.sparse import SparseSource
from distmmf.sources.spill import collect_rows
from distmmf.sources.staging import BLOCK_BYTES
from distmmf.sources.views import Transposed


class RawSource(GridSource):
    """A C-ordered array that lies in a file as it would in memory."""

    def __init__(
        self,
        file: InputFile,
        name: str,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        sample_axis: int = 0,
    ) -> None:
        super().__init__(name, shape, (1, *shape[1:]), dtype, sample_axis)
        self._file, self._offset, self._stored = file, offset, dtype

    def _fill(self, box: Box, out: np.ndarray) -> None:
        if self._file.is_local:
            with LocalFile(self._file.url) as file:
                file.read_box(self._offset, self.grid_shape, self._stored, box, out)
            return
        folder, _, key = self._file.url.rpartition("/")
        row_bytes = prod(self.grid_shape[1:]) * self._stored.itemsize
        bands = spans(len(out), max(1, BLOCK_BYTES // row_bytes))
        start = self._offset + box[0].start * row_bytes
        extents = [Extent(key, start + band.start * row_bytes, len(out[band]) * row_bytes) for band in bands]
        for band, data in zip(bands, Files(folder).fetch(extents, BLOCK_BYTES), strict=True):
            out[band] = np.frombuffer(data, self._stored).reshape(-1, *self.grid_shape[1:])[
                (slice(None), *box[1:])
            ]

    def fingerprint(self) -> str:
        return digest(self._file.url, self._offset, self._sample_axis, file_mark(self._file.url))


def read_npy(file: InputFile, role: Role, options: Options) -> Source:
    with file.open() as stream:
        shape, is_fortran, dtype = _npy_header(stream, file.most_bytes(), file.name)
        if file.decompressor or (is_fortran and len(shape) != 2):
            return _stream_npy(stream, shape, is_fortran, dtype, file.name)
        if is_fortran:
            return Transposed(RawSource(file, file.name, stream.tell(), shape[::-1], dtype))
        return RawSource(file, file.name, stream.tell(), shape, dtype)


def read_npz(file: InputFile, role: Role, options: Options) -> Source:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        headers = {}
        for member in archive.infolist():
            with archive.open(member) as array:
                headers[member.filename.removesuffix(".npy")] = _npy_header(
                    array, member.file_size, file.name
                )
        if {"format", "shape", "data"} <= headers.keys():
            from scipy.sparse import load_npz

            _require_room(3 * sum(member.file_size for member in archive.infolist()), file.name)
            stream.seek(0)
            return SparseSource(load_npz(stream), file.name)
        key = choose_variable(
            {key: header[0] for key, header in headers.items()}, options.variable, file.name
        )
        with archive.open(f"{key}.npy") as array:
            name = f"{key!r} in {file.name}"
            return _stream_npy(
                array, *_npy_header(array, archive.getinfo(f"{key}.npy").file_size, name), name
            )


def _npy_header(stream: IO[bytes], most_bytes: int, name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    if not dtype.hasobject:
        _check_claim(f"the shape {shape}", stream.tell() + prod(shape) * dtype.itemsize, most_bytes, name)
    return shape, is_fortran, dtype


def _stream_npy(
    stream: IO[bytes], shape: tuple[int, ...], is_fortran: bool, dtype: np.dtype, name: str
) -> Source:
    table_shape(shape, 0, name)
    working_dtype(dtype, name)
    if is_fortran and len(shape) > 2:
        return ArraySource(np.frombuffer(stream.read(), dtype).reshape(shape, order="F"), name)
    rows, width = (shape[1], shape[0]) if is_fortran else (shape[0], prod(shape[1:]))
    heights = (span.stop - span.start for span in spans(rows, max(1, 2**23 // (width * dtype.itemsize))))
    strips = (
        np.frombuffer(stream.read(n * width * dtype.itemsize), dtype).reshape(n, width) for n in heights
    )
    source = collect_rows(strips, name)
    return Transposed(source) if is_fortran else source


def _check_claim(claim: str, needed: int, most_bytes: int, name: str) -> None:
    if needed > most_bytes:
        raise InputError(
            f"{name} claims {claim}, which takes at least {format_bytes(needed)}, more than the file holds; "
            "it is cut short or its header is damaged"
        )


def _require_room(needed: int, name: str) -> None:
    require_memory(needed, machine_memory(), f"reading {name}", "store it as Zarr, which is read in pieces")


def read_matrix_market(file: InputFile, role: Role, options: Options) -> Source:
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
    _check_claim(f"{entries:,} entries", entries, file.most_bytes(), file.name)
    _require_room(entries * (8 if layout == "array" else 48), file.name)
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


def read_parquet(file: InputFile, role: Role, options: Options) -> Source:
    import pyarrow as pa
    import pyarrow.dataset
    from pyarrow.parquet import ParquetFile

    from distmmf.sources.readers.text.arrow_text import dense_rows

    parts = [file]
    if file.is_local and (dataset := pyarrow.dataset.dataset(file.url, format="parquet")).files != [file.url]:
        parts = [
            InputFile(path, file.name) for path in sorted(dataset.files, key=lambda path: (len(path), path))
        ]
    with parts[0].open() as stream:
        schema = ParquetFile(stream).schema_arrow
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    stored_index = [each for each in index if isinstance(each, str)]
    fields = [field for field in schema if field.name not in stored_index]
    names = [field.name for field in fields]

    def first_cells(column: int) -> list[Any]:
        return [
            cell
            for batch in islice(_parquet_batches(parts, FIRST_CELLS), 1)
            for cell in batch[names[column]].to_pylist()
        ]

    kinds = [_numpy_kind(field.type) for field in fields]
    labels, values = frame_columns(names, kinds, first_cells, bool(stored_index), options, file.name)
    label_names, value_names = (
        stored_index if labels is None else [names[labels]],
        [names[column] for column in values],
    )
    narrow = all(fields[column].type in (pa.float32(), pa.float16()) for column in values)
    dtype, label_parts = np.dtype(np.float32 if narrow else np.float64), []

    def strips() -> Iterator[np.ndarray]:
        # By name: the files of a folder may hold their columns in different orders.
        for batch in _parquet_batches(parts, max(64, 2**23 // (len(schema) * dtype.itemsize))):
            if label_names:
                levels = [as_labels(batch[each].to_numpy(zero_copy_only=False)) for each in label_names]
                label_parts.append(
                    reduce(lambda a, b: np.char.add(np.char.add(a.astype(str), " "), b.astype(str)), levels)
                )
            yield dense_rows(batch.select(value_names), dtype)

    source = collect_rows(strips(), file.name)
    source.has_dropped, source.column_labels = True, as_labels(value_names)
    if label_parts:
        source.row_labels = np.concatenate(label_parts)
    elif index and (index[0]["start"], index[0]["step"]) != (0, 1):
        source.row_labels = index[0]["start"] + index[0]["step"] * np.arange(source.shape[0])
    return source


def _numpy_kind(kind: Any) -> str:
    from pyarrow import types

    if types.is_floating(kind) or types.is_decimal(kind):
        return "f"
    return "i" if types.is_integer(kind) else "b" if types.is_boolean(kind) else "O"


def _parquet_batches(parts: list[InputFile], rows: int) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    for part in parts:
        with part.open() as stream:
            yield from ParquetFile(part.url if part.is_local else stream, buffer_size=2**16).iter_batches(
                rows
            )
