"""The real jobs, killed again and again, end as if nothing had happened."""

import os
import random
import shutil
import time

import numpy as np
import pytest
import zarr

import distmmf
from tests.operations.matrices import assert_same_factorization, write_kernel
from tests.operations.processes import is_alive, python_module, wait_for


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    return write_kernel(tmp_path_factory.mktemp("kills") / "matrix.zarr", 4000)


@pytest.fixture(scope="module")
def unbroken(matrix):
    return distmmf.factorize(matrix)


def checkpoints(out):
    # Unlike glob, walk puts up with folders that vanish under it.
    return sum(len(files) for folder, _, files in os.walk(out / ".distmmf") if "steps" in folder)


def await_progress(driver, out, count):
    """Whether the job is still running once it has made this many more checkpoints."""
    goal = checkpoints(out) + count
    wait_for(lambda: checkpoints(out) >= goal or driver.process.poll() is not None)
    return driver.process.poll() is None


def kill(driver):
    orphans = driver.descendants()
    driver.process.kill()
    wait_for(lambda: not any(map(is_alive, [driver.process, *orphans])), 30)


def test_the_driver_is_killed_twenty_times(start, matrix, unbroken, out):
    chance = random.Random(0)
    command = python_module("distmmf", "factorize", matrix, out, "--memory-limit", "2GB", "--json")
    kills = 0
    while kills < 20:
        driver = start(command + (["--workers", 2] if kills % 7 == 6 else []))
        await_progress(driver, out, chance.randint(1, 6))
        time.sleep(chance.uniform(0, 0.03))
        if driver.process.poll() is None:
            kill(driver)
            kills += 1
        else:
            driver.finish()
        assert "Starting over" not in driver.log or "more memory" in driver.log
        if (out / "zarr.json").exists():
            assert_same_factorization(distmmf.load(out), unbroken)
            assert distmmf.load(out).info["provenance"]["resumed_tasks"] > 0
            if kills < 20:
                shutil.rmtree(out)
    assert start(command).summary()["relative_error"] == unbroken.relative_error
    assert_same_factorization(distmmf.load(out), unbroken)
    assert not (out / ".distmmf").exists()


def test_workers_are_killed_in_mid_run(start, matrix, unbroken, out):
    driver = start(python_module("distmmf", "factorize", matrix, out, "--workers", 2))
    for _ in range(3):
        assert await_progress(driver, out, 6), driver.log
        wait_for(driver.workers)[0].kill()
    driver.finish()
    assert_same_factorization(distmmf.load(out), unbroken)


def test_a_kill_in_an_insert_leaves_the_old_result_and_resumes(start, matrix, tmp_path, out):
    distmmf.factorize(zarr.open_array(matrix)[:2500, :2500], out)
    old = distmmf.load(out)
    shutil.copytree(out, tmp_path / "unbroken.zarr")
    command = python_module("distmmf", "insert", out, matrix)
    driver = start(command)
    assert await_progress(driver, out, 3), driver.log
    kill(driver)
    assert_same_factorization(distmmf.load(out), old)
    assert "Resuming" in start(command).finish().log
    assert_same_factorization(distmmf.load(out), distmmf.insert(tmp_path / "unbroken.zarr", matrix))


def test_a_fit_with_gaps_resumes(start, tmp_path, out):
    random_numbers = np.random.default_rng(0)
    table = random_numbers.normal(size=(30_000, 8)) @ random_numbers.normal(size=(8, 50))
    table += random_numbers.normal(size=table.shape)
    table[random_numbers.random(table.shape) < 0.5] = np.nan
    zarr.create_array(tmp_path / "table.zarr", data=table, chunks=(10_000, 50), compressors=None)
    command = python_module("distmmf", "ppca", tmp_path / "table.zarr", "--components", 8)
    assert "Starting variational Bayes" in start([*command, tmp_path / "unbroken.zarr"]).finish().log
    driver = start([*command, out])
    wait_for(lambda: list(out.glob(".distmmf/*/steps/ascent-*[0-9]")))
    kill(driver)
    assert "Starting variational Bayes" not in start([*command, out]).finish().log
    resumed, truth = distmmf.load(out), distmmf.load(tmp_path / "unbroken.zarr")
    np.testing.assert_array_equal(resumed.components_, truth.components_)
    np.testing.assert_array_equal(resumed.log_likelihoods_, truth.log_likelihoods_)
