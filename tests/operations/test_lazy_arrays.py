"""Large arrays that tasks write, and that a store gives only on request."""

import os

import numpy as np
import pytest
import xarray as xr

from distmmf import DamagedStoreError, InputError, open_table
from distmmf.jobs.job import run_job
from distmmf.sources.stored import StoredSource
from distmmf.store import Contents, LazyArray, lazy, read_store, write_store

VALUES = np.random.default_rng(0).random((37, 5), np.float32)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(lazy, "CHUNK_BYTES", 200)


def holding(values):
    return Contents({}, {}, {"y": (("row", "column"), LazyArray(values))})


def stored(store):
    return read_store(store).lazy["y"][1]


def test_any_rows_can_be_read_and_xarray_reads_them_all(out):
    write_store(out, holding(VALUES))
    for rows in (slice(None), slice(3, 4), slice(7, 25), slice(8, 16), slice(30, 99), slice(5, 5)):
        np.testing.assert_array_equal(stored(out).read(rows), VALUES[rows])
    np.testing.assert_array_equal(
        StoredSource(stored(out), "y").read(slice(5, 20), slice(1, 3)), VALUES[5:20, 1:3]
    )
    group = next(out.glob("generation-*")).name
    np.testing.assert_array_equal(xr.open_zarr(out, group=group, consolidated=False).y, VALUES)


@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: os.truncate(path, 9), lambda path: path.write_bytes(bytes(160))]
)
def test_damage_shows_when_the_rows_are_used_and_a_rerun_mends_it(out, damage):
    def run():
        return run_job(lambda job: holding(VALUES), out=out, input_bytes=0)

    run()
    damage(next(out.glob("*/y/c.1.0")))
    np.testing.assert_array_equal(stored(out).read(slice(0, 8)), VALUES[:8])
    for use in (stored(out).read, read_store(out).verify):
        with pytest.raises(DamagedStoreError, match=r"y/c\.1\.0"):
            use()
    np.testing.assert_array_equal(run().lazy["y"][1].read(), VALUES)


def test_a_replaced_store_is_not_called_damaged(out):
    write_store(out, holding(VALUES))
    first = stored(out)
    write_store(out, read_store(out), overwrite=True)
    write_store(out, read_store(out), overwrite=True)
    np.testing.assert_array_equal(stored(out).read(), VALUES)
    with pytest.raises(InputError, match="has been replaced"):
        first.read()


@pytest.mark.parametrize("place", [None, "folder", "memory://only-the-driver"])
def test_an_array_outlives_the_scratch_that_it_was_made_in(tmp_path, client, place, monkeypatch):
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    source = open_table(values := np.tile(VALUES, (12_000, 1)))
    result = run_job(
        lambda job: holding(source.prepare(job)), out=place, scratch="s", input_bytes=0, client=client
    )
    assert not list(tmp_path.glob("s/*"))
    np.testing.assert_array_equal(result.lazy["y"][1].read(), values)
