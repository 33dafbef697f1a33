"""What a store holds, and its encoding as the files of a Zarr group."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import DamagedStoreError
from distmmf.store.files import concurrently
from distmmf.store.folder import Folder
from distmmf.store.lazy import LAZY, LazyArray, StoredArray

if TYPE_CHECKING:
    import xarray

METADATA = "zarr.json"
_CHUNK_BYTES = 16 << 20
_OWN_CODECS = {"bytes", "vlen-utf8", "crc32c"}


@dataclass(frozen=True)
class Contents:
    """Named arrays, each as (dimensions, values), and JSON attributes. `attrs["kind"]` says what it is.

    The `lazy` arrays are large ones, which reading a store neither loads nor checks until they are used.
    """

    arrays: dict[str, tuple[tuple[str, ...], np.ndarray]]
    attrs: dict[str, Any]
    lazy: dict[str, tuple[tuple[str, ...], LazyArray]] = field(default_factory=dict)

    def to_xarray(self) -> xarray.Dataset:
        """The same arrays, but for the lazy ones, and the attributes as a Dataset."""
        import xarray

        return xarray.Dataset(self.arrays, attrs=self.attrs)

    def verify(self) -> None:
        """Check the lazy arrays too."""
        for _, array in self.lazy.values():
            if isinstance(array, StoredArray):
                array.verify()

    def apart_from_scratch(self) -> Contents:
        """With those lazy arrays in memory that would vanish with their job."""
        lazy = {
            name: (dimensions, array if isinstance(array, StoredArray) else LazyArray(array.read()))
            for name, (dimensions, array) in self.lazy.items()
        }
        return replace(self, lazy=lazy)


def to_json(value: Any, **style: Any) -> str:
    """JSON that also takes NumPy's scalars and arrays."""
    return json.dumps(value, default=lambda other: other.tolist(), **style)


def group_metadata(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def encode(contents: Contents) -> Iterator[tuple[str, memoryview]]:
    """The group's files by path, but for the chunks of lazy arrays."""
    import zarr
    from zarr.codecs import Crc32cCodec

    yield METADATA, memoryview(to_json(group_metadata(contents.attrs), indent=1).encode())
    for name, (dimensions, lazy) in contents.lazy.items():
        yield f"{name}/{METADATA}", memoryview(to_json(lazy.metadata(dimensions), indent=1).encode())
    for name, (dimensions, values) in contents.arrays.items():
        values = np.asarray(values)
        is_text = values.dtype.kind in "OUST"
        files: dict[str, Any] = {}
        array = zarr.create_array(
            files,
            shape=values.shape,
            dtype=str if is_text else values.dtype,
            chunks=_chunks(values),
            # Our reader uses the pointer's checksums. These are for plain Zarr and xarray.
            compressors=Crc32cCodec(),
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=dimensions,
            zarr_format=3,
            config={"write_empty_chunks": True},
        )
        if values.size:
            array[...] = values.astype(np.dtypes.StringDType()) if is_text else values
        for key in sorted(files):
            yield f"{name}/{key}", files.pop(key).as_numpy_array().data


def _chunks(values: np.ndarray) -> tuple[int, ...]:
    shape = tuple(max(1, length) for length in values.shape)
    count = max(1, math.ceil(values.nbytes / _CHUNK_BYTES))
    return (math.ceil(shape[0] / count), *shape[1:]) if shape else ()


def decode(
    store: Folder, generation: str, checksums: dict[str, str], read: Callable[[str], bytes]
) -> Contents:
    """The inverse of `encode`. Zarr sees only the bytes that `read` has vouched for."""
    keys: dict[str, dict[str, str]] = {}
    for path in checksums.keys() - {METADATA}:
        name, _, key = path.rpartition("/")
        keys.setdefault(name, {})[key] = checksums[path]
    descriptions = [path for path in checksums if path.endswith(METADATA)]
    # On a local disk, threads would only wait for each other.
    read_each = map if store.is_local else concurrently
    files = dict(zip(descriptions, read_each(read, descriptions), strict=True))
    contents = Contents({}, json.loads(files.pop(METADATA))["attributes"])
    for path, text in files.items():
        name, metadata = path.rpartition("/")[0], json.loads(text)
        if metadata.get("attributes", {}).get(LAZY):
            array = StoredArray(store, f"{generation}/{name}", metadata, keys[name])
            contents.lazy[name] = tuple(metadata["dimension_names"]), array
        else:
            chunks = [key for key in keys[name] if key != METADATA]
            data = read_each(read, [f"{name}/{key}" for key in chunks])
            contents.arrays[name] = _decode_array(
                name, {METADATA: text, **dict(zip(chunks, data, strict=True))}
            )
    return contents


def _decode_array(name: str, files: dict[str, bytes]) -> tuple[tuple[str, ...], np.ndarray]:
    import zarr
    from zarr.buffer.cpu import Buffer

    metadata = json.loads(files[METADATA])
    if not {codec["name"] for codec in metadata["codecs"]} <= _OWN_CODECS:
        raise DamagedStoreError(f"the array {name} asks for a codec that distmmf never writes")
    store = zarr.storage.MemoryStore({key: Buffer.from_bytes(data) for key, data in files.items()})
    array = zarr.open_array(store, mode="r", zarr_format=3)
    if array.size and array.nchunks != len(files) - 1:
        raise DamagedStoreError(f"the array {name} lacks chunks")
    values = np.asarray(array[...])
    if values.dtype.kind in "OT":
        values = values.astype(object).astype(str)
    return tuple(metadata.get("dimension_names", ())), values
