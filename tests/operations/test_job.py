import itertools
import json
import os
import tempfile
import threading
import time

import numpy as np
import pytest

from distmmf.errors import InputError, NotAccurateEnoughError, TooLargeError, TryAgainError
from distmmf.jobs.job import run_job
from distmmf.store import Contents, lock, read_store
from tests.operations import toy_job
from tests.operations.processes import wait_for


class Squares:
    """A job that counts its work, and fails on request at its fourth task."""

    def __init__(self, failure=None):
        self.failure, self.done = failure, []

    def task(self, item, scratch):
        if item == 3 and self.failure:
            raise self.failure
        self.done.append(item)
        scratch.write(f"squares/{item}", {"x": np.array(item**2)})
        return {}

    def begin(self):
        self.done.append("begin")
        return {"x": np.array(100)}

    def body(self, job):
        total = job.checkpoint("begin", self.begin)["x"]
        job.step("squares", "squares", self.task, range(4), job.scratch)
        total = total + sum(job.scratch.read(f"squares/{item}", "x") for item in range(4))
        return Contents({}, {"total": int(total)})

    def fingerprint(self):
        return self.identity

    def run(self, identity="same", origin=None, **options):
        self.identity, self.origin = identity, origin
        return run_job(self.body, input_bytes=0, **options).attrs["total"]


def interrupt(**options):
    with pytest.raises(TryAgainError):
        Squares(TryAgainError()).run(**options)


@pytest.mark.parametrize("places", [["out"], ["scratch"], ["out", "scratch"]])
def test_only_unfinished_work_is_resumed_and_scratch_is_cleaned_up(tmp_path, places):
    options = {place: tmp_path / place for place in places}
    interrupt(**options)
    job = Squares()
    assert (job.run(**options), job.done) == (114, [3])
    assert not [*tmp_path.glob("scratch/*"), *tmp_path.glob("out/.*")]


def test_an_unfinished_output_does_not_load(out):
    interrupt(out=out)
    with pytest.raises(InputError, match="no finished result"):
        read_store(out)


def test_a_checkpoint_of_another_job_is_not_reused(out):
    interrupt(out=out)
    job = Squares()
    job.run("other", out=out)
    assert len(job.done) == 5
    assert not list(out.glob(".*"))


@pytest.mark.parametrize(
    ("victim", "redone"),
    [("squares/1", {1, 3}), ("steps/squares.1/1", {1, 3}), ("steps/begin.1", {"begin", 3})],
)
def test_a_damaged_file_is_made_again_by_its_own_task(out, victim, redone):
    interrupt(out=out)
    (path,) = out.glob(f".distmmf/*/{victim}")
    path.write_bytes(b"\xff" + path.read_bytes()[1:])
    job = Squares()
    assert job.run(out=out) == 114
    assert set(job.done) == redone


def test_steps_of_one_name_are_kept_apart(out):
    def body(job):
        values = [job.checkpoint("same", lambda i=i: {"x": np.array(i)})["x"] for i in range(2)]
        if not job.resumed_tasks:
            raise TryAgainError
        return values

    with pytest.raises(TryAgainError):
        run_job(body, out=out, input_bytes=0)
    assert run_job(body, out=out, input_bytes=0) == [0, 1]


def test_an_identical_finished_job_does_nothing_unless_told_to_overwrite(out):
    Squares().run(out=out)
    job = Squares()
    assert (job.run(out=out), job.done) == (114, [])
    with pytest.raises(InputError, match="--overwrite"):
        job.run("other", out=out)
    job.run(out=out, overwrite=True)
    assert len(job.done) == 5


def test_an_identical_job_repairs_its_damaged_result(out):
    toy_job.run(out)
    next(out.glob("*/values/c.0")).unlink()
    toy_job.run(out)
    assert read_store(out).arrays["values"][1].tolist() == toy_job.expected()


def test_bad_input_leaves_nothing_behind(tmp_path, out):
    for _ in ("new folder", "empty folder"):
        before = list(tmp_path.rglob("*"))
        with pytest.raises(InputError):
            Squares(InputError()).run(out=out)
        assert list(tmp_path.rglob("*")) == before
        out.mkdir(exist_ok=True)


def test_a_refused_rerun_keeps_the_checkpoints(out):
    interrupt(out=out)
    with pytest.raises(TooLargeError):
        Squares(TooLargeError()).run(out=out)
    job = Squares()
    job.run(out=out)
    assert job.done == [3]


