import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import distmmf
from distmmf.cli import COMMANDS, cli
from tests.operations import toy_job
from tests.operations.processes import ROOT, TOY, python_module


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A matrix, its file and the store of its factorization."""
    folder = tmp_path_factory.mktemp("job")
    factor = np.random.default_rng(0).normal(size=(40, 12))
    matrix = factor @ factor.T
    np.save(folder / "matrix.npy", matrix)
    distmmf.factorize(folder / "matrix.npy", folder / "result.zarr", core_size=5)
    return matrix, folder / "matrix.npy", folder / "result.zarr"


def invoke(*arguments, env=None):
    return CliRunner().invoke(cli, list(map(str, arguments)), env=env)


def test_help_lists_every_command_without_importing_the_numerical_stack():
    command = [sys.executable, "-X", "importtime", "-m", "distmmf", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(re.search(rf"^  {name} ", done.stdout, re.MULTILINE) for name in COMMANDS)
    assert "numpy" not in done.stderr


def test_options_come_from_the_command_line_then_the_environment_then_the_file(job, tmp_path, out):
    config = tmp_path / "distmmf.toml"
    config.write_text(
        "order = 2\nseed = 1\njson = true\ncomponents = 3\n"
        "[factorize]\norder = 3\ncore_size = 6\ninitial-size = 10\n[scores]\nseed = 9\n"
    )
    env = {"DISTMMF_CONFIG": str(config), "DISTMMF_CORE_SIZE": "7", "DISTMMF_INITIAL_SIZE": "11"}
    options = json.loads(invoke("factorize", job[1], out, "--initial-size", 12, env=env).stdout)["options"]
    assert [options[name] for name in ("seed", "order", "core_size", "initial_size")] == [1, 3, 7, 12]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("ordr = 2", "'ordr'"),
        ("[ppca]\norder = 2", "not an option of ppca"),
        ("order = 2.5", "--order"),
        ("order 2", "not TOML"),
    ],
)
def test_a_bad_config_file_is_refused(job, tmp_path, out, text, complaint):
    (tmp_path / "bad.toml").write_text(text)
    done = invoke("factorize", job[1], out, "--config", tmp_path / "bad.toml")
    assert done.exit_code == 2
    assert complaint in done.stderr


def test_failures_are_one_line_and_a_documented_code(toy, out):
    toy(out).finish()
    failures = {
        "--overwrite": (2, ["--seed", 1]),
        "--workers": (2, ["--workers", 0]),
        "raise the memory limit": (3, ["--workers", 1, "--memory-limit", "100MB"]),
        "above the most allowed": (5, ["--overwrite", "--seed", 2, "--max-error", 0.1]),
    }
    for message, (code, arguments) in failures.items():
        driver = toy(out, *arguments).finish(code)
        (line,) = driver.log.splitlines()
        assert line.startswith("Error: ")
        assert message in line
        assert not driver.output


def test_json_goes_to_standard_output_and_plain_lines_to_standard_error(toy, out):
    driver = toy(out, "--log-level", "debug")
    summary = driver.summary()
    assert summary["values"] == toy_job.expected()
    assert summary["timings"].keys() == {"toy", "store", "total"}
    assert summary["provenance"]["versions"]["distmmf"] == distmmf.__version__
    assert re.fullmatch(r"(\d{4}-\d\d-\d\dT\S+ (DEBUG|INFO) [ -~]+\n)+", driver.log)


def test_a_terminal_gets_progress_bars(out):
    terminal, device = pytest.importorskip("pty").openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        python_module(TOY, out), stderr=device, stdout=subprocess.PIPE, cwd=ROOT, env=env
    ) as run:
        assert run.stdout.read() == b"done\n"
    assert b"8/8" in os.read(terminal, 1 << 16)
    os.close(terminal)
    os.close(device)


def test_a_secret_in_an_argument_is_not_echoed(run_cli):
    assert "hunter2" not in run_cli("info", "memory://me:hunter2@bucket/x?token=hunter2", code=2).stderr


def test_info_describes_a_store(job):
    summary = json.loads(invoke("info", job[2], "--json").stdout)
    assert (summary["kind"], summary["format"]) == ("mmf", 2)
    assert (job[2] / summary["group"] / "zarr.json").exists()
    assert list(summary["arrays"]["core"]["shape"].values()) == [5, 5]
    assert f"{summary['relative_error']:.6g}" in invoke("info", job[2]).stdout


def test_verify_recomputes_the_error(job):
    matrix, source, store = job
    truth = np.linalg.norm(matrix - distmmf.load(store).to_dense()) / np.linalg.norm(matrix)
    assert json.loads(invoke("verify", store, source, "--json").stdout)["recomputed_error"] == pytest.approx(
        truth
    )
    assert "is intact" in invoke("verify", store).stdout


def test_verify_fails_on_another_matrix_and_on_damage(job, run_cli, tmp_path, out):
    np.save(tmp_path / "other.npy", 2 * job[0])
    assert "another matrix" in run_cli("verify", job[2], tmp_path / "other.npy", code=5).stderr
    distmmf.load(job[2]).save(out)
    (chunk,) = out.glob("*/rotations/c.*")
    chunk.write_bytes(chunk.read_bytes()[:-8])
    assert "rotations" in run_cli("verify", out, code=4).stderr


def test_verify_allows_for_the_standard_error_of_an_estimate(job, out):
    f = distmmf.load(job[2])
    errors = f.level_errors * 1.03**2
    f.replace(level_errors=errors, info={**f.info, "standard_error": 0.01 * f.relative_error}).save(out)
    assert invoke("verify", out, job[1]).exit_code == 0
    f.replace(level_errors=errors).save(out, overwrite=True)
    assert isinstance(invoke("verify", out, job[1]).exception, distmmf.NotAccurateEnoughError)


@pytest.mark.parametrize(
    "command",
    ["plot STORE a.png", "graph STORE a.csv", "clusters STORE a.csv --count 2"],
)
def test_a_command_for_an_mmf_refuses_a_compressed_matrix(job, out, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    distmmf.compress(job[0], out)
    error = invoke(*(out if word == "STORE" else word for word in command.split())).exception
    assert isinstance(error, distmmf.InputError)
    assert "compress" in str(error).lower()
