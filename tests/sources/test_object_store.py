import pickle

import fsspec.config
import numpy as np
import pytest
import xarray as xr
import zarr

from distmmf import InputError, convert, open_matrix, open_table
from distmmf.sources import check_absent_chunks
from distmmf.store.files import RemoteFile
from tests.operations.s3_server import KEY, SECRET, needs_s3, s3_server
from tests.sources.reading import TABLE, WRITERS, in_job, whole
from tests.sources.test_plink import symmetric, write_relationships

pytestmark = needs_s3


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.env["AWS_ENDPOINT_URL"]})
        yield server


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(s3, tmp_path, name):
    WRITERS[name](tmp_path / name)
    s3.files.put(str(tmp_path / name), f"bucket/{name}")
    source = pickle.loads(pickle.dumps(open_table(f"s3://bucket/{name}")))
    np.testing.assert_array_equal(source.read(slice(5, 23), slice(2, 9)), TABLE[5:23, 2:9])


def test_shards_are_read_by_range_and_watched(s3):
    array = zarr.create_array("s3://bucket/a.zarr", data=np.eye(24), chunks=(4, 4), shards=(12, 12))
    source = open_matrix("s3://bucket/a.zarr")
    assert check_absent_chunks(source) == 30
    np.testing.assert_array_equal(whole(pickle.loads(pickle.dumps(source))), np.eye(24))
    before = source.fingerprint()
    array[0, 0] = 2
    assert source.fingerprint() != before


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_store_is_listed_in_parts(s3, monkeypatch, zarr_format):
    monkeypatch.setattr("distmmf.sources.readers.zarr_array._FILES_IN_A_PAGE", 0)
    zarr.create_array(
        url := f"s3://bucket/{zarr_format}", data=np.eye(24), chunks=(2, 24), zarr_format=zarr_format
    )
    assert open_matrix(url).marks()["cells"][:, 0].tolist() == list(range(12))


def test_a_block_of_a_classic_file_costs_its_own_bytes(s3, tmp_path, monkeypatch):
    cube = np.arange(200 * 50 * 40.0).reshape(200, 50, 40)
    xr.Dataset({"v": (("t", "y", "x"), cube)}, {"t": range(200)}).to_netcdf(
        tmp_path / "a.nc", engine="scipy", unlimited_dims="t"
    )
    s3.files.put(str(tmp_path / "a.nc"), "bucket/cube.nc")
    source, fetched, read = open_table("s3://bucket/cube.nc"), [], RemoteFile.read
    monkeypatch.setattr(RemoteFile, "read", lambda *given: fetched.append(data := read(*given)) or data)
    np.testing.assert_array_equal(source.read(slice(90, 100), slice(None)), cube[90:100].reshape(10, -1))
    assert sum(map(len, fetched)) < 1.01 * cube[90:100].nbytes


def test_a_packed_triangle_and_a_zipped_store(s3, tmp_path):
    write_relationships(tmp_path / "a.grm.bin", matrix := symmetric(40, "f4"))
    with zarr.storage.ZipStore(tmp_path / "a.zarr.zip", mode="w") as store:
        zarr.create_array(store, data=matrix, chunks=(16, 16))
    s3.upload(tmp_path, "bucket/files")
    for name in ("a.grm.bin", "a.zarr.zip"):
        source = open_matrix(f"s3://bucket/files/{name}")
        np.testing.assert_array_equal(in_job(lambda job, s=source: whole(s.prepare(job))), matrix)


def test_keys_given_to_zarr_stay_with_the_driver(s3, client):
    keys = {"key": KEY, "secret": SECRET, "endpoint_url": s3.env["AWS_ENDPOINT_URL"]}
    source = open_table(zarr.create_array("s3://bucket/keyed.zarr", data=TABLE, storage_options=keys))

    def body(job):
        prepared = source.prepare(job)
        assert SECRET.encode() not in pickle.dumps([source, prepared])
        assert b"s3://" not in pickle.dumps(prepared.replace(origin=None))
        return job.runner.map("read", whole, [prepared])[0]

    np.testing.assert_array_equal(in_job(body, client=client), TABLE)


def test_convert_and_a_missing_object(s3):
    with pytest.raises(InputError, match="does not exist"):
        open_table("s3://bucket/out.zarr")
    convert(TABLE, "s3://bucket/out.zarr")
    np.testing.assert_array_equal(whole(open_table("s3://bucket/out.zarr")), TABLE)
    with pytest.raises(InputError, match="--overwrite"):
        convert(2 * TABLE, "s3://bucket/out.zarr")
