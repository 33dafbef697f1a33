import gzip
import io
import pickle
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import dask.array
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
import zarr

from distmmf import InputError, open_matrix, open_table
from distmmf.sources import check_absent_chunks
from tests.sources.reading import TABLE, WRITERS, hdf5, in_job, whole

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore::zarr.errors.UnstableSpecificationWarning"
)

RNG = np.random.default_rng(0)
SPARSE = sp.csr_array(np.where(abs(np.cov(TABLE)) > 0.4, np.cov(TABLE), 0))
NAMES = [f"gene {n}" for n in range(30)]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_table(tmp_path, name):
    WRITERS[name](tmp_path / name)
    source = open_table(tmp_path / name)
    copy = pickle.loads(pickle.dumps(source))
    np.testing.assert_array_equal(whole(copy), TABLE)
    np.testing.assert_array_equal(copy.read(slice(5, 23), slice(2, 9)), TABLE[5:23, 2:9])
    assert source.fingerprint() == open_table(tmp_path / name).fingerprint()


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=name) as refusal:
        open_table(path)
    assert "\n" not in str(refusal.value)


def test_narrow_columns_of_very_wide_rows(tmp_path):
    wide = RNG.standard_normal((5, 9000))
    np.save(tmp_path / "a.npy", wide)
    np.testing.assert_array_equal(
        open_table(tmp_path / "a.npy").read(slice(1, 4), slice(70, 90)), wide[1:4, 70:90]
    )


GRID = xr.DataArray(
    np.where(RNG.random((4, 6, 5)) < 0.2, np.nan, RNG.integers(0, 9, (4, 6, 5)) / 4 + 10),
    {"lat": [1.5, 2.5, 3.5, 4.5], "time": pd.date_range("2020-01-01", periods=6), "site": list("abcde")},
    name="sst",
)
SAVERS = {
    "4.nc": lambda data, path, encoding: data.to_netcdf(path, engine="h5netcdf", encoding=encoding),
    "3.nc": lambda data, path, encoding: data.to_netcdf(path, engine="scipy", encoding=encoding),
    "2.zarr": lambda data, path, encoding: data.chunk(lat=3).to_zarr(path, zarr_format=2, encoding=encoding),
    "3.zarr": lambda data, path, encoding: data.chunk(time=4).to_zarr(path, zarr_format=3, encoding=encoding),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    "packing",
    [{}, {"_FillValue": -9.0}, {"dtype": "i2", "scale_factor": 0.25, "add_offset": 10, "_FillValue": -99}],
)
def test_grids_are_decoded_flattened_and_labelled(tmp_path, name, packing):
    SAVERS[name](xr.Dataset({"sst": GRID, "other": GRID + 1}), tmp_path / name, {"sst": dict(packing)})
    with pytest.raises(InputError, match=r"--variable.*'other' .*'sst'"):
        open_table(tmp_path / name)
    expected = GRID.transpose("time", ...).to_numpy().reshape(6, 20)
    for data in (tmp_path / name, GRID.to_dataset(), GRID.chunk(lat=1)):
        source = open_table(data, "time", variable="sst")
        np.testing.assert_array_equal(source.read(slice(1, 5), slice(3, 17)), expected[1:5, 3:17])
        np.testing.assert_array_equal(source.row_labels, GRID.time)
        assert source.column_labels[7] == "lat=2.5 site=c"
        assert (source.layout.feature_dims, source.layout.feature_shape) == (("lat", "site"), (4, 5))


def test_zero_stays_zero_and_stored_labels_are_aligned(tmp_path):
    matrix = xr.DataArray(SPARSE.toarray(), {"a": NAMES, "b": NAMES}, name="m").isel(b=RNG.permutation(30))
    matrix.to_zarr(tmp_path / "m", zarr_format=2, encoding={"m": {"_FillValue": 0, "chunks": (8, 8)}})
    source = open_matrix(tmp_path / "m")
    np.testing.assert_array_equal(source.read(slice(None), slice(4, 9)), SPARSE.toarray()[:, 4:9])
    assert source.column_labels.tolist() == NAMES
    (tmp_path / "m/m/0.1").unlink()
    with pytest.raises(InputError, match="absent"):
        check_absent_chunks(source)


