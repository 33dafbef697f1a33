import contextlib
import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import distmmf
from distmmf import PPCA, InputError
from distmmf.jobs.scratch import Scratch
from distmmf.ppca.fit import append
from distmmf.ppca.outputs.streaming import stream_outputs
from distmmf.sources import open_table, passes
from tests.ppca.truth import assert_is_the_svd_fit, table, with_gaps


def test_a_csv_with_gaps_to_a_model_and_its_outputs(run_cli, tmp_path):
    frame = pd.DataFrame(with_gaps(table()), [f"r{row}" for row in range(300)]).add_prefix("c")
    frame.to_csv(tmp_path / "t.csv")
    outputs = ["--latent", tmp_path / "latent", "--imputed", tmp_path / "filled"]
    done = run_cli("ppca", tmp_path / "t.csv", tmp_path / "model", "--components", 3, "--json", *outputs)
    summary, expected = json.loads(done.stdout), PPCA(3).fit(frame)
    assert (summary["converged"], summary["gaps"]) == (True, frame.isna().sum().sum())
    assert summary["log_likelihood"] == pytest.approx(expected.log_likelihood_)
    filled = xr.open_zarr(tmp_path / "filled", consolidated=False).imputed
    assert filled.sel(sample="r5").to_numpy() == pytest.approx(expected.impute(frame).loc["r5"].to_numpy())
    np.testing.assert_allclose(
        zarr.open(tmp_path / "latent")["latent"][:], expected.transform(frame), atol=1e-6
    )

    run_cli("ppca", tmp_path / "t.csv", tmp_path / "model", "--components", 3, *outputs)
    unfinished = run_cli(
        "ppca", tmp_path / "t.csv", tmp_path / "other", "-q", 3, "--factor-analysis", "--max-iter", 2
    )
    assert "did NOT converge" in unfinished.stderr
    assert "FactorAnalysis of 300 samples" in unfinished.stdout
    assert "at most 11" in run_cli("ppca", tmp_path / "t.csv", tmp_path / "bad", "-q", 12, code=2).stderr


def test_the_command_appends_with_the_stored_options(run_cli, tmp_path):
    values = table()
    PPCA(4).fit(values[:100]).save(tmp_path / "model")
    np.save(tmp_path / "new.npy", values[100:])
    run_cli("ppca", tmp_path / "new.npy", tmp_path / "model", "--append")
    assert distmmf.load(tmp_path / "model").n_components_ == 4
    assert_is_the_svd_fit(distmmf.load(tmp_path / "model"), values)


@pytest.fixture
def add(tmp_path):
    def add(rows, **options):
        append(open_table(rows), tmp_path / "model", {"n_components": 3} | options)
        return distmmf.load(tmp_path / "model")

    return add


def test_no_sample_is_added_twice(add):
    values = table(400)
    for rows in (values[:100], values[200:300], values[:100], values[:200], values[200:], values[:200]):
        model = add(rows)
    assert_is_the_svd_fit(model, values)
    assert add(values[:200], n_components=5).n_components_ == 5


