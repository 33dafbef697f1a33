import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

import distmmf
from distmmf.linalg import products
from tests.answers.matrices import dense, points

assert_close = np.testing.assert_allclose


def sources(folder):
    table = np.float32(points(701, 333))
    stored = zarr.create_array(folder / "table.zarr", data=table, chunks=(100, 300))
    kernel = distmmf.kernel(points(1030, 3), dtype="float32")
    sparse = scipy.sparse.random_array((701, 333), density=0.02, rng=0, format="csr")
    yield from [(table, table), (table.T, table.T), (stored, table), (sparse, sparse)]
    yield kernel, kernel.read(slice(None), slice(None))
    yield distmmf.covariance(points(9, 333)), np.cov(points(9, 333).T)


@pytest.mark.parametrize(("columns", "on_workers"), [(1, False), (5, True), (70, False), (130, False)])
def test_every_route_sums_in_float64(large, client, tmp_path, columns, on_workers):
    for source, matrix in sources(tmp_path):
        x = np.random.default_rng(0).normal(size=(matrix.shape[1], columns)).squeeze()
        found = distmmf.multiply(source, x, client=client if on_workers else None)
        assert_close(found, dense(matrix) @ x, atol=1e-11)


def test_a_regression_predicts_at_labelled_points():
    table = pd.DataFrame(points(50, 2), [f"p{i}" for i in range(50)])
    y, options = np.sin(3 * table[0]), {"kind": "matern", "length_scale": 0.5}
    weights = distmmf.solve(distmmf.kernel(table, **options), y[::-1])
    predicted = distmmf.multiply(distmmf.kernel(table, new_points=table[40:], **options), weights)
    pd.testing.assert_series_equal(predicted, y[40:], check_index_type=False)


def test_finished_strips_are_not_multiplied_again(large, monkeypatch, tmp_path):
    table, x, multiply, seen = points(800, 30), np.ones(30), products._multiply_strip, []

    def stop_once(span, *shared):
        seen.append(span.start)
        if seen.count(600) == 1 and span.start == 600:
            raise KeyboardInterrupt
        return multiply(span, *shared)

    monkeypatch.setattr(products, "_multiply_strip", stop_once)
    with pytest.raises(KeyboardInterrupt):
        distmmf.multiply(table, x, scratch=tmp_path)
    assert_close(distmmf.multiply(table, x, scratch=tmp_path), table @ x)
    assert sorted(seen) == [0, 200, 400, 600, 600]
