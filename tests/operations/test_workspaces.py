import numpy as np
import zarr
from scipy.spatial.distance import cdist

import distmmf
from distmmf.runtime import workspace

SIZE = 100_000


def test_memory_is_used_again_only_when_its_last_view_is_gone():
    first = workspace((SIZE, 3), np.float64)
    address, view = first.ctypes.data, first[5:].T.view(np.int64)[0]
    assert address % 64 == 0
    del first
    second = workspace((SIZE, 3), np.float64)
    assert not np.may_share_memory(view, second)
    del view
    assert workspace((SIZE, 3), np.float64).ctypes.data == address


def test_ppca_of_a_kernel_reads_through_two_readers():
    points = np.random.default_rng(0).standard_normal((500, 400))
    truth = np.exp(-cdist(points, points, "sqeuclidean") / 800)
    model = distmmf.PPCA(2).fit(distmmf.kernel(points, length_scale=20))
    expected = np.linalg.eigvalsh(np.cov(truth.T, ddof=0))[:-3:-1]
    np.testing.assert_allclose(model.explained_variance_, expected, rtol=1e-4)


def test_a_covariance_of_a_covariance(tmp_path):
    table = np.random.default_rng(0).random((20, 2100))
    distmmf.convert(distmmf.covariance(distmmf.covariance(table)), tmp_path / "c.zarr")
    found = zarr.open_array(tmp_path / "c.zarr/matrix")[:]
    np.testing.assert_allclose(found, np.cov(np.cov(table.T)), atol=1e-15)
