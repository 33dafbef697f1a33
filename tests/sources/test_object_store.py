import pickle

import fsspec.config
import numpy as np
import pytest
import zarr

from distmmf import InputError, convert, open_matrix, open_table
from distmmf.sources import check_absent_chunks
from tests.operations.s3_server import KEY, SECRET, needs_s3, s3_server
from tests.sources.reading import TABLE, WRITERS, in_job, whole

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
