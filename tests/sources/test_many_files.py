import pickle

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import distmmf
from distmmf import InputError, TryAgainError, open_table
from distmmf.store.folder import LocalFolder
from tests.sources.reading import in_job, whole

VALUES = np.random.default_rng(0).standard_normal((60, 6))
DAYS = pd.date_range("2000-01-01", periods=60, name="time")
FRAME = pd.DataFrame(VALUES, DAYS, list("abcdef"))
GRID = xr.DataArray(
    VALUES.reshape(60, 2, 3),
    {"time": DAYS, "lat": [0.1, 0.2], "lon": [5, 6, 7]},
    name="sst",
    attrs={"units": "K"},
)
CUTS = {"part-2": slice(0, 7), "part-9": slice(7, 40), "part-10": slice(40, 60)}
WRITERS = {
    ".csv": lambda rows, path: FRAME[rows].iloc[:, :: -1 if rows.start == 7 else 1].to_csv(path),
    ".csv.gz": lambda rows, path: FRAME[rows].to_csv(path),
    ".parquet": lambda rows, path: FRAME[rows].to_parquet(path, row_group_size=13),
    ".nc": lambda rows, path: GRID[rows].to_netcdf(path, engine="h5netcdf"),
}


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr("distmmf.sources.spill.IN_MEMORY_BYTES", 100)
    monkeypatch.setattr("distmmf.sources.readers.text.tables.IN_MEMORY_BYTES", 100)
    monkeypatch.setattr("distmmf.sources.staging.BLOCK_BYTES", 400)
    monkeypatch.setattr("distmmf.sources.readers.text.delimited.PASSAGE_CHARACTERS", 500)
    monkeypatch.setattr("distmmf.sources.readers.parquet._STRIP_ROWS", 5)
    monkeypatch.setattr("distmmf.sources.readers.odd_rows._ROWS_COMPARED", 5)
    monkeypatch.setattr("distmmf.sources.readers.streams._LEAST_COLUMNS", 4)


def write_parts(folder, ending, cuts=CUTS):
    for name, rows in cuts.items():
        WRITERS[ending](rows, folder / f"{name}{ending}")
    return [folder / f"{name}{ending}" for name in cuts]


def on_workers(source, client):
    (copy,) = in_job(lambda job: job.runner.map("read", whole, [source.prepare(job)]), client=client)
    return copy


@pytest.mark.parametrize("ending", WRITERS)
def test_a_list_a_pattern_and_a_folder(tmp_path, ending):
    paths = write_parts(tmp_path, ending)
    (tmp_path / "README.txt").write_text("Made up")
    (tmp_path / "_SUCCESS").touch()
    for data in (paths, tmp_path / "part-*", str(tmp_path)):
        source = open_table(data)
        np.testing.assert_array_equal(whole(source), VALUES)
        np.testing.assert_array_equal(source.row_labels.astype("M8[D]"), DAYS)


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize("cuts", [CUTS, {"all": slice(0, 60)}])
def test_large_tables_are_read_by_the_workers(tmp_path, ending, cuts, as_if_large, client):
    paths = write_parts(tmp_path, ending, cuts)
    source = open_table(paths if len(paths) > 1 or ending == ".csv.gz" else paths[0])
    copy = pickle.loads(pickle.dumps(source))
    for rows in (slice(0, 60), slice(5, 41), slice(7, 8), slice(60, 60)):
        np.testing.assert_array_equal(copy.read(rows, slice(2, 5)), VALUES[rows, 2:5])
    np.testing.assert_array_equal(on_workers(source, client), VALUES)


def test_a_bad_cell_that_a_worker_finds_is_placed(tmp_path, as_if_large, client):
    lines = FRAME.to_csv().splitlines()
    lines[40] = "2000-02-09,1,2,oops,4,5,6"
    (tmp_path / "t.csv").write_text("\n".join(lines))
    source = open_table(tmp_path / "t.csv", missing=())
    with pytest.raises(InputError, match=r"line 41, column 3 \('c'\).*'oops'"):
        on_workers(source, client)


def test_totals_below_a_large_table(tmp_path, as_if_large, client):
    np.savetxt(tmp_path / "t.txt", np.vstack([VALUES + 3, (VALUES + 3).sum(axis=0)]))
    with pytest.raises(InputError, match="--totals"):
        open_table(tmp_path / "t.txt")
    np.testing.assert_array_equal(on_workers(open_table(tmp_path / "t.txt", totals=True), client), VALUES + 3)


def test_a_file_that_the_workers_do_not_see_is_read_by_the_driver(tmp_path, as_if_large, monkeypatch, client):
    (path,) = write_parts(tmp_path, ".parquet", {"all": slice(0, 60)})
    mark = LocalFolder.mark
    # The workers are other processes, so to them the file now looks like another one.
    monkeypatch.setattr(LocalFolder, "mark", lambda *arguments: mark(*arguments)._replace(stamp=1))
    np.testing.assert_array_equal(on_workers(open_table(path), client), VALUES)


