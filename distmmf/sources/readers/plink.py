"""The binary files of PLINK and GCTA: genotypes, and relationship matrices.

bed-reader takes several times as long for a block of genotypes, and no library reads a relationship matrix in blocks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime import workspace
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, digest, spans
from distmmf.sources.readers.claims import require_uncompressed
from distmmf.sources.readers.failures import reading
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.raw import file_fingerprint, read_runs
from distmmf.sources.staging import copy_to_scratch
from distmmf.sources.views import Mirrored

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

_BED_MAGIC = b"\x6c\x1b\x01"
_COUNTS = np.array([2, np.nan, 1, 0])[np.arange(256) >> np.array([[0], [2], [4], [6]]) & 3]
"""For each of the four samples in a byte, the count of the first allele that each value of the byte stands for."""


def read_genotypes(file: InputFile, role: Role, options: ReadOptions) -> Source:
    """A .bed file, as samples × variants."""
    require_uncompressed(file)
    size = file.place.mark().size
    with file.open() as stream:
        if stream.read(3) != _BED_MAGIC:
            raise InputError(
                f"{file.name} is not in PLINK's present format; rewrite it with plink --make-bed"
            )
    samples = sample_ids(_beside(file, ".fam"))
    variants = np.array([_variant_id(*fields) for fields in _records(_beside(file, ".bim"), 4)])
    if size != (needed := len(_BED_MAGIC) + -(-len(samples) // 4) * len(variants)):
        raise InputError(
            f"{file.name} has {size:,} bytes, but the {len(samples):,} samples of its .fam and the "
            f"{len(variants):,} variants of its .bim take {needed:,}; it is cut short, or they belong to another file"
        )
    return Genotypes(file, samples, variants)


def read_relationships(file: InputFile, role: Role, options: ReadOptions) -> Source:
    """A file such as a .grm.bin. It has no header, so its size tells its precision and whether it is square."""
    require_uncompressed(file)
    size, samples = file.place.mark().size, sample_ids(_beside(file, ".id"))
    count = len(samples)
    for dtype in map(np.dtype, ("<f4", "<f8")):
        for is_square, entries in ((False, count * (count + 1) // 2), (True, count**2)):
            if size == entries * dtype.itemsize:
                triangle = LowerTriangle(file, count, dtype, is_square)
                return Mirrored(triangle).replace(row_labels=samples, column_labels=samples)
    if size in (2 * count * (count - 1), 4 * count * (count - 1)) and not file.url.endswith(
        (".grm.bin", ".rel.bin")
    ):
        raise InputError(f"{file.name} is a triangle without its diagonal; have PLINK write it as a square")
    raise InputError(
        f"{file.name} has {size:,} bytes, which is no triangle or square of the {count:,} samples in its .id file; "
        "it is cut short, or they belong to another file"
    )


def sample_ids(file: InputFile) -> np.ndarray:
    """The individuals in a .fam or .id file. Their families are put in front where the ids alone would repeat."""
    records = list(_records(file, 1))
    header = records.pop(0) if records[0][0] in ("#FID", "#IID") else []
    records = [fields[: 1 if header[:1] == ["#IID"] else 2] for fields in records]
    individuals = [fields[-1] for fields in records]
    return np.array(individuals if len(set(individuals)) == len(records) else list(map(" ".join, records)))


def _variant_id(chromosome: str, name: str, *others: str) -> str:
    """A variant without a name is called by its place and alleles."""
    return ":".join((chromosome, *others[-3:])) if name == "." else name


def _beside(file: InputFile, ending: str) -> InputFile:
    return InputFile(file.url.rpartition(".")[0] + ending, file.name.rpartition(".")[0] + ending)


def _records(file: InputFile, least_fields: int) -> Iterator[list[str]]:
    """The fields of each line. No line may have fewer than the first."""
    if not file.place.is_file():
        raise InputError(f"{file.name} does not exist, and the binary file means nothing without it")
    first = None
    with file.open_text("utf-8-sig") as text:
        for fields in filter(None, map(str.split, text)):
            if len(fields) < max(least_fields, len(first := first or fields)):
                raise InputError(f"{file.name} has a line with too few fields: {' '.join(fields)[:60]!r}")
            yield fields
    if first is None:
        raise InputError(f"{file.name} is empty")


class Genotypes(Source):
    """How many copies of the first allele each sample has, or NaN. A variant's samples lie together, four to a byte."""

    def __init__(self, file: InputFile, samples: np.ndarray, variants: np.ndarray) -> None:
        self.name, self.shape, self.dtype = file.name, (len(samples), len(variants)), np.dtype(np.float64)
        self.chunks, self.reads_part_of_a_chunk = (min(len(samples), 4096), 1), file.is_local
        self.row_labels, self.column_labels, self._file = samples, variants, file

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        if not out.size:
            return out
        first, stop = rows.start // 4, -(-rows.stop // 4)
        starts = len(_BED_MAGIC) + first + -(-self.shape[0] // 4) * np.arange(columns.start, columns.stop)
        packed = workspace((len(starts), stop - first), np.uint8)
        with reading(self.name), self._file.place.open() as file:
            read_runs(file, starts, packed.dtype, packed)
        for variants in spans(len(starts), max(64, 2**16 // (stop - first))):
            codes = packed[variants].T.astype(np.intp, order="C")
            for row in range(min(4, len(out))):
                byte, place = divmod(rows.start % 4 + row, 4)
                target = out[row::4, variants]
                target[...] = _COUNTS[place].take(codes[byte : byte + len(target)])
        return out

    def fingerprint(self) -> str:
        return digest(file_fingerprint(self._file), self.shape)


class LowerTriangle(Source):
    """Rows that follow each other in a file, each up to the diagonal or whole. Only the lower triangle is read."""

    def __init__(self, file: InputFile, size: int, dtype: np.dtype, is_square: bool) -> None:
        self.name, self.shape, self.chunks, self.dtype = file.name, (size, size), (1, size), dtype
        self._file, self._is_square = file, is_square

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        wanted = np.arange(max(rows.start, columns.start), rows.stop)
        if len(wanted) and out.size:
            entries = columns.start + (
                wanted * self.shape[1] if self._is_square else wanted * (wanted + 1) // 2
            )
            target = out[-len(wanted) :, : rows.stop - columns.start]
            with reading(self.name), self._file.place.open() as file:
                read_runs(file, entries * self.dtype.itemsize, self.dtype, target)
        return out

    def fingerprint(self) -> str:
        return digest(file_fingerprint(self._file), self.shape)

    def prepare(self, job: Job) -> Source:
        # A block above the diagonal would take a request for each of its columns.
        return self if self._file.is_local else copy_to_scratch(self, job)
