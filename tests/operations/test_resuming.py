"""The real jobs, stopped halfway and run again with less memory or less scratch."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import zarr

import distmmf
from distmmf.gallery import shuffled_grid
from distmmf.jobs.scratch import Scratch
from tests.operations.matrices import write_kernel
from tests.ppca.truth import table, with_gaps


@contextmanager
def counting_records(stop=None):
    """Note each checkpoint, and interrupt the job before the one of this number."""
    write, records = Scratch.write, []

    def counted(scratch, name, arrays):
        if name.startswith("steps/"):
            records.append(name)
            if stop is not None and len(records) >= stop:
                raise KeyboardInterrupt
        write(scratch, name, arrays)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scratch, "write", counted)
        yield records


def dense(folder):
    matrix = write_kernel(folder / "matrix.zarr", 2200)
    return lambda out, **options: distmmf.factorize(matrix, out, **options).rotations


def sparse(folder):
    return lambda out, **options: distmmf.factorize(shuffled_grid(36), out, **options).rotations


def compression(folder):
    matrix = write_kernel(folder / "matrix.zarr", 1200)
    return lambda out, **options: distmmf.compress(matrix, out, tolerance=0.03, **options) @ np.ones(1200)


def gaps(folder):
    rows = with_gaps(table(400, 8), 0.2)
    return lambda out, **options: distmmf.PPCA(2, **options).fit(rows, out=out).loadings_


class Stopped:
    """A job, its unbroken result, and a store in which it has stopped halfway."""

    def __init__(self, run, folder):
        self.run, self.store = run, folder / "stopped.zarr"
        with counting_records() as self.records:
            self.truth = run(folder / "unbroken.zarr")
        self.done = len(self.records) // 2
        with counting_records(stop=self.done + 1), pytest.raises(KeyboardInterrupt):
            run(self.store)

    def redone(self, out, **options):
        """Finish the job, and count the checkpoints that it made a second time."""
        with counting_records() as records:
            np.testing.assert_array_equal(self.run(out, **options), self.truth)
        return len(records) - (len(self.records) - self.done)


@pytest.fixture(scope="module", params=[dense, sparse, compression, gaps])
def stopped(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    return Stopped(request.param(folder), folder)


def test_an_insert_resumes(tmp_path, out):
    matrix = write_kernel(tmp_path / "matrix.zarr", 2200)
    distmmf.factorize(zarr.open_array(matrix)[:1500, :1500], out, appendable=True)
    with counting_records() as records:
        truth = distmmf.insert(distmmf.load(out), matrix, scratch=tmp_path / "scratch")
    with counting_records(stop=len(records) // 2 + 1), pytest.raises(KeyboardInterrupt):
        distmmf.insert(out, matrix)
    assert distmmf.load(out).shape == (1500, 1500)
    before = files(out)
    with pytest.raises(distmmf.TooLargeError):
        distmmf.insert(out, matrix, memory_limit="8MB")
    assert files(out) == before
    with counting_records() as redone:
        np.testing.assert_array_equal(
            distmmf.insert(out, matrix, memory_limit="400MB").rotations, truth.rotations
        )
    assert len(redone) <= len(records) - len(records) // 2


def files(store):
    return {path: path.stat().st_mtime_ns for path in store.rglob("*") if path.is_file()}


def test_too_little_memory_is_refused_before_any_checkpoint_is_touched(stopped):
    before = files(stopped.store)
    with pytest.raises(distmmf.TooLargeError):
        stopped.run(stopped.store, memory_limit="8MB")
    assert before
    assert files(stopped.store) == before


def test_less_memory_costs_no_finished_work(stopped, out):
    shutil.copytree(stopped.store, out)
    assert stopped.redone(out, memory_limit="400MB") <= 0


def test_a_lost_file_does_not_cost_all_the_work(stopped, out, caplog):
    shutil.copytree(stopped.store, out)
    written = files(stopped.store)
    bulk = [path for path in written if "steps" not in path.parts] or written
    (out / max(bulk, key=written.get).relative_to(stopped.store)).unlink()
    assert stopped.redone(out) <= stopped.done
    assert "Starting over" not in caplog.text
