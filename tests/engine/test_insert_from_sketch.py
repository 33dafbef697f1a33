"""Inserts that have only the new rows and the sketch. The matrices are too large to be their own sketches."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr

import distmmf
from distmmf import InputError
from distmmf.mmf.growth import cheap_move, moves
from distmmf.sources.boxes import BoxSource
from distmmf.store.lazy import StoredArray
from tests.engine.truth import assert_same_graph, assert_valid, kernel, random_graph, write_zarr

MATRIX = kernel(2500).astype(np.float32)
OLD = 2200


@pytest.fixture(scope="module")
def old():
    return distmmf.factorize(MATRIX[:OLD, :OLD], appendable=True)


def rows(start, stop, matrix=MATRIX):
    return matrix[start:stop, :stop]


def route(f):
    return f.info["append"]["route"]


def assert_error_is_true(f, matrix=MATRIX):
    matrix = matrix[: f.shape[0], : f.shape[0]].astype(float)
    assert f.norm == pytest.approx(np.linalg.norm(matrix), rel=1e-5)
    true = np.linalg.norm(matrix - f.to_dense()) / f.norm
    assert f.standard_error < 0.03 * true
    assert f.relative_error == pytest.approx(true, abs=4 * f.standard_error, rel=1e-3)


def test_a_few_rows_open_levels_under_the_standing_ones(old):
    f = distmmf.insert(old, rows=rows(OLD, OLD + 15))
    assert f.info["append"] == {"route": "appended", "rows_added": 15, "knock_outs": 0, "reason": None}
    np.testing.assert_array_equal(f.tuples[15:], old.tuples)
    assert sorted(f.tuples[:15, 0]) == list(range(OLD, OLD + 15))
    assert f.standard_error > 0
    assert f.relative_error < 1.03 * old.relative_error
    assert_error_is_true(f)


def test_without_the_refit_of_the_levels_above_the_error_would_be_higher(old, monkeypatch):
    monkeypatch.setattr(moves, "ALLOWED_DRIFT", 10)
    refitted, replay = distmmf.insert(old, rows=rows(OLD, OLD + 200)), cheap_move.replay_levels
    monkeypatch.setattr(
        cheap_move, "replay_levels", lambda *given: replay(*given[:6], given[6] & False, *given[7:])
    )
    assert distmmf.insert(old, rows=rows(OLD, OLD + 200)).relative_error > 1.1 * refitted.relative_error


def test_drift_brings_knock_outs(old):
    grown = MATRIX[: OLD + 40, : OLD + 40].copy()
    grown[OLD:, :OLD], grown[:OLD, OLD:], grown[OLD:, OLD:] = (
        0,
        0,
        np.kron(3 * np.eye(2) + 1, np.ones((20, 20))),
    )
    grown[OLD:, :100], grown[:100, OLD:] = 1, 1
    f = distmmf.insert(old, rows=grown[OLD:])
    kept = {frozenset(members) for members in f.tuples}
    assert "would leave an error" in f.info["append"]["reason"]
    assert 0 < f.info["append"]["knock_outs"] == sum(frozenset(members) not in kept for members in old.tuples)
    assert_error_is_true(f, grown)


def test_from_a_small_block_to_the_whole_in_strips():
    f = distmmf.factorize(MATRIX[:250, :250], core_size=64, appendable=True)
    for start, stop in [(250, 1900), (1900, 2100), (2100, 2500)]:
        f = distmmf.insert(pickle.loads(pickle.dumps(f)), rows=rows(start, stop))
    assert f.relative_error < 1.06 * distmmf.factorize(MATRIX).relative_error
    assert_error_is_true(f)


def test_a_grown_store_is_read_only_at_its_new_rows_and_a_sample(tmp_path, monkeypatch):
    source = write_zarr(tmp_path / "in", MATRIX[:OLD, :OLD], (128, 128), compressors=None)
    distmmf.factorize(source, tmp_path / "out")
    counts, read = [], BoxSource.read
    monkeypatch.setattr(
        BoxSource, "read", lambda *given: counts.append((block := read(*given)).size) or block
    )
    monkeypatch.setattr(moves, "MOST_UNCERTAINTY", 1)
    for start, stop, share in [(OLD, OLD + 10, 2), (OLD + 10, 2500, 1)]:
        array = zarr.open(source)
        array.resize((stop, stop))
        array[start:], array[:start, start:] = rows(start, stop), MATRIX[:start, start:stop]
        counts.clear()
        f = distmmf.insert(tmp_path / "out", source)
        assert sum(counts) - 5 * (stop - start) * stop < share * start**2 - 0.5 * start**2
        assert_error_is_true(f)


def test_an_uncertain_error_is_measured_if_the_matrix_is_at_hand(old, monkeypatch):
    monkeypatch.setattr(moves, "MOST_UNCERTAINTY", 1e-4)
    f = distmmf.insert(old, MATRIX[: OLD + 9, : OLD + 9])
    assert f.standard_error == 0
    assert_error_is_true(f)


def test_a_store_on_workers_and_load_leaves_the_sketch_unread(old, tmp_path, client, monkeypatch):
    old.save(store := tmp_path / "out")
    expected = old
    for start, stop in [(OLD, OLD + 9), (OLD + 9, 2500)]:
        expected = distmmf.insert(expected, rows=rows(start, stop))
        assert_same_graph(distmmf.insert(store, rows=rows(start, stop), client=client), expected)
    monkeypatch.setattr(StoredArray, "read", None)
    assert distmmf.load(store).is_appendable


def test_a_lost_sketch_is_made_again_from_the_matrix(old, tmp_path):
    old.save(store := tmp_path / "out")
    shutil.copytree(store, tmp_path / "damaged")
    next((tmp_path / "damaged").glob("*/sketch/c.0.0")).write_bytes(b"")
    with pytest.raises(distmmf.DamagedStoreError):
        distmmf.insert(tmp_path / "damaged", rows=rows(OLD, OLD + 3))
    stale = distmmf.load(store)
    distmmf.insert(store, rows=rows(OLD, OLD + 3))
    for base in (tmp_path / "damaged", stale):
        f = distmmf.insert(base, MATRIX[: OLD + 3, : OLD + 3])
        assert route(f) == "appended"
        assert_error_is_true(f)


@pytest.mark.parametrize("options", [{"tolerance": 0.03}, {"refine": 1}, {"order": 5, "core_size": 300}])
def test_the_first_options_hold(options):
    first = f = distmmf.factorize(MATRIX[:OLD, :OLD] * 2.0**40, appendable=True, **options)
    for start, stop in [(OLD, OLD + 10), (OLD + 10, 2500)]:
        f = distmmf.insert(f, rows=rows(start, stop) * 2.0**40)
        assert f.relative_error <= options.get("tolerance", 1.12 * first.relative_error)
        assert f.core_size <= first.core_size * (1.3 if "tolerance" in options else 1)
    assert_error_is_true(f, MATRIX * 2.0**40)


@pytest.mark.parametrize("factor", [1e12, 1e30])
def test_new_rows_that_dwarf_the_old_ones_need_the_matrix(old, factor):
    grown = MATRIX[: OLD + 2, : OLD + 2].copy()
    grown[OLD:, OLD:] *= factor
    with pytest.raises(InputError, match="dwarf"):
        distmmf.insert(old, rows=grown[OLD:])
    f = distmmf.insert(old, grown)
    assert route(f) == "searched again"
    assert np.linalg.norm(f.to_dense() - grown) < 1e-6 * factor


def test_a_core_beyond_the_sketch_needs_the_matrix():
    f = distmmf.factorize(MATRIX[:OLD, :OLD], core_size=700, appendable=True)
    with pytest.raises(InputError, match="whole grown matrix"):
        distmmf.insert(f, rows=rows(OLD, OLD + 5))
    assert_error_is_true(distmmf.insert(f, MATRIX[: OLD + 5, : OLD + 5]))


@pytest.mark.parametrize("size", [300, 2300])
def test_a_sparse_matrix_keeps_its_entries(size, tmp_path):
    graph = random_graph(size, 4)
    distmmf.factorize(graph[:-20, :-20], tmp_path / "out", order=2, appendable=True)
    distmmf.insert(tmp_path / "out", rows=graph[-20:-10, :-10].toarray())
    f = distmmf.insert(tmp_path / "out", rows=sp.coo_array(graph[-10:]))
    assert f.sketch_bytes < 30 * graph.nnz
    assert f.relative_error == pytest.approx(
        np.linalg.norm(graph.toarray() - f.to_dense()) / f.norm, rel=0.01
    )


@pytest.mark.parametrize(
    ("strip", "message"),
    [
        (rows(90, 100), "rows 90 to 99, which were already inserted"),
        (MATRIX[100:105, :100], "5 new rows need 105 columns"),
        (np.triu(rows(100, 105), 100), "not symmetric"),
        (np.where(np.arange(105) == 7, np.nan, rows(100, 105)), "nan at"),
    ],
)
def test_rows_that_do_not_fit_are_refused(strip, message):
    with pytest.raises(InputError, match=message):
        distmmf.insert(distmmf.factorize(MATRIX[:100, :100], appendable=True), rows=strip)


def test_rows_alone_need_a_sketch_which_any_insert_adds():
    f = distmmf.factorize(MATRIX[:100, :100])
    with pytest.raises(InputError, match="keeps no sketch"):
        distmmf.insert(f, rows=rows(100, 105))
    f = distmmf.insert(f, MATRIX[:100, :100])
    assert route(f) == "unchanged"
    assert_valid(distmmf.insert(f, rows=MATRIX[100, :101]), MATRIX[:101, :101], 1e-4)


def test_one_triangle_of_new_rows_is_mirrored_as_the_old_ones_were():
    f = distmmf.factorize(np.tril(MATRIX[:OLD, :OLD]), symmetrize=True, appendable=True)
    assert_error_is_true(distmmf.insert(f, rows=rows(OLD, OLD + 9, np.tril(MATRIX))))
    grown = np.tril(MATRIX[: OLD + 9, : OLD + 9])
    grown[OLD:, :OLD], grown[:OLD, OLD:] = 0, MATRIX[:OLD, OLD : OLD + 9]
    with pytest.raises(InputError, match="in its upper triangle"):
        distmmf.insert(f, grown)


def test_the_columns_of_new_rows_are_matched_by_label():
    names = [f"row {number}" for number in range(60)]
    frame = pd.DataFrame(MATRIX[:60, :60], names, names)
    old = distmmf.factorize(frame.iloc[:55, :55], appendable=True)
    f = distmmf.insert(old, rows=frame.iloc[55:, ::-1])
    assert f.labels.tolist() == names
    assert_valid(f, frame, 1e-4)
    for strip, message in [
        (frame.iloc[55:].rename(columns={"row 3": "other"}), "no column labelled 'row 3'"),
        (frame.iloc[55:].rename(index={"row 57": "row 3"}), "'row 3' .* was already inserted"),
        (frame.iloc[55:].to_numpy(), "has none"),
    ]:
        with pytest.raises(InputError, match=message):
            distmmf.insert(old, rows=strip)


def test_a_laplacian_takes_no_rows():
    f = distmmf.factorize(distmmf.laplacian(random_graph(50)), appendable=True)
    with pytest.raises(InputError, match="whole grown graph"):
        distmmf.insert(f, rows=np.zeros((1, 51)))


def test_the_command_takes_rows_once(tmp_path, run_cli):
    names = [f"row {number}" for number in range(40)]
    frame, out = pd.DataFrame(MATRIX[:40, :40], names, names), tmp_path / "out"
    frame.iloc[:35, :35].to_csv(tmp_path / "old.csv")
    frame.iloc[35:].to_csv(tmp_path / "new.csv")
    run_cli("factorize", tmp_path / "old.csv", out, "--appendable")
    assert "most novel      'row 3" in run_cli("insert", out, "--rows", tmp_path / "new.csv").stdout
    assert "already inserted" in run_cli("insert", out, "--rows", tmp_path / "new.csv", code=2).stderr
    assert_valid(distmmf.load(out), frame, 1e-4)
