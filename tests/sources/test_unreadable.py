"""What cannot be read is never taken for zeros."""

import json
import os
import pickle
import shutil
import zipfile

import dask.array
import fsspec
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, ShardingCodec, TransposeCodec

from distmmf import (
    PPCA,
    DamagedStoreError,
    InputError,
    TryAgainError,
    convert,
    factorize,
    open_matrix,
    open_table,
)
from distmmf.sources import check_absent_chunks, compare_marks
from distmmf.store.folder import LocalFolder
from tests.sources.reading import TABLE, WRITERS, in_job, whole

pytestmark = pytest.mark.filterwarnings(
    "ignore:Numcodecs", "ignore:Combining", "ignore:Consolidated metadata"
)

MATRIX = np.cov(TABLE)
ROUNDING = [{"name": "numcodecs.bitround", "configuration": {"keepbits": 40}}]
LAYOUTS = {"quick": {}, "filtered": {"filters": ROUNDING}, "sharded": {"shards": (20, 12)}}


@pytest.mark.parametrize("name", [*LAYOUTS, "c.npy", "chunked.bin", "classic.nc"])
def test_a_worker_that_cannot_see_the_input_is_named(tmp_path, client, name):
    (share := tmp_path / "share").mkdir()
    if name in LAYOUTS:
        zarr.create_array(share / name, data=TABLE, chunks=(10, 12), **LAYOUTS[name])
    else:
        WRITERS[name](share / name)
    sent = pickle.dumps(open_table(share / name))
    shutil.rmtree(share)
    with pytest.raises(
        InputError, match=rf"the worker at tcp://127.0.0.1:\d+ on .* cannot read .*{name}.*same path"
    ):
        client.submit(lambda: whole(pickle.loads(sent))).result()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chunk_that_goes_after_the_check_is_not_the_fill_value(tmp_path, layout):
    zarr.create_array(tmp_path / "a", data=TABLE, chunks=(10, 12), **LAYOUTS[layout])
    source = open_table(tmp_path / "a")
    (tmp_path / "a/c/1/0").unlink()
    source.fingerprint()
    with pytest.raises(TryAgainError, match="chunk c/1/0 was listed"):
        whole(source)


def test_a_store_that_is_gone_is_not_all_absent_chunks(tmp_path):
    source = open_matrix(zarr.create_array(tmp_path / "a", data=MATRIX), allow_absent=True)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(InputError, match="it is gone"):
        whole(source)


def test_a_refused_store_is_accepted_once_it_is_complete(tmp_path):
    array = zarr.create_array(tmp_path / "a", shape=MATRIX.shape, chunks=(10, 10), dtype="f8")
    with pytest.raises(InputError, match="absent"):
        check_absent_chunks(source := open_matrix(array))
    array[...] = MATRIX
    assert check_absent_chunks(source) == 0


def test_absent_chunks_are_judged_behind_xarray_and_dask_as_at_a_path(tmp_path):
    counts, blocks = np.arange(1, 65).reshape(8, 8), np.kron(np.eye(2, dtype=int), np.ones((4, 4), int))
    variables = {"counts": counts, "reals": counts / 2, "blocks": blocks}
    xr.Dataset({key: (("a", "b"), each) for key, each in variables.items()}).chunk(4).to_zarr(tmp_path / "a")
    for key in ("counts", "reals"):
        (tmp_path / "a" / key / "c/1/1").unlink()
    for way in (
        lambda key: xr.open_zarr(tmp_path / "a")[key],
        lambda key: xr.open_zarr(tmp_path / "a", chunks=None)[key],
        lambda key: xr.open_zarr(tmp_path / "a")[key].astype("f4"),
        lambda key: dask.array.from_zarr(tmp_path / "a" / key).astype("f4"),
    ):
        with pytest.raises(InputError, match=r"1 of the 4 chunks .* are absent"):
            open_table(way("counts"))
        assert (whole(open_table(way("counts"), allow_absent=True)) == 0).sum() == 16
        assert np.isnan(whole(open_table(way("reals")))).sum() == 16
        np.testing.assert_array_equal(whole(open_matrix(way("blocks"))), blocks)