def test_parquet_and_frames_keep_labels_out_of_the_values(tmp_path):
    frame = pd.DataFrame(
        {"a": [1.5, None, 3], "b": pd.array([1, 2, None], "Int64"), "c": [True, False, True]}
    )
    expected = [[1.5, 1, 1], [np.nan, 2, 0], [3, np.nan, 1]]
    for labelled in (frame.set_axis([7, 3, 9]), frame.assign(user_id=[7, 3, 9])):
        labelled.assign(note="x", extra="y").to_parquet(tmp_path / "a.parquet")
        for source in (open_table(labelled), open_table(tmp_path / "a.parquet", drop=["note", "extra"])):
            np.testing.assert_array_equal(whole(source), expected)
            assert (source.row_labels.tolist(), source.column_labels.tolist()) == ([7, 3, 9], ["a", "b", "c"])
    with pytest.raises(InputError, match=r"'note', 'extra'.*--drop"):
        open_table(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "data", [TABLE, sp.csr_array(TABLE), dask.array.from_array(TABLE, 7), TABLE.tolist()]
)
def test_options_apply_to_every_kind(data):
    source = open_table(data, drop=[0, 5], transpose=True, missing=TABLE[3, 3], labels=list("abcdefghij"))
    np.testing.assert_array_equal(
        whole(source), np.delete(np.where(TABLE[3, 3] == TABLE, np.nan, TABLE), [0, 5], 1).T
    )
    assert source.row_labels[-1] == "j"


def test_matrix_market_symmetric_and_gzipped(tmp_path):
    scipy.io.mmwrite(saved := io.BytesIO(), SPARSE, symmetry="symmetric")
    (tmp_path / "a.mtx.gz").write_bytes(
        gzip.compress(b"\xef\xbb\xbf" + saved.getvalue().strip().replace(b"\n", b"\r\n"))
    )
    source = open_matrix(tmp_path / "a.mtx.gz")
    assert source.is_sparse
    np.testing.assert_allclose(source.read_sparse(slice(3, 9)).toarray(), SPARSE[3:9].toarray())


def anndata_store(path, matrix, kind="csr"):
    root = zarr.open_group(path, mode="w")
    group = root.create_group(
        "obsp/links", attributes={"encoding-type": f"{kind}_matrix", "shape": matrix.shape}
    )
    for part in ("data", "indices", "indptr"):
        values = getattr(matrix.asformat(kind), part)
        group.create_array(part, data=values if part == "data" else values.astype(np.int64), chunks=(16,))
    root.create_group("obs", attributes={"_index": "cell"}).create_array("cell", shape=(30,), dtype=str)[
        :
    ] = NAMES


@pytest.mark.parametrize(("kind", "in_memory"), [("csr", 0), ("csr", 2**20), ("csc", 0)])
def test_sparse_rows_in_zarr(tmp_path, monkeypatch, kind, in_memory):
    monkeypatch.setattr("distmmf.sources.readers.compressed_rows.IN_MEMORY_BYTES", in_memory)
    upper = sp.triu(SPARSE)
    anndata_store(tmp_path / "a", upper, kind)
    source = pickle.loads(pickle.dumps(open_matrix(tmp_path / "a")))
    assert source.row_labels.tolist() == NAMES
    np.testing.assert_array_equal(source.read_sparse(slice(4, 21)).toarray(), upper.toarray()[4:21])
    (tmp_path / "a/obsp/links/data/c/1").unlink()
    with pytest.raises(InputError, match="half written"):
        open_matrix(tmp_path / "a")


def read_rows(rows, source):
    return source.read_sparse(rows)


def test_large_objects_reach_workers_through_scratch(client):
    sparse = sp.random_array((4000, 4000), density=0.05, rng=0, format="csr")
    ranges = [slice(0, 0), slice(0, 1), slice(650, 2100), slice(3999, 4000), slice(4000, 4000)]

    def body(job, data):
        prepared = open_matrix(data).prepare(job)
        assert len(pickle.dumps(prepared)) < 2000
        return job.runner.map("read", read_rows, ranges, prepared)

    for data in (sparse, sparse[:1200, :1200].toarray()):
        for rows, found in zip(ranges, in_job(partial(body, data=data), client=client), strict=True):
            assert (found != sp.csr_array(data[rows])).nnz == 0


def test_a_dask_view_of_zarr_is_checked_like_the_store(tmp_path):
    array = zarr.create_array(tmp_path / "a", shape=(20, 20), chunks=(10, 10), dtype="f8")
    array[:10] = 1
    with pytest.raises(InputError, match="absent"):
        check_absent_chunks(open_matrix(dask.array.from_zarr(tmp_path / "a")))


def test_files_on_a_web_server(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.eye(12), chunks=(4, 4))
    pd.DataFrame(TABLE).to_csv(tmp_path / "a.csv")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            source = open_matrix(f"{url}/a.zarr")
            assert check_absent_chunks(source) == 6
            np.testing.assert_array_equal(whole(source), np.eye(12))
            np.testing.assert_array_equal(whole(open_table(f"{url}/a.csv")), TABLE)
        finally:
            server.shutdown()


def npy_claiming(shape):
    np.lib.format.write_array_header_1_0(
        saved := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape}
    )
    return saved.getvalue() + bytes(64)