@pytest.mark.parametrize("ending", [".csv", ".parquet"])
def test_a_file_that_changed_since_it_was_opened(tmp_path, ending, as_if_large):
    paths = write_parts(tmp_path, ending)
    source = open_table(paths)
    before = source.fingerprint()
    WRITERS[ending](slice(8, 40), paths[1])
    assert source.fingerprint() != before
    with pytest.raises(TryAgainError, match="changed"):
        whole(source)


def test_grids_keep_their_coordinates_and_are_put_in_order_of_time(tmp_path):
    write_parts(tmp_path, ".nc", {"feb": slice(31, 60), "jan": slice(0, 31)})
    model, expected = distmmf.PPCA(2).fit(tmp_path), distmmf.PPCA(2).fit(GRID)
    xr.testing.assert_allclose(model.components_, expected.components_)
    source = open_table(tmp_path)
    np.testing.assert_array_equal(source.layout.coords["time"][1], DAYS)
    assert source.layout.attrs["units"] == "K"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda grid: grid.assign_attrs(units="degC"), "units are 'degC' and 'K'"),
        (lambda grid: grid.rename("tas"), "variables are"),
        (lambda grid: grid.isel(lat=[1, 0]), "coordinate 'lat'"),
        (lambda grid: grid.isel(lon=[0, 1]), "shapes"),
        (lambda grid: grid.transpose("time", "lon", "lat"), "dimensions are"),
        (lambda grid: grid.convert_calendar("noleap"), "calendars are 'noleap' and 'standard'"),
    ],
)
def test_grids_that_differ_are_refused(tmp_path, change, message):
    GRID[:20].to_netcdf(tmp_path / "1.nc", engine="h5netcdf")
    change(GRID[20:50]).to_netcdf(tmp_path / "2.nc", engine="h5netcdf")
    with pytest.raises(InputError, match=message):
        open_table(tmp_path)


def test_a_grid_may_be_packed_and_stored_differently_in_each_file(tmp_path):
    GRID[:20].to_netcdf(tmp_path / "1.nc", engine="h5netcdf")
    packing = {"sst": {"dtype": "i4", "scale_factor": 1e-8, "_FillValue": -(2**31)}, "lat": {"dtype": "f4"}}
    GRID[20:].to_netcdf(tmp_path / "2.nc", engine="scipy", encoding=packing)
    np.testing.assert_allclose(whole(open_table(tmp_path)), VALUES, atol=1e-8)


@pytest.mark.parametrize("write", [pd.DataFrame.to_csv, pd.DataFrame.to_parquet])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (FRAME[20:].assign(g=1.5), "only one of them has the columns 'g'"),
        (FRAME[20:].drop(columns="b"), "only one of them has the columns 'b'"),
        (FRAME[18:], "both have a row '2000-01-19', and 2 rows overlap"),
    ],
)
def test_tables_that_differ_are_refused(tmp_path, write, second, message):
    write(FRAME[:20], tmp_path / "1")
    write(second, tmp_path / "2")
    with pytest.raises(InputError, match=message):
        open_table(tmp_path / "?")


@pytest.mark.parametrize("ending", [".csv", ".nc"])
def test_overlapping_rows_are_taken_from_the_file_asked_for(tmp_path, ending):
    WRITERS[ending](slice(0, 30), tmp_path / f"1{ending}")
    if ending == ".csv":
        (2 * FRAME[20:]).to_csv(tmp_path / "2.csv")
    else:
        (2 * GRID[20:]).assign_attrs(units="K").to_netcdf(tmp_path / "2.nc", engine="h5netcdf")
    for overlap, stop, start in (("first", 30, 30), ("last", 20, 20), ("keep", 30, 20)):
        source = open_table(tmp_path, overlap=overlap)
        np.testing.assert_array_equal(whole(source), np.r_[VALUES[:stop], 2 * VALUES[start:]])
        np.testing.assert_array_equal(source.row_labels.astype("M8[D]"), DAYS[:stop].append(DAYS[start:]))


def test_an_index_that_only_counts_each_files_rows_is_no_overlap(tmp_path):
    for name, rows in CUTS.items():
        FRAME[rows].reset_index(drop=True).to_csv(tmp_path / f"{name}.csv")
    source = open_table(tmp_path)
    assert (source.shape, source.row_labels) == ((60, 6), None)


