"""Real processes, killed, frozen and starved."""

import ipaddress
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import distmmf
from distmmf.store import read_store
from tests.operations import toy_job
from tests.operations.processes import TOY, free_ports, is_alive, python_module, wait_for
from tests.ppca.truth import table, with_gaps


def assert_resumes(driver, out):
    summary = driver.summary()
    assert summary["values"] == toy_job.expected()
    assert summary["provenance"]["resumed_tasks"] > toy_job.TASKS, "it checkpoints inside a stage"
    assert not list(out.glob(".*"))


@pytest.mark.parametrize(
    ("number", "to_group", "workers"),
    [
        (signal.SIGTERM, False, []),
        (signal.SIGTERM, False, ["--workers", 2]),
        (signal.SIGINT, True, ["--workers", 2]),
        (signal.SIGKILL, False, ["--workers", 2]),
    ],
)
def test_a_signal_leaves_no_worker_and_a_job_that_resumes(toy, held_toy, out, number, to_group, workers):
    driver = held_toy(out, *workers)
    assert len(driver.workers()) == (2 if workers else 0)
    (os.killpg if to_group else os.kill)(driver.process.pid, number)
    driver.finish(-number if number == signal.SIGKILL else 128 + number)
    wait_for(lambda: not any(map(is_alive, driver.descendants())), 30)
    if number != signal.SIGKILL:
        assert driver.log.splitlines()[-1].startswith(f"Stopped by {number.name}")
        assert "Traceback" not in driver.log
    assert_resumes(toy(out), out)


def test_killed_workers_are_replaced_and_all_listen_on_loopback(held_toy, gate, out):
    driver = held_toy(out, "--workers", 2)
    listening = [
        connection.laddr.ip
        for process in [driver.process, *driver.workers()]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) > 3
    assert all(ipaddress.ip_address(address).is_loopback for address in listening)
    for worker in driver.workers():
        worker.kill()
    gate.unlink()
    assert driver.summary()["values"] == toy_job.expected()


def test_a_fit_with_gaps_ends_the_same_when_a_worker_is_killed(start, out, tmp_path):
    np.save(source := tmp_path / "t.npy", with_gaps(table(20_000, 40), 0.5))
    driver = start(
        python_module("distmmf", "ppca", source, out, "-q", 8, "--max-iter", 40, "--tol", 0, "--workers", 2)
    )
    wait_for(lambda: "Pass 10 with" in driver.log or driver.process.poll() is not None)
    driver.workers()[0].kill()
    assert "Pass 30 with" not in driver.log, "the kill came in mid-run"
    driver.finish()
    with pytest.warns(UserWarning, match="NOT converge"):
        unbroken = distmmf.PPCA(8, max_iter=40, tol=0).fit(source)
    np.testing.assert_allclose(distmmf.load(out).log_likelihoods_, unbroken.log_likelihoods_, rtol=1e-9)


def test_a_frozen_local_worker_is_replaced(held_toy, gate, out):
    driver = held_toy(out, "--workers", 2, "--timeout", 48)
    frozen = driver.workers()
    for worker in frozen:
        worker.suspend()
    gate.unlink()
    assert driver.summary()["values"] == toy_job.expected()
    assert not any(map(is_alive, frozen))


class Cluster:
    """A scheduler and workers, each started as an administrator would."""

    def __init__(self, start, protocol="tcp", env=None):
        self._start, self._env = start, env
        self.address = f"{protocol}://127.0.0.1:{free_ports(1)[0]}"
        self.scheduler = self._dask("scheduler", "--host", self.address)

    def add_worker(self):
        return self._dask("worker", self.address, "--host=127.0.0.1", "--no-nanny", "--nthreads=1").process

    def _dask(self, *arguments):
        options = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        return self._start(python_module("dask", *arguments, *options), self._env)


