"""Tables in Parquet, CSV and many NetCDF files, beside reading them with pandas or xarray first."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import xarray as xr

import distmmf
from benchmarks.harness import Row, run_command, timed

# A process's first read also pays for fresh memory, which pandas keeps from one read to the next.
_FIRST_READ = """
import sys, time, pandas, pyarrow.dataset, distmmf.sources.readers.parquet
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def run(folder: Path, large: bool) -> Iterator[Row]:
    values = np.random.default_rng(0).standard_normal((1_000_000 if large else 40_000, 32)).round(6)
    frame = pd.DataFrame(values, [f"s{n}" for n in range(len(values))]).add_prefix("x")
    frame.to_parquet(parquet := folder / "table.parquet")
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame.reset_index(names="id")), csv := folder / "table.csv")

    ours = _first_read("distmmf.open_table(sys.argv[1]).read(slice(None), slice(None))", parquet)
    theirs = _first_read("pandas.read_parquet(sys.argv[1]).to_numpy()", parquet)
    yield Row(f"a first read of {_described(parquet)}", ours, "pandas", theirs)
    yield _read_whole(parquet, lambda: pd.read_parquet(parquet).to_numpy(), repeats=7)
    yield _read_whole(csv, lambda: pd.read_csv(csv, index_col=0), repeats=2)
    yield _fit(_described(parquet), parquet, "pandas", lambda: pd.read_parquet(parquet))
    yield _fit(_described(csv), csv, "pandas", lambda: pd.read_csv(csv, index_col=0), repeats=1)

    cube = values.astype("f4").reshape(-1, 40, 80)
    days = pd.date_range("1990", periods=len(cube))
    grid = xr.DataArray(cube, {"time": days, "lat": np.arange(40.0), "lon": np.arange(80.0)}, name="sst")
    years = []
    for year, part in grid.groupby("time.year"):
        years.append(folder / f"sst.{year}.nc")
        part.to_netcdf(years[-1], engine="h5netcdf")
    yield _fit(f"{len(years)} NetCDF files", years, "xarray", lambda: xr.open_mfdataset(years).sst, repeats=1)

    np.save(path := folder / "table.npy", values)
    yield _fit(f"{_described(path)}, searched for gap markers", path, "missing=()", lambda: _unsearched(path))


def _unsearched(path: Path) -> object:
    return distmmf.open_table(path, missing=())


def _described(path: Path) -> str:
    return f"{path.name}, {path.stat().st_size / 1e6:.3g} MB"


def _first_read(statement: str, path: Path) -> float:
    command = [sys.executable, "-c", _FIRST_READ.format(statement), str(path)]
    return min(float(run_command(command)[2]) for _ in range(3))


def _read_whole(path: Path, peer: Callable[[], object], repeats: int) -> Row:
    def ours() -> object:
        return distmmf.open_table(path).read(slice(None), slice(None))

    # Results are dropped at once, or the next repeat would time the system's fresh pages.
    seconds = [timed(lambda read=read: read() is None, repeats)[0] for read in (ours, peer)]
    return Row(f"repeated reads of {_described(path)}", seconds[0], "pandas", seconds[1])


def _fit(case: str, data: object, peer: str, read: Callable[[], object], repeats: int = 3) -> Row:
    model = distmmf.PPCA(4)
    seconds = [timed(lambda get=get: model.fit(get()), repeats)[0] for get in (lambda: data, read)]
    return Row(f"PPCA of {case}", seconds[0], f"the same through {peer}", seconds[1])
