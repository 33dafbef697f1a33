import operator
import os
import time

import numpy as np
import pytest
from distributed import get_client
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from distmmf.errors import InputError, TooLargeError
from distmmf.runtime import Runner, parse_bytes, require_memory, task_memory
from distmmf.runtime.memory import _cgroup_limits


@pytest.fixture(params=["threads", "processes"])
def runner(request):
    with Runner(request.getfixturevalue("client") if request.param == "processes" else None) as runner:
        yield runner


def bracket(earlier, later):
    return f"({earlier} {later})"


def blas_threads(_):
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def refuse_five(item):
    if item == 5:
        raise TooLargeError("five is too large")
    return item


def test_map_keeps_order_and_hands_over_items_untouched(runner):
    items = [(len, "looks like a task"), {"a": [1, 2]}, "key", slice(1, 2), *range(20)]
    results = runner.map("echo", lambda item, table: (item, table[-1]), items, np.arange(100_000))
    assert results == [(item, 99_999) for item in items]
    assert runner.map("nothing", abs, []) == []


def test_tasks_run_where_the_runner_says(runner):
    assert (os.getpid() in runner.map("pid", lambda _: os.getpid(), range(4))) == runner.in_process


def test_a_repeated_task_reads_its_file_again(runner, tmp_path):
    for text in ("old", "new"):
        (tmp_path / "file").write_text(text)
        assert runner.map("read", operator.methodcaller("read_text"), [tmp_path / "file"]) == [text]


@pytest.mark.parametrize(
    ("count", "tree"), [(1, "0"), (3, "((0 1) 2)"), (6, "(((0 1) (2 3)) (4 5))"), (5, "(((0 1) (2 3)) 4)")]
)
def test_the_tree_of_a_reduction_follows_from_its_length(runner, count, tree):
    assert runner.reduce("tree", str, range(count), bracket) == tree


@given(st.lists(st.text(max_size=2), min_size=1, max_size=70))
def test_reduce_folds_in_order(words):
    with Runner() as runner:
        assert runner.reduce("join", str, words, operator.add) == "".join(words)


def test_a_tasks_error_reaches_the_caller_as_it_is(runner):
    with pytest.raises(TooLargeError, match=r"^five is too large$"):
        runner.map("fail", refuse_five, range(40))
    with pytest.raises(TooLargeError, match=r"^five is too large$"):
        runner.reduce("fail", refuse_five, range(40), operator.add)
    assert runner.map("after", abs, [-1, -2]) == [1, 2]


@pytest.mark.parametrize("method", ["map", "reduce"])
def test_a_failure_cancels_the_tasks_that_have_not_begun(runner, tmp_path, method):
    def task(item):
        (tmp_path / str(item)).touch()
        time.sleep(0.02)
        raise TooLargeError

    with pytest.raises(TooLargeError):
        getattr(runner, method)("fail", task, range(300), *([operator.add] if method == "reduce" else []))
    runner.map("queued behind them", abs, range(8))
    assert len(list(tmp_path.iterdir())) < 250


def test_blas_has_one_thread_in_tasks_and_its_own_number_afterwards(runner):
    with threadpool_limits(2, "blas"):
        before = blas_threads(None)
        assert runner.map("blas", blas_threads, range(4)) == [{1}] * 4
        assert blas_threads(None) == before


def test_the_current_client_is_used(client):
    with client.as_current(), Runner() as runner:
        assert (runner.in_process, runner.slots, runner.memory) == (False, 2, task_memory("2GB"))


def test_threads_share_a_memory_limit():
    with Runner(memory_limit="1GB") as runner:
        assert runner.slots * runner.memory <= 10**9


@pytest.mark.parametrize("size", ["lots", "-1GB", "0", "4 parsecs", "", "inf"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(InputError):
        parse_bytes(size)


def test_too_little_memory_is_refused_with_the_remedy():
    with pytest.raises(TooLargeError, match="raise the memory limit"):
        task_memory("100MB")
    with pytest.raises(TooLargeError, match=r"a panel needs 2.0 GB .* 1.0 GB is available; use less"):
        require_memory(2e9, 1e9, "a panel", "use less")


def test_a_limit_on_an_enclosing_cgroup_is_found(tmp_path):
    step = tmp_path / "slurm/job_7/step_0"
    step.mkdir(parents=True)
    (step / "memory.max").write_text("max\n")
    (step.parent / "memory.max").write_text("4000000000\n")
    (tmp_path / "cgroup").write_text("0::/slurm/job_7/step_0\n")
    assert _cgroup_limits(tmp_path / "cgroup", tmp_path) == [4_000_000_000]


def test_tasks_that_start_jobs_do_not_wait_for_each_other(client):
    def job(has_client):
        own = get_client()
        Runner(own if has_client else None).close()
        with Runner(own if has_client else None) as runner:
            return runner.in_process, runner.map("negate", operator.neg, range(3))

    for has_client in (False, True):
        # There are more of them than the cluster has threads.
        tasks = client.map(job, [has_client] * 3, pure=False)
        assert [task.result(60) for task in tasks] == [(not has_client, [0, -1, -2])] * 3
