import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr

import distmmf
from distmmf import InputError, convert, open_matrix, open_table
from tests.sources.reading import whole

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.random((8, 3)), list("abcdefgh"), ["=x", "y", "z"])


def test_xarray_reads_the_store_with_its_labels(tmp_path):
    convert(FRAME, tmp_path / "out", compress=True)
    stored = xr.open_zarr(tmp_path / "out", consolidated=False)["matrix"]
    np.testing.assert_array_equal(stored, FRAME)
    assert (list(stored.row.values), list(stored.column.values)) == (list(FRAME.index), list(FRAME))


def test_a_grid_keeps_its_dimensions(tmp_path):
    grid = xr.DataArray(
        RNG.random((5, 4, 3)), {"time": pd.date_range("2020", periods=5), "y": range(4), "x": range(3)}
    )
    grid = grid.assign_coords(depth=(("y", "x"), RNG.random((4, 3))))
    convert(grid, tmp_path / "out")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out", consolidated=False)["matrix"].load(), grid)
    assert open_table(tmp_path / "out").layout.coords.keys() == {"time", "y", "x", "depth"}


def test_workers_rechunk_rows_into_squares(tmp_path, client):
    values = np.diag(RNG.random(900)).astype("f4")
    array = zarr.create_array(tmp_path / "in", data=values, chunks=(7, 900))
    assert convert(array, tmp_path / "out", client=client)["chunks"] == (225, 225)
    stored = zarr.open_array(tmp_path / "out/matrix")
    np.testing.assert_array_equal(stored[:], values)
    assert stored.nchunks_initialized == 16


@pytest.mark.parametrize("density", [0, 0.1])
def test_sparse_stays_sparse(tmp_path, density):
    matrix = sp.random_array((20, 20), density=density, rng=0)
    convert(matrix, tmp_path / "out", labels=range(100, 120))
    source = open_matrix(tmp_path / "out")
    assert source.is_sparse
    assert source.row_labels[3] == 103
    np.testing.assert_array_equal(whole(source), matrix.toarray())


def test_nothing_is_lost(tmp_path):
    out = tmp_path / "out"
    convert(FRAME, out)
    with pytest.raises(InputError, match="--overwrite"):
        convert(2 * FRAME, out)
    with pytest.raises(InputError, match="is the input"):
        convert(out, out, overwrite=True)
    broken = zarr.create_array(tmp_path / "broken", data=FRAME.to_numpy())
    (tmp_path / "broken/c/0/0").write_bytes(b"torn")
    with pytest.raises(InputError, match="damaged"):
        convert(broken, out, overwrite=True)
    np.testing.assert_array_equal(whole(open_table(out)), FRAME)
    convert(2 * FRAME, out, overwrite=True)
    np.testing.assert_array_equal(whole(open_table(out)), 2 * FRAME)
    assert {path.name for path in tmp_path.iterdir()} == {"out", "broken"}
    (out / "notes.txt").write_text("mine")
    for foreign in (tmp_path, out / "notes.txt", tmp_path / "broken"):
        with pytest.raises(InputError, match=r"never overwritten|cannot be written as"):
            convert(FRAME, foreign, overwrite=True)
    convert(FRAME, out, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"


def test_the_command_takes_file_and_derived_options(tmp_path, run_cli):
    FRAME.assign(note="text").to_csv(table := tmp_path / "table.csv")
    options = ["--drop", "note", "--as", "kernel", "--kernel", "matern", "--nu", 0.5, "--length-scale", 2]
    done = run_cli("convert", table, tmp_path / "out", *options, "--json")
    assert json.loads(done.stdout)["shape"] == [8, 8]
    assert "8 samples (labelled 'a', 'b', …, 'h') × 3 features" in done.stderr
    distances = np.linalg.norm(FRAME.to_numpy()[:, None] - FRAME.to_numpy(), axis=2)
    np.testing.assert_allclose(whole(open_matrix(tmp_path / "out")), np.exp(-distances / 2))
    assert (
        "--nu needs --as kernel" in run_cli("convert", table, tmp_path / "other", "--nu", 0.5, code=2).stderr
    )


def test_packing_that_xarray_has_left_is_undone():
    packed = xr.DataArray(np.array([[2, -1], [4, 6]], "i2"), attrs={"scale_factor": 0.5, "_FillValue": -1})
    np.testing.assert_array_equal(whole(distmmf.open_table(packed)), [[1, np.nan], [2, 3]])


def test_dates_beyond_the_range_of_nanoseconds_survive(tmp_path):
    dates = np.array(["1500-03-01", "2300-01-01"], "M8[s]")
    distmmf.convert(np.ones((2, 3)), tmp_path / "old.zarr", labels=dates)
    np.testing.assert_array_equal(distmmf.open_table(tmp_path / "old.zarr").row_labels, dates)