def test_a_worker_that_joins_later_finishes_the_job(start, held_toy, gate, out):
    cluster = Cluster(start)
    first = cluster.add_worker()
    driver = held_toy(out, "--scheduler", cluster.address)
    first.kill()
    gate.unlink()
    cluster.add_worker()
    assert driver.summary()["values"] == toy_job.expected()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("workers die", "has had no workers"), ("workers freeze", "stalled"), ("scheduler dies", "scheduler")],
)
def test_a_dead_cluster_ends_the_job_after_the_timeout(start, toy, held_toy, out, fault, message):
    cluster = Cluster(start)
    worker = cluster.add_worker()
    wait_for(lambda: "Register worker" in cluster.scheduler.log)
    driver = held_toy(out, "--scheduler", cluster.address, "--timeout", 4)
    {"workers die": worker.kill, "workers freeze": worker.suspend}.get(
        fault, cluster.scheduler.process.kill
    )()
    assert message in driver.finish(75).log.splitlines()[-1]
    assert "Traceback" not in driver.log
    assert_resumes(toy(out), out)


def test_a_scheduler_that_is_not_there(toy, out):
    address = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    driver = toy(out, "--scheduler", address, env={"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"})
    assert f"cannot reach the scheduler at {address}" in driver.finish(75).log


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_comes_from_dasks_settings(start, toy, tmp_path, out):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-days", "1"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": certificate}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        settings |= {f"TLS__{role}__KEY": key, f"TLS__{role}__CERT": certificate}
    env = {f"DASK_DISTRIBUTED__COMM__{name}": value for name, value in settings.items()}
    cluster = Cluster(start, "tls", env)
    cluster.add_worker()
    assert toy(out, "--scheduler", cluster.address, env=env).summary()["values"] == toy_job.expected()
    assert "TLS" in toy(out, "--scheduler", cluster.address).finish(2).log
    local = toy(out, "--overwrite", "--workers", 1, "--log-level", "debug", env=env).finish()
    assert "Scheduler at tls://127.0.0.1" in local.log


def test_an_overlapping_job_is_told_to_try_again(toy, held_toy, gate, out):
    first = held_toy(out)
    assert f"in use by process {first.process.pid}" in toy(out, "--seed", 1, "--overwrite").finish(75).log
    gate.unlink()
    first.finish()
    assert read_store(out).arrays["values"][1].tolist() == toy_job.expected()


WRITER = """
import itertools, sys
import numpy as np
from distmmf import TryAgainError
from distmmf.store import Contents, write_store
for number in itertools.count(int(sys.argv[2]), 10):
    arrays = {name: (("i",), np.full(1000, number)) for name in "abc"}
    try:
        write_store(sys.argv[1], Contents(arrays, {"number": number}), overwrite=True)
    except TryAgainError:
        pass
"""


def test_readers_see_whole_versions_while_rival_writers_are_killed(start, out):
    def read_writer():
        contents = read_store(out)
        assert {int(value) for _, values in contents.arrays.values() for value in values} == {
            contents.attrs["number"]
        }
        return contents.attrs["number"] % 10

    chance = random.Random(0)
    writers = {index: start([sys.executable, "-c", WRITER, out, index]) for index in range(5)}
    wait_for((out / "zarr.json").exists)
    while writers:
        wait_for(lambda: read_writer() in writers)
        time.sleep(chance.uniform(0, 0.1))
        # The latest to commit is the likeliest to be in the middle of its next commit.
        victim = writers.pop(wait_for(lambda: {read_writer()} & writers.keys()).pop())
        assert victim.process.poll() is None, victim.log
        victim.process.kill()
    victim.process.wait()
    read_writer()
    toy_job.run(out, overwrite=True)
    assert len(list(out.iterdir())) == 3, "the pointer and two generations"


def test_a_full_disk_leaves_the_previous_result_whole(start, tmp_path):
    disk, copy = tmp_path / "disk", tmp_path / "copy"
    disk.mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=1m tmpfs {shlex.quote(str(disk))}"
    if not shutil.which("unshare") or subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk here")
    job = shlex.join(python_module(TOY, str(disk / "out")))
    script = f"""{mount} && {job}
        {job} --overwrite --seed 1 --padding 2000000; echo commit $?
        head -c 900000 /dev/zero > {disk}/filler
        {job} --overwrite --seed 2; echo scratch $?
        cp -r {disk}/out {copy}; rm {disk}/filler
        {job} --overwrite --seed 2; echo freed $?"""
    shell = start([*private, script]).finish()
    assert shell.output.splitlines() == ["done", "commit 75", "scratch 75", "done", "freed 0"]
    assert shell.log.count("Error: the disk is full") == 2
    assert read_store(copy).arrays["values"][1].tolist() == toy_job.expected()
