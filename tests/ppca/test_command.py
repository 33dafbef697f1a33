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
    np.save(tmp_path / "new.npy", mixed := np.vstack([table(5, seed=1), values[:1]]))
    command = "ppca", tmp_path / "new.npy", tmp_path / "model", "--append"
    assert "--new-rows all" in run_cli(*command, code=2).stderr
    run_cli(*command, "--new-rows", 6)
    assert_is_the_svd_fit(distmmf.load(tmp_path / "model"), np.vstack([values, mixed]))


def test_an_append_remembers_the_gap_marker_and_the_variable(run_cli, tmp_path):
    values, path, model = table(), tmp_path / "t.npz", tmp_path / "model"
    values[250, 1] = -1
    np.savez(path, wanted=values[:200], other=values[:200] ** 2)
    run_cli("ppca", path, model, "-q", 3, "--variable", "wanted", "--missing", -1)
    np.savez(path, wanted=values, other=values**2)
    assert json.loads(run_cli("ppca", path, model, "--append", "--json").stdout)["gaps"] == 1
    run_cli("ppca", path, model, "--append", "--missing", "none")
    assert_is_the_svd_fit(distmmf.load(model), values)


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
