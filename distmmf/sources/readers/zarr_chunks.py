"""The files that hold a Zarr array's chunks, and a quick way to decode those of the common codecs.

Zarr's own pipeline, which reads the rest, copies each chunk several times and fetches those of a shard in turn.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distmmf.runtime import workspace
from distmmf.sources.arrays import Box
from distmmf.sources.readers.raw import read_box
from distmmf.store.files import File

Cell = tuple[int, ...]

ABSENT = 2**64 - 1
"""The offset that a shard's index gives to a chunk that it does not hold."""
_COMMON_CODECS = {"blosc", "bz2", "crc32c", "gzip", "lz4", "zlib", "zstd"}
_UNWRITTEN = np.frombuffer(b"\xf1not yet decoded", np.uint8)


def codec_steps(metadata: Any) -> list[tuple[str, dict[str, Any]]]:
    """The name and configuration of each step that encodes a chunk or a shard, with version 2 put as version 3."""
    if metadata.zarr_format == 3:
        return _named([codec.to_dict() for codec in metadata.codecs])
    is_big = metadata.dtype.to_native_dtype().byteorder == ">"
    codecs = [*(metadata.filters or ()), *([metadata.compressor] if metadata.compressor else [])]
    return [
        *([("transpose", {})] if metadata.order == "F" else []),
        ("bytes", {"endian": "big" if is_big else "little"}),
        *((codec.codec_id, codec.get_config()) for codec in codecs),
    ]


def _named(codecs: Any) -> list[tuple[str, dict[str, Any]]]:
    return [(codec["name"].removeprefix("numcodecs."), codec.get("configuration", {})) for codec in codecs]


def require_whole_blosc(data: Any) -> None:
    """numcodecs trusts the length in a Blosc header, and would read past the end of a truncated chunk."""
    if len(data) < max(16, int.from_bytes(bytes(data[12:16]), "little")):
        raise ValueError("it is shorter than its Blosc header says")


@dataclass(frozen=True)
class Decoder:
    """Turns stored bytes into a C-ordered array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    codecs: tuple[Any, ...]
    """numcodecs' codecs, in the order of decoding."""

    @classmethod
    def of(cls, steps: list[tuple[str, dict[str, Any]]], shape: Cell, dtype: np.dtype) -> Decoder | None:
        """None unless the steps only compress and checksum."""
        from numcodecs import get_codec

        (first, serializer), *others = steps
        is_common = all(name in _COMMON_CODECS and how.get("location") != "start" for name, how in others)
        if first != "bytes" or not is_common:
            return None
        dtype = dtype.newbyteorder(">" if serializer.get("endian") == "big" else "<")
        return cls(shape, dtype, tuple(get_codec({"id": name}) for name, _ in reversed(others)))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self, file: File, request: Request) -> None:
        """Read from a local file no more than is needed, and with no copy where that can be."""
        _, offset, length, inside, target = request
        length = file.size() if length is None else length
        if offset + length > file.size():
            raise ValueError("it ends early")
        if not self.codecs:
            if length != self.nbytes:
                raise ValueError(f"it has {length:,} bytes, not {self.nbytes:,}")
            read_box(file, offset, self.shape, self.dtype, inside, target)
            return
        file.read_into(offset, data := workspace(length, np.uint8))
        is_whole = (target.shape, target.dtype) == (self.shape, self.dtype) and target.flags.c_contiguous
        chunk = self.decode(data, target if is_whole else workspace(self.shape, self.dtype))
        if chunk is not target:
            target[...] = chunk[inside]

    def decode(self, data: Any, room: np.ndarray | None = None) -> np.ndarray:
        """The chunk, in `room` if the last codec can put it there."""
        for step, codec in enumerate(self.codecs, 1):
            if codec.codec_id == "blosc":
                require_whole_blosc(data)
            if step == len(self.codecs) and room is not None and _decode_in_place(codec, data, room):
                return room
            data = codec.decode(data)
        return np.frombuffer(data, self.dtype).reshape(self.shape)


def _decode_in_place(codec: Any, data: Any, chunk: np.ndarray) -> bool:
    """Decompress into `chunk` if the codec can, and say whether that filled it."""
    if codec.codec_id not in ("blosc", "lz4", "zstd") or chunk.nbytes < 2**14:
        return False
    # These codecs accept a buffer that is too long, which would leave stale values at its end.
    raw = chunk.reshape(-1).view(np.uint8)
    raw[-len(_UNWRITTEN) :] = _UNWRITTEN
    codec.decode(data, raw)
    return raw[-len(_UNWRITTEN) :].tobytes() != _UNWRITTEN.tobytes()


@dataclass(frozen=True)
class ShardIndex:
    """The table in each shard that gives the offset and the length of each of its chunks."""

    decoder: Decoder
    is_first: bool
    chunk_steps: list[tuple[str, dict[str, Any]]]

    @classmethod
    def of(cls, array: Any) -> ShardIndex | None:
        """None unless each file of the array is one shard, whose chunks are not shards in turn."""
        (name, sharding), *others = codec_steps(array.metadata)
        if name != "sharding_indexed" or others or name in dict(steps := _named(sharding["codecs"])):
            return None
        counts = [outer // inner for outer, inner in zip(array.shards, array.chunks, strict=True)]
        decoder = Decoder.of(_named(sharding["index_codecs"]), (*counts, 2), np.dtype(np.uint64))
        return cls(decoder, sharding["index_location"] == "start", steps) if decoder else None

    @property
    def extent(self) -> tuple[int, int]:
        """Its offset, from the end if negative, and its length. Only checksums may follow it."""
        length = self.decoder.nbytes + 4 * len(self.decoder.codecs)
        return 0 if self.is_first else -length, length

    def require_whole(self, shard: bytes) -> None:
        start, length = self.extent
        index = self.decoder.decode(shard[start : start + length or None])
        if (index[index[..., 0] != ABSENT].sum(axis=1, dtype=float) > len(shard)).any():
            raise ValueError("its index points past its end")


class Request(NamedTuple):
    """A box of one chunk, and where it goes. A chunk without a length is its whole file."""

    key: str
    offset: int
    length: int | None
    inside: Box
    target: np.ndarray


def pieces(box: Box, chunk: tuple[int, ...]) -> Iterator[tuple[Cell, Box, Box]]:
    """For each chunk that a box meets: its cell, the part of it that is wanted, and where that lies in the box."""
    cuts = [list(_cuts(span, size)) for span, size in zip(box, chunk, strict=True)]
    for piece in product(*cuts):
        cell, inside, place = zip(*piece, strict=True)
        yield cell, inside, place


def _cuts(span: slice, size: int) -> Iterator[tuple[int, slice, slice]]:
    for index in range(span.start // size, -(-span.stop // size)):
        start, stop = max(span.start, index * size), min(span.stop, (index + 1) * size)
        inside = slice(start - index * size, stop - index * size)
        yield index, inside, slice(start - span.start, stop - span.start)