def test_nothing_in_a_folder_is_passed_over_silently(tmp_path):
    paths = write_parts(tmp_path, ".csv")
    with pytest.raises(InputError, match="named twice"):
        open_table([*paths, paths[0]])
    with pytest.raises(InputError, match="no file matches"):
        open_table(tmp_path / "*.nc")
    (tmp_path / "_temporary").mkdir()
    with pytest.raises(InputError, match="still being written"):
        open_table(tmp_path)
    (tmp_path / "_temporary").rmdir()
    paths[0].rename(tmp_path / "part-2.csv.download")
    with pytest.raises(InputError, match=r"several kinds.*\*\.csv"):
        open_table(tmp_path)


def test_each_parquet_file_has_its_own_types_and_may_be_empty(tmp_path):
    plain = FRAME.reset_index(drop=True)
    plain[:20].astype("f4").to_parquet(tmp_path / "0.parquet")
    plain[:0].to_parquet(tmp_path / "1.parquet")
    (plain[20:] + 1e9).assign(c=None).to_parquet(tmp_path / "2.parquet")
    expected = np.r_[VALUES[:20].astype("f4"), VALUES[20:] + 1e9]
    expected[20:, 2] = np.nan
    np.testing.assert_array_equal(whole(open_table(tmp_path)), expected)


@pytest.mark.parametrize("name", ["part-0000{}-3f2a-c000.csv", "part-0000{}", "{}.part"])
@pytest.mark.parametrize("header", [False, True])
def test_a_task_may_have_written_no_rows(tmp_path, name, header):
    for task, rows in enumerate((FRAME[:0], FRAME[:20], FRAME[:0], FRAME[20:])):
        rows.to_csv(tmp_path / name.format(task), header=header)
    np.testing.assert_array_equal(whole(open_table(tmp_path)), VALUES)
    (tmp_path / name.format(0)).rename(failed := tmp_path / "2001.csv")
    with pytest.raises(InputError, match=r"2001\.csv is empty"):
        open_table([failed, tmp_path / name.format(1)])


def test_a_stale_range_index_is_ignored(tmp_path):
    table = pa.Table.from_pandas(FRAME.set_axis(range(100, 160)))
    pq.write_table(table, tmp_path / "all.parquet")
    pq.write_table(table.slice(10), tmp_path / "some.parquet")
    assert open_table(tmp_path / "all.parquet").row_labels.tolist() == list(range(100, 160))
    assert open_table(tmp_path / "some.parquet").row_labels is None


def test_the_keys_of_hive_partitions_label_the_rows(tmp_path):
    FRAME.reset_index(drop=True).assign(year=np.repeat([2001, 2002], 30)).to_parquet(
        tmp_path, partition_cols=["year"]
    )
    for options, label in (({}, "2002 1"), ({"index_column": "year"}, "2002"), ({"drop": "year"}, None)):
        source = open_table(tmp_path, **options)
        np.testing.assert_array_equal(whole(source), VALUES)
        assert (source.row_labels is None) if label is None else (source.row_labels[31] == label)


def test_keys_that_a_writer_keeps_in_the_files_are_no_features(tmp_path):
    for year, rows in ((2001, FRAME[:30]), (2002, FRAME[30:])):
        (folder := tmp_path / f"land=EU/year={year}").mkdir(parents=True)
        rows.assign(land="EU", year=year).to_parquet(folder / "0.parquet")
    for options in ({}, {"drop": "land"}, {"index_column": "year"}):
        np.testing.assert_array_equal(whole(open_table(tmp_path, **options)), VALUES)


def test_many_files_on_the_command_line(tmp_path, run_cli):
    paths = list(map(str, write_parts(tmp_path, ".csv")))
    run_cli("ppca", *paths, tmp_path / "model.zarr", "-q", 2, "--latent", tmp_path / "latent.parquet")
    assert len(pd.read_parquet(tmp_path / "latent.parquet")) == 60
    np.testing.assert_allclose(distmmf.load(tmp_path / "model.zarr").mean_, VALUES.mean(axis=0))
    assert "one more input" in run_cli("convert", *paths, "--overwrite", code=2).stderr
    run_cli("convert", tmp_path / "*.csv", paths[-1], "--overwrite", code=2)
    np.testing.assert_array_equal(whole(open_table(paths)), VALUES)


@pytest.mark.parametrize("ending", [".csv", ".parquet"])
def test_files_in_an_object_store(tmp_path, ending, as_if_large):
    url = f"memory://{tmp_path.name}"
    for path in write_parts(tmp_path, ending):
        fsspec.filesystem("memory").pipe(f"{url}/{path.name}", path.read_bytes())
    for data in (url, f"{url}/part-*{ending}"):
        source = open_table(data)
        np.testing.assert_array_equal(source.read(slice(20, 50), slice(None)), VALUES[20:50])
        np.testing.assert_array_equal(in_job(lambda job, s=source: whole(s.prepare(job))), VALUES)
