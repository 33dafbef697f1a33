import numpy as np
import pytest

from distmmf.kernels.apply.rotate import rotate_rows, unrotate_rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", [2, 3, 4, 5, 8, 13, 32])
@pytest.mark.parametrize("width", [0, 1, 3, 8, 17, 64, 100])
def test_rotations_equal_the_dense_product(dtype, order, width):
    rng = np.random.default_rng(order)
    rows, levels = 40, 30
    tuples = np.full((levels, order), -1)
    rotations = np.tile(np.eye(order), (levels, 1, 1))
    dense = np.eye(rows)
    for level in range(levels):
        size = rng.integers(1, order + 1) if level % 2 else order
        members = tuples[level, :size] = rng.choice(rows, size, replace=False)
        rotations[level, :size, :size] = np.linalg.qr(rng.normal(size=(size, size)))[0]
        dense[members] = rotations[level, :size, :size] @ dense[members]

    for apply, expected in ((rotate_rows, dense), (unrotate_rows, dense.T)):
        fenced = rng.normal(size=(rows + 2, width)).astype(dtype)
        before = fenced.copy()
        apply(fenced[1:-1], tuples, rotations.astype(dtype))
        np.testing.assert_allclose(fenced[1:-1], expected @ before[1:-1], atol=100 * np.finfo(dtype).eps)
        np.testing.assert_array_equal(fenced[[0, -1]], before[[0, -1]])