def test_an_input_that_changes_fails_the_job(out):
    class Changing(Squares):
        fingerprint = itertools.count().__next__

    with pytest.raises(TryAgainError, match="input changed"):
        Changing().run(out=out)
    assert not out.exists()


def test_a_worse_result_does_not_replace_a_good_one(out):
    toy_job.run(out, seed=1, max_error=0.1)
    with pytest.raises(NotAccurateEnoughError, match=r"0\.2 is above"):
        toy_job.run(out, seed=2, max_error=0.1, overwrite=True)
    assert read_store(out).attrs["relative_error"] == 0.1
    with pytest.raises(NotAccurateEnoughError):
        toy_job.run(out, seed=1, max_error=0.05)


def test_an_update_replaces_the_result_or_changes_nothing(out):
    Squares().run(out=out)

    def add_one(job):
        return Contents({}, {"total": read_store(out).attrs["total"] + 1})

    for body in [add_one, add_one, lambda job: None]:
        run_job(body, out=out, input_bytes=0, update=True)
        assert read_store(out).attrs["total"] == 115


def test_the_store_that_holds_the_input_is_not_overwritten(out):
    Squares().run(out=out)
    with pytest.raises(InputError, match="holds the input"):
        Squares().run(out=out, overwrite=True, origin=next(out.glob("generation-*")))


def test_nothing_is_written_inside_the_input(tmp_path, out):
    with pytest.raises(InputError, match="inside the input"):
        Squares().run(out=out, origin=tmp_path)


def test_scratch_beyond_the_disk_is_refused(out):
    run_job(lambda job: job.require_scratch(1000), out=out, input_bytes=0)
    with pytest.raises(TooLargeError, match=r"1.0 EB of scratch space.*--scratch"):
        run_job(lambda job: job.require_scratch(1e18), out=out, input_bytes=0)


def test_temporary_scratch_is_removed_after_any_failure(tmp_path, monkeypatch, client):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def body(job):
        assert job.scratch.url("file").startswith(str(tmp_path))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_job(body, input_bytes=0, client=client)
    assert not any(tmp_path.iterdir())


def test_scratch_that_workers_cannot_see_is_found_before_the_work(client):
    # Each process has a memory:// of its own, as each node has its own /tmp.
    with pytest.raises(InputError, match=r"worker at .* cannot use the scratch folder .*--scratch"):
        run_job(pytest.fail, input_bytes=0, client=client, scratch="memory://scratch")


def test_timings_and_provenance_are_stored(out):
    Squares().run(out=out)
    attrs = read_store(out).attrs
    assert 0 < attrs["timings"]["squares"] < attrs["timings"]["total"]
    assert attrs["provenance"]["versions"]["numpy"] == np.__version__


@pytest.fixture
def foreign_claim(out, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)
    claim = out / ".distmmf/lock-other"
    claim.parent.mkdir(parents=True)
    claim.write_text(json.dumps({"host": "node7", "space": "elsewhere", "pid": os.getpid(), "started": 0}))
    return claim


def test_a_dead_lock_from_another_host_lapses_after_its_lease(out, foreign_claim):
    written = foreign_claim.stat().st_mtime
    assert Squares().run(out=out) == 114
    assert time.time() > written + lock.LEASE_SECONDS


def test_a_lock_that_another_host_renews_holds(out, foreign_claim):
    done = threading.Event()

    def renew():
        while not done.wait(0.05):
            foreign_claim.touch()

    threading.Thread(target=renew, daemon=True).start()
    try:
        with pytest.raises(TryAgainError, match="on node7"):
            Squares().run(out=out)
    finally:
        done.set()


def test_a_running_job_renews_its_lease(out, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)

    def body(job):
        (claim,) = out.glob(".distmmf/lock-*")
        written = claim.stat().st_mtime
        return wait_for(lambda: claim.stat().st_mtime > written)

    assert run_job(body, out=out, input_bytes=0)


def test_a_job_that_lost_its_lease_commits_nothing(out):
    def overtaken(job):
        next(out.glob(".distmmf/lock-*")).unlink()
        Squares().run(out=out)
        return Contents({}, {"total": -1})

    with pytest.raises(TryAgainError, match="lost its lock"):
        run_job(overtaken, out=out, input_bytes=0)
    assert read_store(out).attrs["total"] == 114
