"""Zarr chunks, decoded by numcodecs straight into the caller's memory.

Zarr's own pipeline allocates up to three times its output and spends a fraction of a millisecond on each chunk.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime import workspace
from distmmf.sources.arrays import Box
from distmmf.sources.readers.byte_ranges import Extent, Files

Cell = tuple[int, ...]

_ABSENT = 2**64 - 1
_UNWRITTEN = np.frombuffer(b"\xf1not yet decoded", np.uint8)


@dataclass(frozen=True)
class Sharding:
    """How many chunks a shard holds along each axis, and how its index is kept."""

    counts: tuple[int, ...]
    index_first: bool
    index_codecs: tuple[Any, ...]


@dataclass(frozen=True)
class ChunkFormat:
    """All that it takes to find and decode an array's chunks."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: float
    axes: tuple[int, ...]
    """The order in which a chunk's axes are stored."""
    codecs: tuple[Any, ...]
    """numcodecs' codecs, in the order of decoding."""
    key_prefix: str
    separator: str
    sharding: Sharding | None

    def key(self, cell: Cell) -> str:
        return self.key_prefix + self.separator.join(map(str, cell))


def chunk_format(array: Any) -> ChunkFormat | None:
    """The format of a Zarr array's chunks, or None if only Zarr's own pipeline can decode them."""
    metadata, axes = array.metadata, tuple(range(array.ndim))
    prefix, separator = key_pattern(array)
    fill = float(array.fill_value or 0)
    if metadata.zarr_format == 2:
        codecs = (*([metadata.compressor] if metadata.compressor else []), *reversed(metadata.filters or ()))
        order = axes if metadata.order == "C" else axes[::-1]
        return ChunkFormat(array.chunks, array.dtype, fill, order, codecs, prefix, separator, None)
    chain, sharding = [codec.to_dict() for codec in metadata.codecs], None
    if [step["name"] for step in chain] == ["sharding_indexed"]:
        shard = chain[0]["configuration"]
        index_chain = _byte_codecs(shard["index_codecs"], np.dtype(np.uint64))
        if index_chain is None or index_chain[0] != "<u8":
            return None
        counts = tuple(outer // inner for outer, inner in zip(array.shards, array.chunks, strict=True))
        sharding = Sharding(counts, shard["index_location"] == "start", index_chain[1])
        chain = list(shard["codecs"])
    if chain[0]["name"] == "transpose":
        axes = tuple(chain.pop(0)["configuration"]["order"])
    if (decoding := _byte_codecs(chain, array.dtype)) is None:
        return None
    return ChunkFormat(array.chunks, decoding[0], fill, axes, decoding[1], prefix, separator, sharding)


def key_pattern(array: Any) -> tuple[str, str]:
    """What comes before a chunk's indices in its key, and what stands between them."""
    key = array.metadata.encode_chunk_key((0, 0))
    return key[:-3], key[-2]


def _byte_codecs(chain: Sequence[dict], dtype: np.dtype) -> tuple[np.dtype, tuple[Any, ...]] | None:
    """The stored type and the decoders of a version 3 chain that is plain bytes, compressed or checksummed."""
    from numcodecs import get_codec

    names = [step["name"].removeprefix("numcodecs") for step in chain[1:]]
    if chain[0]["name"] != "bytes" or not {"blosc", "bz2", "crc32c", "gzip", "lz4", "zlib", "zstd"} >= {
        *names
    }:
        return None
    if any(step.get("configuration", {}).get("location") == "start" for step in chain):
        return None
    big_endian = chain[0].get("configuration", {}).get("endian") == "big"
    return dtype.newbyteorder(">" if big_endian else "<"), tuple(
        get_codec({"id": n}) for n in reversed(names)
    )


class ChunkReader:
    """Reads boxes of one array."""

    def __init__(self, files: Files, form: ChunkFormat, name: str) -> None:
        self._files, self._format, self._name = files, form, name
        self._chunk_bytes = prod(form.shape) * form.dtype.itemsize
        self._c_order = form.axes == tuple(range(len(form.shape)))
        self.reads_part_of_a_chunk = files.is_local and not form.codecs and self._c_order

    def fill(self, box: Box, out: np.ndarray) -> None:
        """Read a box into an array of its shape."""
        cuts = [list(_cuts(span, size)) for span, size in zip(box, self._format.shape, strict=True)]
        pieces = [tuple(zip(*piece, strict=True)) for piece in product(*cuts)]
        extents = self._locate([cell for cell, _, _ in pieces])
        stored = []
        for (_, inside, place), extent in zip(pieces, extents, strict=True):
            if extent is None:
                out[place] = self._format.fill
            else:
                stored.append((extent, inside, out[place]))
        plain = self.reads_part_of_a_chunk
        contents = self._files.fetch([] if plain else [each[0] for each in stored], self._chunk_bytes)
        for extent, inside, target in stored:
            try:
                if plain:
                    self._read_plain(extent, inside, target)
                else:
                    self._decode(next(contents), inside, target)
            except FileNotFoundError:
                target[...] = self._format.fill
            except (ValueError, RuntimeError, EOFError) as error:
                raise self._damaged(extent.key, error) from error

    def shard_index(self, shard: Cell) -> np.ndarray | None:
        """The offset and length of each chunk of a shard, or None if the shard is absent."""
        sharding, key = self._format.sharding, self._format.key(shard)
        assert sharding is not None
        size = 16 * prod(sharding.counts) + 4 * len(sharding.index_codecs)
        (data,) = self._files.fetch([Extent(key, 0 if sharding.index_first else -size, size)], size)
        if data is None:
            return None
        try:
            for codec in sharding.index_codecs:
                data = codec.decode(data)
            return np.frombuffer(data, "<u8").reshape(*sharding.counts, 2).copy()
        except (ValueError, RuntimeError) as error:
            raise self._damaged(key, error) from error

    def chunks_in_shard(self, shard: Cell) -> np.ndarray:
        """The cells of the chunks that a shard holds."""
        index = self.shard_index(shard)
        if index is None:
            return np.empty((0, len(shard)), np.int64)
        return np.argwhere(index[..., 0] != _ABSENT) + np.multiply(shard, index.shape[:-1])

    def _locate(self, cells: list[Cell]) -> list[Extent | None]:
        form = self._format
        if form.sharding is None:
            return [Extent(form.key(cell)) for cell in cells]
        indexes: dict[Cell, np.ndarray | None] = {}
        extents: list[Extent | None] = []
        for cell in cells:
            shard, within = zip(*map(divmod, cell, form.sharding.counts), strict=True)
            if shard not in indexes:
                indexes[shard] = self.shard_index(shard)
            index = indexes[shard]
            offset, length = (_ABSENT, 0) if index is None else index[within].tolist()
            extents.append(None if offset == _ABSENT else Extent(form.key(shard), offset, length))
        return extents

    def _read_plain(self, extent: Extent, inside: Box, target: np.ndarray) -> None:
        """Read only the wanted rows of an uncompressed chunk."""
        form = self._format
        with self._files.open(extent.key) as file:
            if (size := extent.length or file.size()) != self._chunk_bytes:
                raise ValueError(f"it has {size:,} bytes, not {self._chunk_bytes:,}")
            file.read_box(extent.offset, form.shape, form.dtype, inside, target)

    def _decode(self, data: Any, inside: Box, target: np.ndarray) -> None:
        form = self._format
        if data is None:
            target[...] = form.fill
            return
        for codec in form.codecs[:-1]:
            data = codec.decode(data)
        whole = self._c_order and target.shape == form.shape and target.dtype == form.dtype
        chunk = target if whole and target.flags.c_contiguous else workspace(form.shape, form.dtype)
        if not (form.codecs and _decode_in_place(form.codecs[-1], data, chunk)):
            chunk = np.frombuffer(form.codecs[-1].decode(data) if form.codecs else data, form.dtype)
        if chunk is not target:
            stored = chunk.reshape([form.shape[axis] for axis in form.axes])
            target[...] = (stored if self._c_order else stored.transpose(np.argsort(form.axes)))[inside]

    def _damaged(self, key: str, error: Exception) -> InputError:
        return InputError(f"chunk {key} of {self._name} is damaged ({error}); write it again")


def _cuts(span: slice, size: int) -> Iterator[tuple[int, slice, slice]]:
    """For each chunk that a span meets: its index, the part of it that is wanted, and where that goes."""
    for index in range(span.start // size, -(-span.stop // size)):
        start, stop = max(span.start, index * size), min(span.stop, (index + 1) * size)
        inside = slice(start - index * size, stop - index * size)
        yield index, inside, slice(start - span.start, stop - span.start)


def _decode_in_place(codec: Any, data: Any, chunk: np.ndarray) -> bool:
    """Decompress into `chunk` if the codec can, and say whether that filled it."""
    if codec.codec_id not in ("blosc", "lz4", "zstd") or chunk.nbytes < 2**14:
        return False
    # These codecs accept a buffer that is too long, which would leave stale values at its end.
    raw = chunk.reshape(-1).view(np.uint8)
    raw[-len(_UNWRITTEN) :] = _UNWRITTEN
    codec.decode(data, raw)
    return raw[-len(_UNWRITTEN) :].tobytes() != _UNWRITTEN.tobytes()