def test_a_dask_graph_is_refused_where_workers_cannot_see_its_store(tmp_path, client):
    xr.Dataset({"v": (("a", "b"), TABLE)}).to_zarr(tmp_path / "a")
    graphs = [2 * xr.open_zarr(tmp_path / "a").v, 2 * dask.array.from_zarr(tmp_path / "a/v")]
    sources = list(map(open_table, graphs))
    shutil.rmtree(tmp_path / "a")
    for source in sources:
        with pytest.raises(InputError, match=r"the worker at .* cannot see"):
            in_job(source.prepare, client=client)


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "compressors": {"id": "blosc", "shuffle": 0}},
        {"zarr_format": 2, "compressors": {"id": "blosc", "shuffle": 0}, "order": "F"},
        {"compressors": BloscCodec(shuffle="noshuffle"), "filters": ROUNDING},
        {"compressors": {"name": "numcodecs.blosc", "configuration": {"shuffle": 0}}},
        {
            "compressors": BloscCodec(shuffle="noshuffle"),
            "shards": {"shape": (64, 64), "index_location": "start"},
        },
        {
            "compressors": BloscCodec(),
            "filters": ROUNDING,
            "shards": {"shape": (64, 64), "index_location": "start"},
        },
        {"compressors": GzipCodec()},
        {"compressors": GzipCodec(), "filters": ROUNDING},
    ],
)
@pytest.mark.parametrize("rows", [slice(None), slice(40, 50)])
def test_a_truncated_chunk_is_bad_input_under_any_codec(tmp_path, options, rows):
    noise = np.random.default_rng(0).standard_normal((64, 64))
    zarr.create_array(tmp_path / "a", data=noise, chunks=(32, 64), **options)
    last = max(path for path in (tmp_path / "a").rglob("*") if path.is_file() and path.name[0].isdigit())
    os.truncate(last, last.stat().st_size - 5000)
    with pytest.raises(InputError, match=r"chunk \S+ of .* is damaged"):
        open_matrix(tmp_path / "a").read(rows, slice(None))


def test_a_gzip_chunk_with_a_wrong_checksum_is_bad_input(tmp_path, run_cli):
    zarr.create_array(tmp_path / "a", data=MATRIX, compressors=GzipCodec())
    (chunk := tmp_path / "a/c/0/0").write_bytes(chunk.read_bytes()[:-8] + bytes(8))
    assert "damaged" in run_cli("factorize", tmp_path / "a", tmp_path / "out", code=2).stderr


@pytest.mark.parametrize(
    "codecs",
    [
        [ShardingCodec(chunk_shape=(10, 12), codecs=[*ROUNDING, BytesCodec()])],
        [ShardingCodec(chunk_shape=(10, 12), index_codecs=[BytesCodec(endian="big")])],
        [ShardingCodec(chunk_shape=(10, 12)), GzipCodec()],
        [TransposeCodec(order=(0, 1)), ShardingCodec(chunk_shape=(10, 12))],
        [ShardingCodec(chunk_shape=(30, 12), codecs=[ShardingCodec(chunk_shape=(10, 12))])],
    ],
)
def test_absent_chunks_within_a_shard_are_found_under_any_codec(tmp_path, codecs):
    array = zarr.create(TABLE.shape, chunks=TABLE.shape, dtype="f8", store=tmp_path / "a", codecs=codecs)
    array[:20] = TABLE[:20]
    with pytest.raises(InputError, match="absent"):
        open_table(tmp_path / "a")
    array[...] = TABLE
    np.testing.assert_allclose(whole(open_table(tmp_path / "a")), TABLE, rtol=1e-11)


