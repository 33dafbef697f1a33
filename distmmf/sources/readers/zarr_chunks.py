"""Decoding the chunks of a Zarr array, and finding them in its shards.

numcodecs decodes the common codecs directly, since Zarr copies each chunk several times, and fetches those of a shard
in turn. Zarr decodes all others.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distmmf.runtime import workspace
from distmmf.sources.boxes import Box
from distmmf.sources.readers.raw import read_box
from distmmf.store.files import File

Cell = tuple[int, ...]
Steps = list[tuple[str, dict[str, Any]]]
"""The name and configuration of each codec, in the order of encoding, as version 3 spells them."""

ABSENT = 2**64 - 1
"""The offset that a shard's index gives to a chunk that it does not hold."""
_COMMON_CODECS = {"blosc", "bz2", "crc32c", "fletcher32", "gzip", "lz4", "shuffle", "zlib", "zstd"}
_UNWRITTEN = np.frombuffer(b"\xf1not yet decoded", np.uint8)


class Request(NamedTuple):
    """A box of one chunk, and where it goes. A chunk without a length is its whole file."""

    key: str
    offset: int
    length: int | None
    inside: Box
    target: np.ndarray


class Decoder:
    """Turns the stored bytes of one chunk into an array."""

    def __init__(self, shape: Cell, dtype: np.dtype, steps: Steps, metadata: Any = None) -> None:
        """Zarr needs `metadata` if a step is uncommon: that of an array of one chunk."""
        from numcodecs import get_codec

        self._is_fortran = steps[0] == _fortran_order(len(shape))
        (first, serializer), *others = steps[self._is_fortran :]
        is_common = all(name in _COMMON_CODECS and how.get("location") != "start" for name, how in others)
        self.metadata: Any = None if first == "bytes" and is_common else metadata
        self.codecs = [] if self.metadata else [get_codec(_settings(*step)) for step in reversed(others)]
        self.shape, self.dtype = shape, dtype.newbyteorder(">" if serializer.get("endian") == "big" else "<")
        self.nbytes, self.is_plain = (
            prod(shape) * dtype.itemsize,
            not (self.metadata or self.codecs or self._is_fortran),
        )
        self.holds_shards, self._ends_in_blosc = "sharding_indexed" in dict(steps), steps[-1][0] == "blosc"

    def read(self, file: File, request: Request) -> None:
        """Read from a local file no more than is needed, and with no copy where that can be."""
        _, offset, length, inside, target = request
        length = file.size() if length is None else length
        if offset + length > file.size():
            raise ValueError("it ends early")
        if self.is_plain:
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
        # numcodecs trusts the length in a Blosc header, and would read past the end of a truncated chunk.
        if self._ends_in_blosc and len(data) < max(16, int.from_bytes(bytes(data[12:16]), "little")):
            raise ValueError("it is shorter than its Blosc header says")
        if self.metadata:
            return _through_zarr(data, self.metadata)
        room = None if self._is_fortran else room
        for step, codec in enumerate(self.codecs, 1):
            if step == len(self.codecs) and room is not None and _decode_in_place(codec, data, room):
                return room
            data = codec.decode(data)
        return np.frombuffer(data, self.dtype).reshape(self.shape, order="F" if self._is_fortran else "C")

    def is_full(self, data: bytes, inside: Box) -> bool:
        """Whether a shard whose index lies behind other codecs lacks no chunk, and so reads alike under any fill."""
        first, second = (_through_zarr(data, replace(self.metadata, fill_value=fill)) for fill in (0, 1))
        return np.array_equal(first[inside], second[inside], equal_nan=True)


def decoders(array: Any) -> tuple[Decoder, ShardIndex | None]:
    """The decoder of an array's chunks, and the index of its shards if each file is one."""
    described, shape, index = array.metadata.to_dict(), array.shards or array.chunks, None
    if array.metadata.zarr_format == 2:
        codecs = [*(array.filters or ()), *array.compressors]
        steps: Steps = [_fortran_order(array.ndim)] if array.metadata.order == "F" else []
        steps += [("bytes", {"endian": "big" if array.dtype.byteorder == ">" else "little"})]
        steps += [(codec.codec_id, codec.get_config()) for codec in codecs]
        return Decoder(shape, array.dtype, steps, array.metadata.update_shape(shape)), None
    if array.shards:
        sharding, shape = described["codecs"][0]["configuration"], array.chunks
        counts = (*np.floor_divide(array.shards, shape).tolist(), 2)
        index_decoder = Decoder(counts, np.dtype(np.uint64), _steps(sharding["index_codecs"]))
        index = ShardIndex(index_decoder, sharding["index_location"] == "start")
        described["codecs"] = sharding["codecs"]
    described |= {"shape": shape, "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}}}
    return Decoder(
        shape, array.dtype, _steps(described["codecs"]), array.metadata.from_dict(described)
    ), index


def _fortran_order(ndim: int) -> tuple[str, dict[str, Any]]:
    return "transpose", {"order": tuple(range(ndim))[::-1]}


def _steps(codecs: Any) -> Steps:
    return [(codec["name"].removeprefix("numcodecs."), codec.get("configuration", {})) for codec in codecs]


def _settings(name: str, configuration: dict[str, Any]) -> dict[str, Any]:
    """The compressors find in each chunk what they need to decode it."""
    return {"id": name, **(configuration if name == "shuffle" else {})}


def _through_zarr(data: Any, metadata: Any) -> np.ndarray:
    import zarr
    from zarr.core.buffer.cpu import Buffer
    from zarr.storage import MemoryStore, StorePath

    store = MemoryStore({metadata.encode_chunk_key((0,) * metadata.ndim): Buffer.from_bytes(bytes(data))})
    return np.asarray(zarr.Array(zarr.AsyncArray(metadata, StorePath(store)))[...])


def _decode_in_place(codec: Any, data: Any, chunk: np.ndarray) -> bool:
    """Decompress into `chunk` if the codec can, and say whether that filled it."""
    if codec.codec_id not in ("blosc", "lz4", "zstd") or chunk.nbytes < 2**14:
        return False
    # These codecs accept a buffer that is too long, which would leave stale values at its end.
    raw = chunk.reshape(-1).view(np.uint8)
    raw[-len(_UNWRITTEN) :] = _UNWRITTEN
    codec.decode(data, raw)
    return raw[-len(_UNWRITTEN) :].tobytes() != _UNWRITTEN.tobytes()


class ShardIndex(NamedTuple):
    """The table in each shard that gives the offset and the length of each of its chunks."""

    decoder: Decoder
    is_first: bool

    @property
    def extent(self) -> tuple[int, int]:
        """Its offset, from the end if negative, and its length. Only checksums may follow it."""
        length = self.decoder.nbytes + 4 * len(self.decoder.codecs)
        return 0 if self.is_first else -length, length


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