@pytest.mark.parametrize("step", [1, 7, 60, 90, 99])
def test_a_sliding_window_adds_only_its_new_rows(add, step):
    values = table(100 + 3 * step)
    for start in (0, step, 2 * step, step, 3 * step, step // 2 + 1):
        model = add(values[start : start + 100])
    assert_is_the_svd_fit(model, values)


def test_held_tables_joined_into_one_are_not_added_again(add):
    values = table(400)
    for rows in (values[:100], values[100:250], values[:300], values[120:180], values):
        model = add(rows)
    assert_is_the_svd_fit(model, values)


def test_held_rows_that_cannot_be_skipped_are_refused(add):
    values = table(300)
    add(values[100:200])
    revised = values[150:] + (np.arange(150) == 45)[:, None]
    shuffled = np.random.default_rng(0).permutation(values)
    for rows, reason in [(values, "rows 100 to 199"), (revised, "changed or"), (shuffled, "reordered")]:
        with pytest.raises(InputError, match=reason):
            add(rows)
    with pytest.raises(InputError, match="rows 100 to 100"):
        add(values[:101])
    assert_is_the_svd_fit(add(values[200:]), values[100:])


@pytest.mark.parametrize("width", [5, 8, 11])
def test_rows_that_recur_by_chance_are_all_added(add, width):
    days = np.random.default_rng(0).integers(0, 2, (8, 200, width)).astype(float)
    for day in days:
        model = add(day)
    assert_is_the_svd_fit(model, np.vstack(days))


def test_a_rerun_replaces_its_outputs_only_when_told_to(run_cli, tmp_path):
    values, latent = table(), tmp_path / "latent"
    command = ["ppca", tmp_path / "t.npy", tmp_path / "model", "-q", 3, "--latent", latent]
    np.save(tmp_path / "t.npy", values[:100])
    run_cli(*command)
    (latent / "notes.txt").write_text("mine")
    for count, flag in [(200, "--overwrite"), (300, "--append")]:
        np.save(tmp_path / "t.npy", values[:count])
        run_cli(*command, flag)
        expected = PPCA(3).fit(values[:count]).transform(values[:count])
        np.testing.assert_allclose(zarr.open_array(latent / "latent")[:], expected, atol=1e-9)
    assert {path.name for path in latent.iterdir()} == {
        "zarr.json",
        "latent",
        "log_likelihood",
        "component",
        "notes.txt",
    }
    assert "a place each" in run_cli(*command, "--imputed", latent, "--overwrite", code=2).stderr
    own_input = ["ppca", latent / "latent", tmp_path / "second", "-q", 1, "--latent", latent, "--overwrite"]
    assert "holds the input" in run_cli(*own_input, code=2).stderr


def test_a_flipped_bit_in_an_output_is_not_read_as_data(tmp_path):
    latent = PPCA(3).fit(table()).transform(table(), out=tmp_path / "out")
    chunk = tmp_path / "out/latent/c/0/0"
    data = bytearray(chunk.read_bytes())
    data[len(data) // 2] ^= 1
    chunk.write_bytes(data)
    with pytest.raises(RuntimeError, match="checksum"):
        latent.compute()


def test_a_failed_replacement_leaves_the_old_outputs(tmp_path):
    values, out = table(), tmp_path / "latent"
    model = PPCA(3).fit(values)
    expected = model.transform(values, out=out).compute()
    values[-1, 0] = np.inf
    for place in (out, tmp_path / "vacant"):
        with pytest.raises(InputError, match="infinite"):
            stream_outputs(model._model, open_table(values), ("latent",), place, overwrite=True)
    np.testing.assert_array_equal(xr.open_zarr(out, consolidated=False).latent, expected)
    assert [path.name for path in tmp_path.iterdir()] == ["latent"]


def test_only_the_new_rows_of_a_grown_store_are_summarized(add, tmp_path, monkeypatch):
    values = table(1000)
    array = zarr.create_array(tmp_path / "table", data=values[:930], chunks=(100, 12))
    add(tmp_path / "table")
    array.append(values[930:])
    read, original = [], passes.read_reused
    monkeypatch.setattr(
        passes, "read_reused", lambda source, rows, *rest: read.append(rows) or original(source, rows, *rest)
    )
    assert_is_the_svd_fit(add(tmp_path / "table"), values)
    assert read == [slice(930, 1000)]


def test_a_revised_table_is_fitted_afresh_unless_that_would_lose_samples(add, caplog):
    values = table()
    add(values[:200])
    values[50] += 9
    assert_is_the_svd_fit(add(values), values)
    assert "Fitting afresh" in caplog.text
    other = table(50, seed=1)
    add(other)
    with pytest.raises(InputError, match="changed or removed"):
        add(np.where(np.arange(300)[:, None] == 60, 0, values))
    assert_is_the_svd_fit(add(other), np.vstack([values, other]))


def test_with_gaps_a_grown_table_is_fitted_afresh_and_new_samples_are_refused(add):
    rows = with_gaps(table())
    add(rows[:200])
    assert add(rows).log_likelihood_ == pytest.approx(PPCA(3).fit(rows).log_likelihood_)
    with pytest.raises(InputError, match="table with gaps"):
        add(table(seed=1))


def test_tables_that_only_share_a_run_of_equal_rows_are_both_added(add):
    days = [np.vstack([np.zeros((20, 12)), table(seed=seed)]) for seed in range(2)]
    add(days[0])
    assert_is_the_svd_fit(add(days[1]), np.vstack(days))


@pytest.mark.parametrize(("share", "solver"), [(0, "exact"), (0, "iterative"), (0.2, "auto")])
def test_a_job_stopped_after_every_checkpoint_still_ends_the_same(share, solver, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_BYTES", 1)
    monkeypatch.setattr("distmmf.jobs.job._TASKS_IN_A_ROUND", 8)
    monkeypatch.setattr(passes, "_BLOCKS_IN_A_TASK", 1)
    rows, model = with_gaps(table(3000, 6, rank=2), share), PPCA(2, solver=solver, memory_limit="1GB")
    unbroken, write, stops = model.fit(rows).loadings_, Scratch.write, []

    def write_and_stop(scratch, name, arrays):
        write(scratch, name, arrays)
        stops.append(name)
        raise KeyboardInterrupt

    monkeypatch.setattr(Scratch, "write", write_and_stop)
    for _ in range(200):
        with contextlib.suppress(KeyboardInterrupt):
            model.fit(rows, out=tmp_path / "model")
            break
    assert any("+rows" in name for name in stops)
    np.testing.assert_array_equal(distmmf.load(tmp_path / "model").loadings_, unbroken)


def test_a_fit_with_gaps_resumes_after_the_driver_is_killed(run_cli, tmp_path):
    np.save(tmp_path / "t.npy", with_gaps(table(20_000, 40), 0.5))
    arguments = [
        "ppca",
        tmp_path / "t.npy",
        tmp_path / "model",
        "-q",
        "8",
        "--max-iter",
        "60",
        "--tol",
        "0",
        "--json",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "distmmf", *arguments], stderr=subprocess.PIPE, text=True
    ) as driver:
        next(line for line in driver.stderr if "Pass 10 with" in line)
        driver.kill()
    assert driver.returncode == -signal.SIGKILL
    resumed = run_cli(*arguments)
    assert "Starting variational Bayes" not in resumed.stderr
    with pytest.warns(UserWarning, match="NOT converge"):
        unbroken = PPCA(8, max_iter=60, tol=0).fit(tmp_path / "t.npy")
    np.testing.assert_allclose(
        distmmf.load(tmp_path / "model").log_likelihoods_, unbroken.log_likelihoods_, rtol=1e-9
    )
