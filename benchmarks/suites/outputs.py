"""Converting a .npy file to each format, beside the usual library for it; and a store's lazy array."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import pandas as pd
import xarray

import distmmf
from benchmarks.harness import Row, timed
from distmmf.store import Contents, LazyArray, read_store, write_store

REPEATS = 4
Write = Callable[[np.ndarray, str], object]
PEERS: dict[str, tuple[str, Write]] = {
    ".zarr": (
        "Dask's to_zarr",
        lambda values, path: dask.array.from_array(values, (16_384, -1), name=False).to_zarr(
            path, mode="w", compressors=None
        ),
    ),
    ".nc": ("xarray's to_netcdf", lambda values, path: xarray.DataArray(values, name="x").to_netcdf(path)),
    ".parquet": (
        "pandas' to_parquet",
        lambda values, path: pd.DataFrame(values).add_prefix("x").to_parquet(path),
    ),
    ".npy": ("numpy.save", lambda values, path: np.save(path, values)),
    ".csv": ("pandas' to_csv", lambda values, path: pd.DataFrame(values).to_csv(path, index=False)),
}


def run(folder: Path, large: bool) -> Iterator[Row]:
    random = np.random.default_rng(0)
    values = random.standard_normal((2_000_000 if large else 250_000, 64))
    for ending, (peer, write) in PEERS.items():
        rows = len(values) // 10 if ending == ".csv" else len(values)
        np.save(source := folder / "source.npy", values[:rows])
        seconds, _ = timed(
            partial(distmmf.convert, source, folder / f"ours{ending}", overwrite=True), REPEATS
        )
        peer_seconds, _ = timed(partial(_convert, source, write, folder / f"peer{ending}"), REPEATS)
        yield Row(f"convert {rows:,} × 64 to {ending}", seconds, f"numpy.load and {peer}", peer_seconds)

    sketch = random.standard_normal((262_144 if large else 32_768, 1152), np.float32)
    contents = Contents({}, {}, {"y": (("row", "column"), LazyArray(sketch))})
    seconds, _ = timed(partial(write_store, folder / "store.zarr", contents, overwrite=True), REPEATS)
    peer_seconds, _ = timed(partial(_write_synced, sketch, PEERS[".npy"][1], folder / "y.npy"), REPEATS)
    yield Row(f"store a lazy array of {sketch.nbytes / 1e6:.0f} MB", seconds, "numpy.save", peer_seconds)
    seconds, _ = timed(read_store(folder / "store.zarr").lazy["y"][1].read, REPEATS)
    yield Row(
        "read and check it", seconds, "numpy.load", timed(partial(np.load, folder / "y.npy"), REPEATS)[0]
    )


def _convert(source: Path, write: Write, path: Path) -> None:
    _write_synced(np.load(source), write, path)


def _write_synced(values: np.ndarray, write: Write, path: Path) -> None:
    """A single file is synced to the disk, as distmmf's are."""
    write(values, str(path))
    if path.is_file():
        with path.open("rb") as file:
            os.fsync(file.fileno())