@pytest.mark.parametrize("chunk", ["matrix/c/0/0", "row/c/0"])
def test_a_store_of_ours_may_lack_no_chunk(tmp_path, chunk):
    convert(TABLE, tmp_path / "a.zarr", labels=range(30))
    (tmp_path / "a.zarr" / chunk).unlink()
    with pytest.raises(DamagedStoreError, match="chunk"):
        open_table(tmp_path / "a.zarr")


def test_references_follow_the_file_behind_them(tmp_path):
    TABLE.tofile(raw := tmp_path / "raw")
    zarr.create_array(
        described := {}, shape=(30, 12), chunks=(15, 12), dtype="f8", zarr_format=2, compressors=None
    )
    references = {key: value.to_bytes().decode() for key, value in described.items()}
    references |= {f"{half}.0": [str(raw), half * TABLE.nbytes // 2, TABLE.nbytes // 2] for half in (0, 1)}
    system = fsspec.filesystem("reference", fo=references, remote_protocol="file", asynchronous=True)
    (tmp_path / "a.json").write_text(json.dumps(references))
    np.testing.assert_array_equal(whole(open_table(f"reference::file://{tmp_path}/a.json")), TABLE)
    source = open_table(zarr.open_array(zarr.storage.FsspecStore(system, read_only=True, path=""), mode="r"))
    np.testing.assert_array_equal(whole(source), TABLE)
    before = source.fingerprint()
    (2 * TABLE).tofile(raw)
    assert source.fingerprint() != before
    raw.unlink()
    with pytest.raises(InputError, match="was listed, but cannot be found"):
        whole(source)


@pytest.mark.parametrize("folder", ["", "a.zarr/"])
def test_a_zipped_store_is_read_by_the_workers(tmp_path, client, folder):
    xr.Dataset({"v": (("a", "b"), TABLE)}).chunk(a=7).to_zarr(store := tmp_path / "a.zarr")
    with zipfile.ZipFile(tmp_path / "a.zarr.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in filter(os.path.isfile, store.rglob("*")):
            archive.write(path, folder + path.relative_to(store).as_posix())
    np.testing.assert_array_equal(client.submit(whole, open_table(tmp_path / "a.zarr.zip")).result(), TABLE)


def write_halves(folder, values):
    for half in (0, 1):
        with h5py.File(folder / f"{half}.h5", "w") as file:
            file["x"] = values[15 * half :][:15]


def write_virtual(path, halves=(0, 1), **options):
    layout = h5py.VirtualLayout(TABLE.shape, "f8")
    for half in halves:
        layout[15 * half : 15 * half + 15] = h5py.VirtualSource(f"{half}.h5", "x", (15, 12))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, **options)


def write_link(path):
    with h5py.File(path, "w") as file:
        file["padding"] = np.arange(999)
        file["linked"] = h5py.ExternalLink("1.h5", "x")


@pytest.mark.parametrize(("write", "expected"), [(write_virtual, TABLE), (write_link, TABLE[15:])])
def test_the_parts_of_an_hdf5_file_are_watched(tmp_path, write, expected):
    write_halves(tmp_path, TABLE)
    write(top := tmp_path / "top.h5")
    source = open_table(top)
    np.testing.assert_array_equal(whole(source), expected)
    before = source.fingerprint()
    write_halves(tmp_path, 2 * TABLE)
    assert source.fingerprint() != before
    (tmp_path / "1.h5").unlink()
    with pytest.raises(InputError, match="cannot read"):
        whole(source)
    with pytest.raises(InputError, match=r"1.h5"):
        open_table(top)


def test_netcdf_under_a_filter_that_h5py_lacks(tmp_path):
    xr.DataArray(TABLE, name="v").to_netcdf(tmp_path / "a.nc", encoding={"v": {"compression": "zstd"}})
    np.testing.assert_array_equal(whole(open_table(tmp_path / "a.nc")), TABLE)


def test_a_virtual_dataset_must_be_covered_by_its_parts(tmp_path):
    write_halves(tmp_path, TABLE)
    write_virtual(top := tmp_path / "top.h5", halves=[0])
    with pytest.raises(InputError, match="never written"):
        open_table(top)
    write_virtual(top, halves=[0], fillvalue=np.nan)
    assert np.isnan(whole(open_table(top))[15:]).all()
    write_halves(tmp_path, TABLE[:20])
    write_virtual(top)
    with pytest.raises(InputError, match="no longer has the shape"):
        open_table(top)


def test_unwritten_hdf5_chunks_pass_only_if_they_read_as_gaps(tmp_path):
    for fill in (0, -9):
        with h5py.File(tmp_path / f"{fill}.h5", "w") as file:
            dataset = file.create_dataset("x", (30, 12), "f8", chunks=(10, 12), fillvalue=fill)
            dataset[:20], dataset.attrs["_FillValue"] = TABLE[:20], -9.0
    assert np.isnan(whole(open_table(tmp_path / "-9.h5"))[20:]).all()
    with pytest.raises(InputError, match="never written"):
        open_table(tmp_path / "0.h5")


def test_a_chunk_whose_time_was_set_back_still_shows_as_changed(tmp_path):
    array = zarr.create_array(tmp_path / "a", data=MATRIX, chunks=(10, 10), compressors=None)
    old, status = open_matrix(array).marks(), (chunk := tmp_path / "a/c/1/1").stat()
    array[12, 12] = 5
    os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))
    new = open_matrix(array).marks()
    assert compare_marks(old, new).changed.tolist() == [[10, 20, 10, 20]]
    released = {key: old[key] for key in old.keys() - {"change_times"}}
    assert compare_marks(released, new).changed.tolist() == []


