"""Each format, opened and read whole, beside its own library's plain read."""

import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp
import xarray as xr
import zarr
from scipy.sparse.csgraph import laplacian as scipy_laplacian

import distmmf
from benchmarks.harness import Row, run_command, timed
from distmmf.jobs.job import Job, run_job
from distmmf.runtime import workspace
from distmmf.sources import Panels, open_panels


def run(folder: Path, large: bool) -> Iterator[Row]:
    yield from _zarr_layouts(folder, 16_384 if large else 4096)
    yield from _tables(folder, 1_000_000 if large else 40_000)
    yield from _graphs(folder, 1000 if large else 300)


def _beside(case: str, ours: Callable, peer: str, theirs: Callable) -> Row:
    # Results are dropped at once, or the next repeat would time the system's fresh pages.
    seconds = [timed(lambda read=read: read() is None, 3)[0] for read in (ours, theirs)]
    return Row(case, seconds[0], peer, seconds[1])


def _sum_panel(index: int, panels: Panels) -> float:
    return panels.read(index, workspace((panels.size, panels.width), panels.dtype)).sum()


def _panel_pass(path: Path) -> float:
    source = distmmf.open_matrix(path)

    def body(job: Job) -> float:
        panels = open_panels(source.prepare(job), job, 2**28)
        return sum(job.runner.map("read", _sum_panel, range(len(panels.bounds)), panels))

    return run_job(body, input_bytes=source.nbytes)


def _zarr_layouts(folder: Path, size: int) -> Iterator[Row]:
    points = np.random.default_rng(0).random((size, 2), np.float32)
    matrix, path = distmmf.kernel(points).read(slice(None), slice(None)), folder / "matrix.zarr"
    layouts = {
        "1024² chunks": {"chunks": (1024, 1024), "compressors": None},
        "1024² chunks, zstd": {"chunks": (1024, 1024)},
        "128² chunks": {"chunks": (128, 128), "compressors": None},
        "chunks of 64 rows": {"chunks": (64, size), "compressors": None},
        "256² chunks in shards, zstd": {"chunks": (256, 256), "shards": (2048, 2048)},
    }
    for name, layout in layouts.items():
        zarr.create_array(path, data=matrix, **layout)
        plain = dask.array.from_zarr(path).sum().compute
        yield _beside(f"Zarr {size:,}², {name}", partial(_panel_pass, path), "dask from_zarr sum", plain)
        shutil.rmtree(path)


def _read(path: Path) -> np.ndarray:
    return distmmf.open_table(path).read(slice(None), slice(None))


def _read_hdf5(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["table"][:]


def _tables(folder: Path, rows: int) -> Iterator[Row]:
    values = np.random.default_rng(0).standard_normal((rows, 32)).round(6)
    frame = pd.DataFrame(values, [f"s{n}" for n in range(rows)], [f"x{n}" for n in range(32)])
    wide, grid = pd.DataFrame(values.reshape(-1, 4000)[:1000]), xr.DataArray(values, name="table")
    csv = partial(pd.read_csv, index_col=0)
    packing = {"table": {"dtype": "i4", "scale_factor": 1e-6, "_FillValue": -(2**31)}}
    formats = {
        "tall.csv": (frame.to_csv, "pandas", csv),
        "wide.csv": (wide.to_csv, "pandas", csv),
        "small.csv": (frame[:100].to_csv, "pandas", csv),
        "book.xlsx": (frame[: rows // 50].to_excel, "pandas", pd.read_excel),
        "table.parquet": (frame.to_parquet, "pandas", lambda path: pd.read_parquet(path).to_numpy()),
        "table.npy": (lambda path: np.save(path, values), "numpy", np.load),
        "table.h5": (partial(grid.to_netcdf, engine="h5netcdf"), "h5py", _read_hdf5),
        "packed.nc": (
            partial(grid.to_netcdf, engine="h5netcdf", encoding=packing),
            "xarray",
            xr.load_dataset,
        ),
    }
    for name, (write, peer, read) in formats.items():
        write(path := folder / name)
        case = f"{name}, {path.stat().st_size / 1e6:.3g} MB"
        yield _beside(case, partial(_read, path), peer, partial(read, path))
    table, script = folder / "tall.csv", "import sys, pandas; pandas.read_csv(sys.argv[1], index_col=0)"
    seconds, peak, _ = run_command([sys.executable, "-m", "distmmf", "convert", table, folder / "out.zarr"])
    peer_seconds, peer_peak, _ = run_command([sys.executable, "-c", script, table])
    note = f"{peak:.2f} GB beside {peer_peak:.2f} GB"
    yield Row("distmmf convert tall.csv", seconds, "a process that reads it with pandas", peer_seconds, note)


def _graphs(folder: Path, side: int) -> Iterator[Row]:
    nodes = np.random.default_rng(0).permutation(side * side).reshape(side, side)
    heads, tails = np.r_[nodes[1:].flat, nodes[:, 1:].flat], np.r_[nodes[:-1].flat, nodes[:, :-1].flat]
    graph = sp.coo_array((np.ones(len(heads)), (heads, tails)), shape=(nodes.size, nodes.size))
    graph = sp.csr_array(graph + graph.T)

    def edges_by_pandas(path: Path) -> sp.csr_array:
        ends = pd.read_csv(path, sep=" ", header=None).to_numpy().T
        one_way = sp.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape=graph.shape)
        return one_way + one_way.T

    write_edges = partial(pd.DataFrame({0: heads, 1: tails}).to_csv, sep=" ", header=False, index=False)
    formats = {
        "grid.edges": (write_edges, "pandas and SciPy", edges_by_pandas),
        "grid.mtx": (partial(scipy.io.mmwrite, a=graph), "SciPy", lambda path: scipy.io.mmread(path).tocsr()),
        "grid.npz": (partial(sp.save_npz, matrix=graph), "SciPy", sp.load_npz),
    }
    for name, (write, peer, read) in formats.items():
        write(path := folder / name)
        yield _beside(
            f"{name}, {nodes.size:,} nodes", partial(distmmf.open_matrix, path), peer, partial(read, path)
        )
    ours, theirs = partial(distmmf.laplacian, graph, True), lambda: scipy_laplacian(graph, True).tocsr()
    yield _beside(f"normalized Laplacian, {nodes.size:,} nodes", ours, "SciPy", theirs)
