import numpy as np
import pytest

import distmmf
from distmmf.compression.entries import CompressedSource
from tests.answers.matrices import smooth_kernel
from tests.mmf.random_mmf import spatial_kernel


@pytest.mark.parametrize("kernel", [spatial_kernel, smooth_kernel])
def test_a_compressed_matrix_answers_by_its_products_alone(large, monkeypatch, kernel):
    compressed, b = distmmf.compress(kernel(400), tolerance=0.003), np.ones(400)
    matrix = compressed.to_dense()
    spectrum = np.linalg.eigvalsh(matrix)
    monkeypatch.setattr(CompressedSource, "read", None)
    np.testing.assert_allclose(distmmf.eigenpairs(compressed, 3).values, spectrum[:-4:-1])

    definite, indefinite = 0.02 - spectrum[0], -spectrum[:2].mean()
    found = distmmf.logdet(compressed, definite)
    assert abs(found.value - np.log(spectrum + definite).sum()) < 4 * found.standard_error
    with pytest.raises(distmmf.InputError, match="not positive definite"):
        distmmf.logdet(compressed, indefinite)
    for shift in (definite, indefinite):
        x = distmmf.solve(compressed, b, shift).x
        assert np.linalg.norm(matrix @ x + shift * x - b) <= 1e-8 * np.linalg.norm(b)


def test_a_compressed_matrix_is_solved_through_its_couplings(large):
    compressed = distmmf.compress(spatial_kernel(600), tolerance=1e-3)
    solution = distmmf.solve(compressed, np.random.default_rng(0).normal(size=(600, 30)), 0.01)
    assert solution.method == "coupled MMF"
    assert solution.steps <= 8
