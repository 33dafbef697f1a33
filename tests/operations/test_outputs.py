"""An output is what its name says, keeps its labels, appears whole, and notices damage."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import distmmf
from distmmf import DamagedStoreError, InputError, convert, open_table
from distmmf.sources import passes
from distmmf.sources.writers import write_table
from distmmf.store.folder import LocalFolder, open_folder
from distmmf.store.lock import Lock
from distmmf.store.publishing import verify_publication

RANDOM = np.random.default_rng(0)
LABELS = ["a,b", 'say "so"', "two\nlines", *(f"row {row}" for row in range(37))]
FRAME = pd.DataFrame(RANDOM.standard_normal((40, 3)) * [1, 1e-30, 1e30], LABELS, ["x", "y, z", "é"])
FRAME.iloc[5, 1] = np.nan

READERS = {
    ".csv": lambda path: pd.read_csv(path, index_col=0, dtype=str).astype(float),
    ".parquet": pd.read_parquet,
    ".nc": lambda path: xr.load_dataarray(path).to_pandas(),
    ".zarr": lambda path: xr.open_dataarray(path, engine="zarr", consolidated=False).to_pandas(),
    ".npy": lambda path: pd.DataFrame(np.load(path), FRAME.index, FRAME.columns),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_BYTES", 1)
    monkeypatch.setattr(passes, "_TALLEST_STRIP_BYTES", 2000)


def assert_holds(path, frame):
    found = READERS[path.suffix](path)
    np.testing.assert_array_equal(found, frame)
    assert (list(found.index), list(found.columns)) == (list(frame.index), list(frame.columns))


def chunk_of(store):
    return next(path for path in sorted(store.rglob("c/**/0")) if path.is_file())


@pytest.mark.parametrize("ending", READERS)
def test_other_programs_read_a_table_back_exactly(tmp_path, ending):
    convert(FRAME, tmp_path / f"streamed{ending}")
    write_table(tmp_path / f"small{ending}", FRAME, "values")
    for name in ("streamed", "small"):
        assert_holds(tmp_path / f"{name}{ending}", FRAME)


@pytest.mark.parametrize("ending", [".csv", ".nc", ".npy", ".parquet"])
def test_a_small_table_can_be_verified(tmp_path, ending):
    write_table(path := tmp_path / f"small{ending}", FRAME, "values")
    verify_publication(open_folder(path))
    with pytest.raises(InputError, match="exists already"):
        write_table(path, FRAME, "values")
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(distmmf.DamagedStoreError):
        verify_publication(open_folder(path))


def test_workers_write_what_threads_do(tmp_path, client):
    convert(FRAME, tmp_path / "t.csv", client=client)
    assert_holds(tmp_path / "t.csv", FRAME)


@pytest.mark.parametrize("ending", [".nc", ".zarr"])
def test_a_name_cannot_lead_out_of_the_output(tmp_path, ending):
    series = pd.Series([1.0, 2.0], pd.Index(["a", "b"], name="km/h"), name="../../../../x")
    write_table(path := tmp_path / f"t{ending}", series)
    found = READERS[ending](path)
    assert (found.to_dict(), found.index.name) == (series.to_dict(), "km_h")
    assert list(tmp_path.glob("[!.]*")) == [path]


def test_no_label_becomes_a_formula(tmp_path):
    convert(pd.DataFrame([[-1.5, 2.0]], ["=1+1"], ["@a", "b"]), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_bytes() == b"row,'@a,b\r\n'=1+1,-1.5,2\r\n"


@pytest.mark.parametrize("ending", [".nc", ".zarr"])
def test_a_filled_cube_keeps_its_units_coordinates_and_calendar(tmp_path, ending):
    time = xr.date_range("2001-02-25", periods=12, calendar="360_day", use_cftime=True)
    coords = {"time": time, "lat": ("lat", [10.0, 20.0], {"units": "degrees_north"}), "lon": [1, 2, 3]}
    cube = xr.DataArray(RANDOM.random((12, 2, 3)), coords, ("time", "lat", "lon"), "sst", {"units": "K"})
    cube = cube.assign_coords(depth=(("lat", "lon"), RANDOM.random((2, 3))))
    model = distmmf.PPCA(1).fit(cube)
    cube[3, 0, 0] = np.nan
    model.impute(cube, out=(path := tmp_path / f"filled{ending}"))
    convert(cube, copy := tmp_path / f"copy{ending}")
    options = {"engine": "zarr", "consolidated": False} if ending == ".zarr" else {}
    for place, truth in [(path, model.impute(cube)), (copy, cube)]:
        found = xr.load_dataarray(place, **options)
        xr.testing.assert_allclose(found, truth)
        assert (found.units, found.lat.units, found.time.dt.calendar) == ("K", "degrees_north", "360_day")


def test_a_flat_table_names_the_cells_of_a_grid(tmp_path):
    coords = {"time": pd.date_range("2020", periods=2), "lat": [1.5], "lon": [7, 8]}
    convert(xr.DataArray(np.arange(4.0).reshape(2, 1, 2), coords), tmp_path / "t.csv")
    lines = ["time,lat=1.5 lon=7,lat=1.5 lon=8", "2020-01-01,0,1", "2020-01-02,2,3"]
    assert (tmp_path / "t.csv").read_text().splitlines() == lines


def test_a_name_that_promises_another_format_is_refused(tmp_path):
    f = distmmf.factorize(np.eye(4))
    for write in (f.save, f.to_zarr, lambda out: distmmf.PPCA(1).fit(np.eye(4), out=out)):
        with pytest.raises(InputError, match=r"not a \.nc file"):
            write(tmp_path / "result.NC")
    with pytest.raises(InputError, match=r"cannot be written as \.xlsx"):
        convert(FRAME, tmp_path / "t.xlsx")
    assert not any(tmp_path.iterdir())


def test_a_lost_chunk_is_noticed_and_made_again(out):
    convert(FRAME, out)
    (out / "matrix/c/0/0").unlink()
    with pytest.raises(DamagedStoreError):
        open_table(out).read(slice(None), slice(None))
    with pytest.raises(DamagedStoreError, match="matrix/c/0/0 is missing"):
        verify_publication(open_folder(out))
    convert(FRAME, out)
    verify_publication(open_folder(out))
    assert_holds(out, FRAME)


def test_a_reconstruction_is_a_plain_array_with_checksums(out):
    f = distmmf.factorize(np.cov(RANDOM.random((9, 20))))
    f.to_zarr(out, np.float32)
    np.testing.assert_allclose(zarr.open_array(out)[:], f.to_dense(), atol=1e-7)
    chunk_of(out).write_bytes(b"torn")
    with pytest.raises(DamagedStoreError, match="fails its checksum"):
        verify_publication(open_folder(out))


@pytest.mark.parametrize("name", ["t.zarr", "t.csv"])
def test_a_rerun_leaves_its_own_output_alone_and_never_replaces_an_edited_one(tmp_path, name):
    convert(FRAME, out := tmp_path / name)
    file = out / "matrix/c/0/0" if out.is_dir() else out
    written = file.stat().st_ino
    convert(FRAME, out)
    assert file.stat().st_ino == written
    file.write_bytes(edited := file.read_bytes()[::-1])
    with pytest.raises(DamagedStoreError):
        verify_publication(open_folder(out))
    with pytest.raises(InputError, match="--overwrite"):
        convert(FRAME, out)
    assert file.read_bytes() == edited
    convert(FRAME, out, overwrite=True)
    assert_holds(out, FRAME)


@pytest.mark.filterwarnings("ignore:Object at")
@pytest.mark.parametrize("name", ["t.zarr", "t.csv"])
def test_a_stop_at_any_write_or_move_leaves_one_version_or_none(tmp_path, monkeypatch, name):
    out, steps_left = tmp_path / name, -1

    def stopping(operation):
        def stop_or_go(*arguments, **options):
            nonlocal steps_left
            steps_left -= 1
            if steps_left == 0:
                raise KeyboardInterrupt
            return operation(*arguments, **options)

        return stop_or_go

    monkeypatch.setattr(LocalFolder, "write", stopping(LocalFolder.write))
    monkeypatch.setattr(LocalFolder, "move", stopping(LocalFolder.move))
    convert(np.full((3, 2), -1.0), out)
    (notes := (out if out.is_dir() else tmp_path) / "notes.txt").write_text("mine")
    for step in range(1, 30):
        steps_left = step
        try:
            convert(np.full((3, 2), float(step)), out, overwrite=True)
            break
        except KeyboardInterrupt:
            steps_left = -1
        if out.is_file() or (out / "zarr.json").exists():
            verify_publication(open_folder(out))
            assert set(READERS[out.suffix](out).to_numpy().flat) == {step - 1 or -1}
        convert(np.full((3, 2), float(step)), out, overwrite=True)
    assert 3 < step < 29
    assert notes.read_text() == "mine"
    assert not [*tmp_path.rglob(".distmmf"), *tmp_path.glob("*-work")]


def test_one_job_at_a_time_writes_a_file(tmp_path):
    with Lock(open_folder(tmp_path / ".t.csv.distmmf-work"), "t.csv"), pytest.raises(distmmf.TryAgainError):
        write_table(tmp_path / "t.csv", FRAME)


def test_one_kind_of_output_never_replaces_another(out):
    convert(FRAME.fillna(0).iloc[:, :2], out)
    with pytest.raises(InputError, match="never overwritten"):
        distmmf.PPCA(1).fit(np.eye(4)).transform(np.eye(4), out=out)
    with pytest.raises(InputError, match="not a result"):
        distmmf.load(out)


def test_the_command_writes_each_output_by_its_ending(tmp_path, run_cli):
    table = pd.DataFrame(RANDOM.standard_normal((30, 4)), columns=list("abcd")).rename("r{}".format)
    table.iloc[2, 1] = np.nan
    table.to_csv(tmp_path / "t.csv")
    outputs = ["--latent", "l.npy", "--imputed", "filled.csv", "--variance", "v.parquet"]
    command = ["ppca", "t.csv", "m.zarr", "-q", 2, *outputs]
    (tmp_path / "filled.csv").write_text("mine")
    assert "exists already" in run_cli(*command, cwd=tmp_path, code=2).stderr
    assert not (tmp_path / "m.zarr").exists()
    (tmp_path / "filled.csv").unlink()
    run_cli(*command, cwd=tmp_path)
    model = distmmf.load(tmp_path / "m.zarr")
    np.testing.assert_allclose(np.load(tmp_path / "l.npy"), model.transform(table))
    pd.testing.assert_frame_equal(
        READERS[".csv"](tmp_path / "filled.csv"), model.impute(table), check_names=False
    )
    assert np.argwhere(pd.read_parquet(tmp_path / "v.parquet").to_numpy()).tolist() == [[2, 1]]
    assert run_cli(*command, cwd=tmp_path).stderr.count("already holds the result") == 4
    os.truncate(tmp_path / "filled.csv", 100)
    assert "damaged" in run_cli("verify", Path("filled.csv"), cwd=tmp_path, code=4).stderr
