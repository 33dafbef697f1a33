"""Compression as a job: on workers, resumed, and through the command."""

import json

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import distmmf
from distmmf.cli import cli
from distmmf.compression import compressor
from distmmf.compression.design import Designer
from tests.compression.matrices import assert_honest, low_rank, spatial_kernel
from tests.operations.matrices import write_kernel


def test_a_job_interrupted_on_threads_resumes_on_workers(client, tmp_path, monkeypatch):
    matrix, out = write_kernel(tmp_path / "matrix.zarr", 2100), tmp_path / "c.zarr"
    unbroken = distmmf.compress(matrix, client=client)
    assert_honest(unbroken, zarr.open_array(matrix, mode="r")[:], 0.01)
    assert unbroken.nbytes < 40 * 2100

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(compressor, "fit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            distmmf.compress(matrix, out)
    resumed = distmmf.compress(matrix, out, client=client)
    assert resumed.info["provenance"]["resumed_tasks"] > 0
    assert not {"Sketching", "Trying designs", "Measuring"} & set(resumed.info["timings"])
    assert resumed.summary() == unbroken.summary()
    assert np.array_equal(resumed[:50], unbroken[:50])


def test_the_commands(run_cli, tmp_path):
    matrix = spatial_kernel(200) + low_rank(200, 2)
    np.save(source := tmp_path / "matrix.npy", matrix)
    np.save(other := tmp_path / "other.npy", matrix + 0.01)
    out = tmp_path / "c.zarr"

    def summary(*arguments):
        return json.loads(
            CliRunner().invoke(cli, [*map(str, arguments), "--json"], catch_exceptions=False).stdout
        )

    assert summary("plan", source, "--compress")["passes"] == 2
    made = summary("compress", source, out, "--max-bytes", "10kB")
    assert summary("info", out)["nbytes"] == made["nbytes"] <= 10_000
    assert summary("verify", out, source)["recomputed_error"] == pytest.approx(made["relative_error"])
    assert "another matrix" in run_cli("verify", out, other, code=5).stderr
    assert summary("compress", out, tmp_path / "smaller.zarr", "--tolerance", 0.1)["nbytes"] < 2000
    with pytest.raises(distmmf.InputError, match=r"distmmf\.load"):
        distmmf.open_matrix(out)


def test_a_forecast_that_narrowly_misses_is_tried_and_a_hopeless_one_is_refused(monkeypatch):
    line, shortlist = np.linspace(0, 1, 300), Designer.shortlist
    matrix = np.exp(-abs(line - line[:, None]))

    def forecast(error):
        monkeypatch.setattr(
            Designer, "shortlist", lambda self: [d._replace(error=error) for d in shortlist(self)]
        )

    forecast(1.5e-3)
    c = distmmf.compress(matrix, tolerance=1e-3)
    assert np.linalg.norm(c.to_dense() - matrix) <= 1.02e-3 * np.linalg.norm(matrix)
    forecast(5e-3)
    with pytest.raises(distmmf.TooLargeError, match="can be reached"):
        distmmf.compress(matrix, tolerance=1e-3)
