import numpy as np
import pytest
import scipy.sparse

from distmmf.linalg.low_rank import nystrom
from tests.answers.matrices import with_spectrum


def approximate(matrix, rank, dtype=np.float64):
    random = np.random.default_rng(1).normal(size=(len(matrix), 64))
    return nystrom((matrix @ random).astype(dtype), scipy.sparse.csr_array(random), rank)


@pytest.mark.parametrize(("dtype", "accuracy"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("values", [[], [5, 3, 0.01], [5, -3, 0.01], [-5, -3]])
def test_a_matrix_of_low_rank_is_recovered(values, dtype, accuracy):
    matrix = with_spectrum(np.r_[values, np.zeros(200)])
    found = approximate(matrix, 20, dtype)
    np.testing.assert_allclose(found.values, values, atol=accuracy)
    np.testing.assert_allclose(found.vectors.T @ found.vectors, np.eye(len(values)), atol=accuracy)
    np.testing.assert_allclose((found.vectors * found.values) @ found.vectors.T, matrix, atol=accuracy)


@pytest.mark.parametrize("is_definite", [True, False])
def test_the_error_is_near_the_least_of_its_rank(is_definite):
    spectrum = np.arange(1, 301.0) ** -2 * (1 if is_definite else (-1) ** np.arange(300))
    matrix = with_spectrum(spectrum)
    found = approximate(matrix, 10)
    remainder = matrix - (found.vectors * found.values) @ found.vectors.T
    assert np.linalg.norm(remainder) < 1.5 * np.linalg.norm(spectrum[10:])
    assert not is_definite or np.linalg.eigvalsh(remainder)[0] > -1e-12
