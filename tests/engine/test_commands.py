import json

import pytest

import distmmf
from tests.engine.truth import assert_same_graph, kernel, write_zarr


def test_factorize_on_worker_processes_then_insert(tmp_path, run_cli):
    matrix, out = kernel(705), tmp_path / "out"
    source = write_zarr(tmp_path / "in", matrix[:700, :700])
    summary = json.loads(run_cli("factorize", source, out, "--order", 3, "--workers", 2, "--json").stdout)
    expected = distmmf.factorize(matrix[:700, :700], order=3)
    assert_same_graph(distmmf.load(out), expected)
    assert summary["relative_error"] == pytest.approx(expected.relative_error)
    assert "--overwrite" in run_cli("factorize", source, out, code=2).stderr

    summary = json.loads(run_cli("insert", out, write_zarr(tmp_path / "grown", matrix), "--json").stdout)
    assert (summary["rows_added"], len(summary["novelty"]), summary["shape"]) == (5, 5, [705, 705])
    assert "Nothing is new" in run_cli("insert", out, tmp_path / "grown").stdout


def test_plan_for_a_shape_alone(run_cli):
    plan = json.loads(run_cli("plan", "--shape", "1,000,000", "--workers", 200, "--json").stdout)
    assert (plan["matrix_bytes"], plan["passes"]) == (4 * 10**12, 2)
    assert plan["scratch_bytes"] < 16_000 * 10**6
    assert plan["scratch_requests"] < plan["chunk_reads"] / plan["passes"] / 10
    assert plan["worker_bytes"] < plan["memory_limit"]
    assert (
        "raise the memory limit" in run_cli("plan", "--shape", 10**6, "--memory-limit", "1GB", code=3).stderr
    )


def test_demo(run_cli):
    summary = json.loads(run_cli("demo", "--size", 1000, "--json").stdout)
    assert summary["probed_error"] == pytest.approx(summary["relative_error"], rel=0.05)
