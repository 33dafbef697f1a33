"""Whole jobs on the path of large matrices, with its thresholds made small."""

from collections import Counter

import numpy as np
import pytest
import scipy.sparse as sp

import distmmf
from distmmf.jobs.job import run_job
from distmmf.jobs.scratch import Scratch
from distmmf.mmf.engine import block, dense, insertion, measure, plan, products, rows, sketched
from distmmf.mmf.engine.options import Options
from distmmf.sources import open_matrix
from distmmf.sources.readers.zarr_chunks import Decoder
from tests.engine.truth import assert_same_graph, assert_valid, indefinite, kernel, random_graph, write_zarr

MATRIX = kernel(1500)


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    """The driver alone reads these. 1,500 rows then take two sketched stages, the first with small branches."""
    for module in (dense, insertion, plan):
        monkeypatch.setattr(module, "HELD_SIZE", 300)
    for module in (insertion, plan):
        monkeypatch.setattr(module, "MEASURED_SIZE", 200)
    monkeypatch.setattr(sketched, "LARGE_SIZE", 700)
    monkeypatch.setattr(rows, "LEAST_DEALT_ROWS", 300)
    monkeypatch.setattr(
        Options, "trunk_size", lambda options, size: min(size, max(100, options.least_core(size)))
    )


def test_same_graph_and_true_error_on_worker_processes(tmp_path, client):
    matrix = MATRIX.astype("f4")
    expected = distmmf.factorize(matrix)
    assert_valid(expected, matrix)
    for name, chunks, options in [
        ("tiles", (200, 170), {"client": client}),
        ("rows", (9, 1500), {"memory_limit": "15MB"}),
    ]:
        f = distmmf.factorize(
            write_zarr(tmp_path / name, matrix, chunks), tmp_path / f"{name}.mmf", **options
        )
        assert_same_graph(f, expected)
        assert {"Sketching", "Stage 2 (375 rows): search", "Measuring"} <= set(f.info["timings"])


def test_the_sketch_loses_little_to_the_matrix_itself(monkeypatch):
    from_sketch = distmmf.factorize(MATRIX).relative_error
    monkeypatch.setattr(dense, "HELD_SIZE", len(MATRIX))
    assert from_sketch < 1.1 * distmmf.factorize(MATRIX).relative_error


def duplicates():
    copied = np.random.default_rng(1).permutation(np.arange(900) % 40)
    return indefinite(40)[np.ix_(copied, copied)]


@pytest.mark.parametrize(
    "matrix",
    [
        duplicates,
        lambda: np.zeros((700, 700)),
        lambda: np.diag(np.arange(-400.0, 400)),
        lambda: np.ones((700, 700)),
    ],
)
def test_exact_where_the_core_holds_the_distinct_rows(matrix):
    f = distmmf.factorize(matrix := matrix(), core_size=40)
    assert f.relative_error < 1e-6
    assert_valid(f, matrix)


@pytest.mark.parametrize(
    "matrix",
    [
        pytest.param(lambda: (kernel(700) + 1e3 * np.eye(700)).astype("f4"), id="dominant diagonal"),
        pytest.param(lambda: kernel(700) + 1e5 * np.eye(700), id="tiny error"),
        pytest.param(lambda: kernel(700).astype("f4") * 2.0**120, id="huge"),
        pytest.param(lambda: kernel(700) * 2.0**-500, id="tiny"),
        pytest.param(lambda: random_graph(900, 40), id="sparse that fills in"),
    ],
)
def test_error_is_true(matrix):
    assert_valid(distmmf.factorize(matrix := matrix(), order=5), matrix, floor=0)


def test_a_thin_factor_gives_what_its_entries_give(client, monkeypatch):
    monkeypatch.setattr(products, "LEAST_SIZE", 900)
    table = np.random.default_rng(0).standard_normal((200, 900)).cumsum(axis=1)
    f, from_entries = (
        distmmf.factorize(distmmf.correlation(table), client=client),
        distmmf.factorize(np.corrcoef(table.T)),
    )
    assert_valid(f, np.corrcoef(table.T))
    assert f.relative_error < 1.1 * from_entries.relative_error
    np.testing.assert_allclose(f.extras["probes"], from_entries.extras["probes"], atol=1e-8)
    assert "Linking the rows" in f.info["timings"]
    assert "Measuring the last rows" not in f.info["timings"]


@pytest.mark.parametrize(("tolerance", "caution"), [(0, 0.9), (0.002, 0.9), (0.03, 0.9), (0.004, 3)])
def test_tolerance_is_met_and_used_even_if_the_estimates_are_too_hopeful(tolerance, caution, monkeypatch):
    monkeypatch.setattr(insertion, "SKETCH_CAUTION", caution)
    f = distmmf.factorize(MATRIX[:900, :900], tolerance=tolerance)
    assert 0.9 * tolerance <= f.relative_error <= tolerance
    assert_valid(f, MATRIX[:900, :900])


def test_a_sparse_matrix_that_fills_in_under_a_tolerance_is_still_measured():
    matrix = random_graph(900, 70) + 50 * sp.eye_array(900)
    f = distmmf.factorize(matrix, order=16, tolerance=0.012)
    assert "standard_error" not in f.info
    assert "Measuring" in f.info["timings"]
    assert_valid(f, matrix)


