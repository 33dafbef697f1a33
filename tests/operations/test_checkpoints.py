"""What a job does again after an interruption, and what it does not."""

import time
from contextlib import suppress

import numpy as np
import pytest

from distmmf.errors import TryAgainError
from distmmf.jobs import job as jobs
from distmmf.jobs.job import Job
from distmmf.jobs.scratch import Scratch
from distmmf.runtime import Runner
from distmmf.sources.protocol import spans


@pytest.fixture
def resumed(tmp_path):
    """A new job on the same scratch, as after a restart."""
    with Runner() as runner:
        yield lambda: Job(runner, Scratch(tmp_path), resumable=True)


def add(first, second):
    return {"x": first["x"] + second["x"]}


def test_a_fold_resumes_at_its_position_however_it_is_then_cut(resumed, monkeypatch):
    monkeypatch.setattr(jobs, "_TASKS_IN_A_ROUND", 0)
    seen, job = [], resumed()
    done = 3 * 4 * job.runner.slots

    def total(span, stop):
        if span.start >= stop:
            raise TryAgainError
        seen.append(span.start)
        return {"x": np.arange(span.start, span.stop).sum()}

    with pytest.raises(TryAgainError):
        job.fold("sum", "Adding", total, spans(10 * done, 3), add, done)
    seen.clear()
    assert resumed().fold("sum", "Adding", total, spans(10 * done, 7), add, np.inf)["x"] == sum(
        range(10 * done)
    )
    assert min(seen) == done


def test_steps_inside_an_iteration_belong_to_their_own_turn(resumed, tmp_path):
    turns = []

    def run(job, stop):
        def advance(state):
            turns.append(int(state["x"]))
            (doubled,) = job.step("double", "Doubling", lambda _: {"x": 2 * state["x"]}, [0])
            if doubled["x"] == stop:
                raise TryAgainError
            return doubled

        return job.iterate("powers", lambda: {"x": np.array(1)}, advance, lambda state: state["x"] > 20)

    with suppress(TryAgainError):
        run(resumed(), stop=8)
    assert run(resumed(), stop=None)["x"] == 32
    assert turns == [1, 2, 4, 4, 8, 16]
    assert [path.name for path in (tmp_path / "steps").iterdir()] == ["powers.1"]


def test_a_skipped_checkpoint_does_not_shift_later_names(resumed):
    def run(job):
        job.checkpoint("outer", lambda: job.checkpoint("same", lambda: {"x": np.array(1)}))
        return job.checkpoint("same", lambda: {"x": np.array(2)})["x"]

    assert [run(resumed()), run(resumed())] == [2, 2]


def test_only_tasks_whose_items_changed_are_done_again(resumed):
    done = []

    def length(span):
        done.append(span.start)
        return {"x": np.array(span.stop - span.start)}

    resumed().step("step", "Measuring", length, spans(10, 4))
    results = resumed().step("step", "Measuring", length, [slice(0, 4), slice(4, 10)])
    assert ([result["x"] for result in results], sorted(done)) == ([4, 6], [0, 4, 4, 8])


def test_work_on_other_contents_of_a_lazy_input_is_forgotten(resumed):
    def run(contents, value):
        job = resumed()
        job.confirm_input(contents)
        return job.checkpoint("value", lambda: {"x": np.array(value)})["x"]

    assert [run("a", 1), run("a", 2), run("b", 3)] == [1, 1, 3]


def test_a_step_on_remote_scratch_ends_only_when_its_records_are_written(monkeypatch, tmp_path):
    def slowly(*arguments):
        time.sleep(0.2)
        write(*arguments)

    write, place = Scratch.write, f"memory://{tmp_path.name}"
    monkeypatch.setattr(Scratch, "write", slowly)
    with Runner() as runner:
        for resumed_tasks in (0, 3):
            job = Job(runner, Scratch(place), resumable=True)
            job.step("count", "Counting", lambda item: {"x": np.array(item)}, range(3))
            assert job.resumed_tasks == resumed_tasks