def test_a_job_lists_its_input_twice(tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "a", data=MATRIX, chunks=(10, 10))
    listed, listing = [], LocalFolder.listing
    monkeypatch.setattr(
        LocalFolder, "listing", lambda self, *how: listed.append(self.url) or listing(self, *how)
    )
    factorize(tmp_path / "a", tmp_path / "out")
    assert listed.count(str(tmp_path / "a")) == 2


def logged_block(folder, block_id=None):
    with (folder / "log").open("a") as log:
        log.write(f"{os.getpid()}\n")
    return np.load(folder / "values.npy")[15 * block_id[0] :][:15]


@pytest.mark.parametrize("fit", [factorize, lambda *given, **options: PPCA(2, **options).fit(given[0])])
def test_a_dask_array_is_computed_once_on_the_client_given(tmp_path, client, fit):
    np.save(tmp_path / "values.npy", MATRIX)
    lazy = dask.array.map_blocks(logged_block, tmp_path, chunks=((15, 15), (30,)), meta=np.empty((0, 0)))
    fit(lazy, tmp_path / "out", client=client)
    processes = (tmp_path / "log").read_text().split()
    assert len(processes) == 2
    assert str(os.getpid()) not in processes


def test_a_dask_array_is_known_by_its_values(tmp_path):
    np.save(tmp_path / "values.npy", MATRIX)
    lazy = dask.array.map_blocks(logged_block, tmp_path, chunks=((15, 15), (30,)), meta=np.empty((0, 0)))
    assert factorize(lazy, tmp_path / "out").norm == factorize(lazy, tmp_path / "out").norm
    np.save(tmp_path / "values.npy", 2 * MATRIX)
    with pytest.raises(InputError, match="overwrite"):
        factorize(lazy, tmp_path / "out")


def test_a_result_is_not_taken_for_one_of_its_arrays(tmp_path):
    PPCA(1).fit(np.random.default_rng(0).random((9, 3))).save(tmp_path / "model.zarr")
    with pytest.raises(InputError, match="holds a model, which is no input"):
        open_table(tmp_path / "model.zarr")
