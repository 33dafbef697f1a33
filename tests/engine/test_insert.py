import numpy as np
import pandas as pd
import pytest
import zarr

import distmmf
from tests.engine.truth import assert_same_graph, assert_valid, kernel, random_graph, write_zarr

MATRIX = kernel(1200)


def grow(path, matrix, old):
    array = zarr.open(path)
    array.resize(matrix.shape)
    array[old:], array[:old, old:] = matrix[old:], matrix[:old, old:]


def route(f):
    return f.info["append"]["route"]


@pytest.fixture
def stored(tmp_path):
    source = write_zarr(tmp_path / "in", MATRIX[:1150, :1150], (100, 100), compressors=None)
    distmmf.factorize(source, tmp_path / "out", appendable=True)
    return source, tmp_path / "out"


def test_ten_appends_keep_the_quality_and_a_true_error():
    f, routes = distmmf.factorize(MATRIX[:1100, :1100]), []
    for size in range(1110, 1201, 10):
        f = distmmf.insert(f, MATRIX[:size, :size])
        routes.append(route(f))
    assert routes.count("appended") >= 5
    assert f.relative_error < 1.04 * distmmf.factorize(MATRIX).relative_error
    assert_valid(f, MATRIX)


def test_on_a_cluster_and_again_with_nothing_new(stored, client):
    source, store = stored
    grow(source, MATRIX[:1160, :1160], 1150)
    expected = distmmf.insert(distmmf.load(store), source)
    assert_same_graph(distmmf.insert(store, source, client=client), expected)
    files = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    assert_same_graph(distmmf.insert(store, source, verify="full"), expected)
    assert files == {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


@pytest.mark.parametrize("place", [(420, 130), (1140, 30), (1120, 1120)])
def test_a_changed_old_entry_is_noticed(stored, place):
    source, store = stored
    changed = MATRIX[:1160, :1160].copy()
    changed[place] = changed[place[::-1]] = 2
    grow(source, changed, 1150)
    zarr.open(source)[place] = zarr.open(source)[place[::-1]] = 2
    f = distmmf.insert(store, source)
    assert "old entries have changed" in f.info["append"]["reason"]
    assert_same_graph(f, distmmf.factorize(changed))


def test_rewritten_chunks_with_the_same_content_are_no_change(stored, tmp_path):
    copy = write_zarr(tmp_path / "copy", MATRIX[:1152, :1152], (100, 100))
    assert route(distmmf.insert(stored[1], copy)) == "appended"


def test_a_graph_searches_again_by_itself():
    graph = random_graph(1500, 4)
    f = distmmf.insert(distmmf.factorize(graph[:1350, :1350]), graph)
    assert route(f) == "searched again"
    assert len(f.novelty) == 150
    assert f.relative_error < 1.03 * distmmf.factorize(graph).relative_error
    assert_valid(f, graph)


def test_novelty_is_the_share_that_the_core_does_not_span():
    old, grown = distmmf.factorize(MATRIX[:700, :700]), MATRIX[:705, :705].copy()
    grown[703, :703] = grown[:703, 703] = np.random.default_rng(0).standard_normal(703)
    missed = np.delete(old.transform(grown[:700, 700:]), old.core_indices, axis=0)
    expected = np.sqrt(((missed**2).sum(axis=0) + 1) / ((grown[:700, 700:] ** 2).sum(axis=0) + 1))
    np.testing.assert_allclose(distmmf.insert(old, grown).novelty, expected)
    assert expected.argmax() == 3


@pytest.mark.parametrize(
    ("options", "scale"),
    [({"tolerance": 0.05}, 1e150), ({"core_size": 1100}, 1), ({"refine": 1}, 1e-150), ({"order": 2}, 1)],
)
def test_the_original_options_hold(options, scale):
    f = distmmf.insert(distmmf.factorize(scale * MATRIX[:1195, :1195], **options), scale * MATRIX)
    assert f.relative_error <= options.get("tolerance", 1)
    assert f.core_size == options.get("core_size", f.core_size)
    assert_valid(f, scale * MATRIX)


def test_labels_grow_and_moved_ones_are_noticed():
    names = [f"row {number}" for number in range(60)]
    frame = pd.DataFrame(MATRIX[:60, :60], names, names)
    old = distmmf.factorize(frame.iloc[:59, :59], core_size=8)
    assert distmmf.insert(old, frame).labels.tolist() == names
    assert "labels" in distmmf.insert(old, frame.iloc[::-1, ::-1]).info["append"]["reason"]


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [(1155, 7, np.nan, "nan at row 1155"), (7, 1155, np.inf, "inf at row 7"), (1155, 7, 9, "not symmetric")],
)
def test_bad_new_rows_leave_the_store_as_it_was(stored, row, column, value, message):
    source, store = stored
    bad = MATRIX[:1160, :1160].copy()
    bad[row, column] = value
    grow(source, bad, 1150)
    with pytest.raises(distmmf.InputError, match=message):
        distmmf.insert(store, source)
    with pytest.raises(distmmf.InputError, match="fewer than"):
        distmmf.insert(store, MATRIX[:9, :9])
    assert distmmf.load(store).shape == (1150, 1150)


def test_one_triangle_with_nothing_new_is_unchanged_and_can_grow():
    old = distmmf.factorize(np.tril(MATRIX[:700, :700]), symmetrize=True)
    assert route(distmmf.insert(old, np.tril(MATRIX[:700, :700]))) == "unchanged"
    assert_valid(distmmf.insert(old, np.tril(MATRIX[:702, :702])), MATRIX[:702, :702])


def test_a_truncated_result_keeps_its_core():
    old = distmmf.factorize(MATRIX[:700, :700], tolerance=0.1).truncate(300)
    assert distmmf.insert(old, MATRIX[:702, :702]).core_size == 300


def test_labels_are_not_lost():
    old = distmmf.factorize(MATRIX[:3, :3], labels=list("abc"))
    with pytest.raises(distmmf.InputError, match="has none"):
        distmmf.insert(old, MATRIX[:4, :4])