def test_tolerance_beyond_memory_names_the_reachable_error():
    with pytest.raises(distmmf.TooLargeError, match=r"more rows than memory holds.*relative error is 0\.\d+"):
        distmmf.factorize(indefinite(900), tolerance=0.01, memory_limit="15MB")


def test_bad_entries_are_named(tmp_path):
    matrix = MATRIX[:700, :700].copy()
    matrix[5, 600] += 0.01
    with pytest.raises(distmmf.InputError, match=r"row 5, column 600.*--symmetrize"):
        distmmf.factorize(matrix)
    assert_valid(distmmf.factorize(matrix, symmetrize=True), (matrix + matrix.T) / 2)
    matrix[650, 3] = np.nan
    for chunks in [(128, 128), (5, 700)]:
        with pytest.raises(distmmf.InputError, match="nan at row 650, column 3"):
            distmmf.factorize(write_zarr(tmp_path / str(chunks[0]), matrix, chunks))


def count_calls(monkeypatch, owner, *names):
    calls = Counter()

    def counting(name, method):
        def counted(*arguments, **options):
            calls[name] += 1
            return method(*arguments, **options)

        return counted

    for name in names:
        monkeypatch.setattr(owner, name, counting(name, getattr(owner, name)))
    return calls


@pytest.mark.parametrize("size", [700, 1500])
def test_the_plan_counts_the_requests(size, tmp_path, monkeypatch):
    source = write_zarr(tmp_path / "in", MATRIX[:size, :size], (100, 100))
    planned = plan.plan_matrix(open_matrix(source), Options(), 10**9)
    chunks, scratch = (
        count_calls(monkeypatch, Decoder, "read"),
        count_calls(monkeypatch, Scratch, "read", "write"),
    )
    distmmf.factorize(source, tmp_path / "out")
    # The job's identity takes a look at a few chunks besides.
    assert planned.chunk_reads == pytest.approx(chunks["read"], abs=16)
    assert chunks["read"] < 1.7 * (size // 100) ** 2
    assert plan.REQUESTS_PER_READ * scratch["read"] + scratch["write"] == pytest.approx(
        planned.scratch_requests, rel=0.3
    )


class Interrupted(Exception):
    pass


def test_a_refused_rerun_keeps_the_checkpoints_and_less_memory_does_not_search_again(tmp_path, monkeypatch):
    source, out = write_zarr(tmp_path / "in", MATRIX, (100, 100)), tmp_path / "out"

    def interrupt(*arguments):
        raise Interrupted

    with monkeypatch.context() as patched:
        patched.setattr(measure._Tasks, "finish", interrupt)
        with pytest.raises(Interrupted):
            distmmf.factorize(source, out)
    with pytest.raises(distmmf.TooLargeError):
        distmmf.factorize(source, out, memory_limit="1MB")
    f = distmmf.factorize(source, out, memory_limit="30MB")
    assert not {"Sketching", "Stage 1 (1,500 rows): search"} & set(f.info["timings"])
    assert_same_graph(f, distmmf.factorize(MATRIX))


def low_rank():
    factor = np.random.default_rng(0).standard_normal((1500, 60)) / np.arange(1, 61) ** 0.7
    return factor @ factor.T


@pytest.mark.parametrize(("matrix", "wrong"), [(low_rank, block.NARROW), (lambda: MATRIX, block.WIDE)])
def test_without_the_blocks_choice_of_width_the_error_is_higher(matrix, wrong, monkeypatch):
    matrix, options = matrix(), {"order": 8, "initial_size": 256}
    chosen = distmmf.factorize(matrix, **options)
    monkeypatch.setattr(block, "NARROW", wrong)
    monkeypatch.setattr(block, "WIDE", wrong)
    assert chosen.relative_error < 0.9 * distmmf.factorize(matrix, **options).relative_error


def with_and_without_standing_tuples(initial_size, monkeypatch):
    """The share of the block's tuples in the result, and its error: if they stand, and if they do not."""
    matrix, outcomes = MATRIX[:800, :800], []
    sample = np.sort(np.random.default_rng(0).choice(800, initial_size, replace=False))
    rule = run_job(
        lambda job: block.factorize_block(matrix[np.ix_(sample, sample)], sample, 0, job, 4), input_bytes=0
    )
    standing = {frozenset(members) for members in rule.standing.tolist()}
    for least_share in (0, np.inf):
        monkeypatch.setattr(block, "LEAST_STANDING_SHARE", least_share)
        f = distmmf.factorize(matrix, initial_size=initial_size)
        kept = standing & {frozenset(members) for members in f.tuples.tolist()}
        outcomes.append((len(kept) / len(standing), f))
    return outcomes


def test_a_large_blocks_tuples_stand_and_are_defended(monkeypatch):
    as_it_is = distmmf.factorize(MATRIX[:800, :800], initial_size=660)
    (defended, f), (by_chance, _) = with_and_without_standing_tuples(660, monkeypatch)
    assert_same_graph(as_it_is, f)
    assert defended > 1.5 * by_chance


def test_a_small_blocks_tuples_would_gain_nothing_and_do_not_stand(monkeypatch):
    as_it_is = distmmf.factorize(MATRIX[:800, :800])
    (defended, with_them), (_, f) = with_and_without_standing_tuples(80, monkeypatch)
    assert_same_graph(as_it_is, f)
    assert defended < 0.05
    assert with_them.relative_error > 0.97 * f.relative_error
