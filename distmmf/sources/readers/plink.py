"""The binary files of PLINK and GCTA: genotypes, and relationship matrices.

bed-reader takes several times as long for a block of genotypes, and no library reads a relationship matrix in blocks.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime import workspace
from distmmf.sources.boxes import Box, BoxReader, BoxSource
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, digest, spans
from distmmf.sources.readers.claims import require_uncompressed
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.raw import RawArray, RawColumn
from distmmf.sources.triangles import from_triangle
from distmmf.sources.views import Mirrored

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
    shape = len(variants), -(-len(samples) // 4)
    if size != (needed := len(_BED_MAGIC) + shape[0] * shape[1]):
        raise InputError(
            f"{file.name} has {size:,} bytes, but the {len(samples):,} samples of its .fam and the "
            f"{len(variants):,} variants of its .bim take {needed:,}; it is cut short, or they belong to another file"
        )
    packed = RawArray(file, file.name, len(_BED_MAGIC), shape, np.dtype(np.uint8))
    return BoxSource(Genotypes(packed, len(samples))).replace(row_labels=samples, column_labels=variants)


def read_relationships(file: InputFile, role: Role, options: ReadOptions) -> Source:
    """A file such as a .grm.bin."""
    require_uncompressed(file)
    samples = sample_ids(_beside(file, ".id"))
    return _relationships(file, len(samples)).replace(row_labels=samples, column_labels=samples)


def _relationships(file: InputFile, count: int) -> Source:
    """The file has no header, so its size tells its precision and whether it is square."""
    size = file.place.mark().size
    for dtype in map(np.dtype, ("<f4", "<f8")):
        if size == count * (count + 1) // 2 * dtype.itemsize:
            entries = RawColumn(file, 0, size // dtype.itemsize, dtype)
            return from_triangle(entries, count, is_lower=True, has_diagonal=True)
        if size == count**2 * dtype.itemsize:
            square = BoxSource(RawArray(file, file.name, 0, (count, count), dtype))
            # PLINK's "square0" has zeros above the diagonal.
            return square if square.read(slice(0, 1), slice(1, None)).any() else Mirrored(square)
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


class Genotypes(BoxReader):
    """How many copies of the first allele each sample has, or NaN. A variant's samples lie together, four to a byte."""

    def __init__(self, packed: RawArray, samples: int) -> None:
        super().__init__(packed.name, (samples, packed.shape[0]), np.dtype(np.float64), (4096, 1))
        self._packed, self.reads_part_of_a_chunk = packed, "://" not in str(packed.origin)

    def fill(self, box: Box, out: np.ndarray) -> None:
        rows, columns = box
        first, stop = rows.start // 4, -(-rows.stop // 4)
        self._packed.fill(
            (columns, slice(first, stop)), packed := workspace((out.shape[1], stop - first), np.uint8)
        )
        for variants in spans(len(packed), max(64, 2**16 // (stop - first))):
            codes = packed[variants].T.astype(np.intp, order="C")
            for row in range(min(4, len(out))):
                byte, place = divmod(rows.start % 4 + row, 4)
                target = out[row::4, variants]
                target[...] = _COUNTS[place].take(codes[byte : byte + len(target)])

    def fingerprint(self) -> str:
        return digest(self._packed.fingerprint(), self.shape)
