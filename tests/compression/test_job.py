"""Compression as a job: on workers, resumed, and through the command."""

import json

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import distmmf
from distmmf import gallery
from distmmf.cli import cli
from distmmf.compression import compressor
from distmmf.compression.deflation import no_low_rank
from distmmf.compression.forecast import Sample, forecast
from distmmf.compression.goal import Goal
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


def test_a_block_with_few_close_rows_gets_no_job_refused():
    # At 30,000 rows this kernel keeps 181 couplings a row, which fit. Its block predicts three times as many.
    block = gallery.spatial_kernel(1024, length_scale=0.02).read(slice(None), slice(None)).astype(float)
    ratio = 30_000 / len(block)
    norm = np.sqrt(ratio**2 * (np.square(block).sum() - len(block)) + 30_000)
    sample, goal = Sample(block, no_low_rank(len(block)), 30_000, norm), Goal(1e-3, None, 1e-6)
    assert forecast(sample, goal, 560_000_000, rank=0, order=4).error <= 1e-3
    assert forecast(sample, goal, 560_000_000, rank=0, order=0).error > 1e-2