def npz_of(member):
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.npy"), member)
    return saved.getvalue()


BANNER = b"%%MatrixMarket matrix "
REFUSED = {
    "huge.npy": (npy_claiming((10**6, 10**6)), "more than the file holds"),
    "huge.npz": (npz_of(npy_claiming((10**6, 10**6))), "more than the file holds"),
    "entries.mtx": (
        BANNER + b"coordinate real general\n9 9 99999999999\n1 1 1\n",
        "more than the file holds",
    ),
    "rows.mtx": (BANNER + b"coordinate real general\n30000000 30000000 1\n1 1 1\n", "rows for only 1"),
    "array.mtx": (BANNER + b"array real general\n900000 900000\n1\n", "more than the file holds"),
    "complex.mtx": (BANNER + b"coordinate complex general\n1 1 1\n1 1 1 1\n", "complex"),
    "both.mtx": (BANNER + b"coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1\n", r"both \(2, 1\) and \(1, 2\)"),
    "bare.mtx": (b"2 2 1\n1 1 1\n", "banner"),
    "a.zip": (npz_of(b""), "unpack"),
    "a.rds": (b"\x1f\x8b", "write.csv"),
    "noise.dat": (bytes(range(256)), "not utf-8 text"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_files(tmp_path, name):
    (tmp_path / name).write_bytes(REFUSED[name][0])
    with pytest.raises(InputError, match=REFUSED[name][1]):
        open_matrix(tmp_path / name)


def test_stores_that_claim_what_they_do_not_hold(tmp_path):
    zarr.create_array(tmp_path / "a", shape=(10**7, 10**7), chunks=(100, 100), dtype="f4")
    with pytest.raises(InputError, match="header may be damaged"):
        check_absent_chunks(open_matrix(tmp_path / "a"))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("m", (10**6, 10**6), "f4", chunks=(100, 100))
    with pytest.raises(InputError, match="never written"):
        open_matrix(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((0, 0)), "empty"),
        (np.ones(3), "rows and columns"),
        (np.ones((4, 2, 2)), "not a square matrix"),
        (TABLE, "not square: it is 30 × 12"),
        (np.eye(2) * 1j, "complex"),
        ([["a", "b"], ["c", "d"]], "not numbers"),
        ([[1, 2], [3]], "rectangular"),
        (None, "NoneType"),
        (sp.csr_array(([1.0], [7], [0, 1, 1]), shape=(2, 2)), "damaged"),
    ],
)
def test_refused_objects(data, message):
    with pytest.raises(InputError, match=message):
        open_matrix(data)


def test_a_mistyped_path_is_not_created(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_matrix(tmp_path / "typo.zarr")
    assert not list(tmp_path.iterdir())


def test_a_missing_library_gives_the_install_command(tmp_path, monkeypatch):
    hdf5(tmp_path / "a.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r'pip install "\.\[netcdf\]"'):
        open_table(tmp_path / "a.h5")


def test_a_row_of_codes_among_dates_is_refused_in_frames_and_parquet(tmp_path):
    days = [f"2001-01-{day:02}" for day in range(1, 30)]
    frame = pd.DataFrame(TABLE, [days[0], "Codes:", *days[1:]]).add_prefix("x")
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, tmp_path / "t.parquet"):
        with pytest.raises(InputError, match=r"'Codes:' on line 2 .*\(skip_lines=\[2\]"):
            open_table(data)
        table = open_table(data, skip_lines=[2])
        np.testing.assert_array_equal(whole(table), np.delete(TABLE, 1, axis=0))
        assert (table.row_labels.tolist(), table.column_labels[0]) == (days, "x0")
        np.testing.assert_array_equal(whole(open_table(data, skip_lines=())), TABLE)


@pytest.mark.parametrize("others", [("X", "Y"), ("<1", "a17")])
def test_chromosomes_and_classes_belong_among_numbered_rows(others):
    np.testing.assert_array_equal(
        whole(open_table(pd.DataFrame(TABLE, [*map(str, range(28)), *others]))), TABLE
    )


def test_a_square_of_reals_is_a_matrix_whatever_its_columns_are_called(tmp_path):
    frame = pd.DataFrame(TABLE[:, :4], columns=["head", "tail", "leg", "wing"]).cov().reset_index(drop=True)
    frame.to_parquet(tmp_path / "m.parquet")
    for data in (frame, tmp_path / "m.parquet"):
        np.testing.assert_array_equal(whole(open_matrix(data)), frame)


def test_a_dask_array_of_sparse_chunks():
    values = np.random.default_rng(0).random((9, 7))
    chunks = dask.array.from_array(values, 4).map_blocks(sp.csr_array)
    np.testing.assert_array_equal(whole(open_table(chunks)), values)
