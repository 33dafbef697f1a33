import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import laplacian as scipy_laplacian

import distmmf
from distmmf import InputError
from distmmf.sources import ensure_symmetric, open_matrix
from distmmf.sources.symmetry import mending_of
from tests.sources.reading import in_job, whole

pytestmark = pytest.mark.parametrize("wrap", [np.array, sp.csr_array])
VALUES = 1 + np.random.default_rng(0).random((90, 90))
MATRIX = VALUES + VALUES.T


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr("distmmf.sources.symmetry.PANEL_WIDTH", 32)


def mended(matrix, symmetrize):
    def body(job):
        source = ensure_symmetric(open_matrix(matrix).prepare(job), job, symmetrize)
        np.testing.assert_array_equal(source.read(slice(7, 80), slice(40, 55)), whole(source)[7:80, 40:55])
        return whole(source), mending_of(source)

    return in_job(body)


def stray_entry(lower):
    lower[3, 70] = 500


def faint_noise(lower):
    lower += np.triu(VALUES, 1) * 1e-9


def whole_diagonal_blocks(lower):
    lower[:45, :45], lower[45:, 45:] = MATRIX[:45, :45], MATRIX[45:, 45:]


@pytest.mark.parametrize("spoil", [stray_entry, faint_noise, whole_diagonal_blocks])
@pytest.mark.parametrize("triangle", ["lower", "upper"])
def test_a_nearly_empty_triangle_is_refused_and_the_advice_is_right(wrap, spoil, triangle):
    lower = np.tril(MATRIX)
    spoil(lower)
    given = lower if triangle == "lower" else lower.T
    with pytest.raises(InputError, match=f"--symmetrize-by {triangle} "):
        mended(wrap(given), True)
    matrix, mending = mended(wrap(given), triangle)
    np.testing.assert_array_equal(matrix, MATRIX)
    assert mending == triangle
    np.testing.assert_array_equal(mended(wrap(given), "average")[0], (given + given.T) / 2)


def test_the_choice_is_reported_and_an_empty_triangle_is_never_mirrored(wrap):
    assert [mended(wrap(given), True)[1] for given in (MATRIX, VALUES, np.triu(MATRIX))] == [
        None,
        "average",
        "upper",
    ]
    with pytest.raises(InputError, match=r"lower triangle .* is empty"):
        mended(wrap(np.triu(MATRIX)), "lower")


def test_a_directed_graph_has_one_laplacian(wrap):
    weights = VALUES * (np.random.default_rng(1).random(VALUES.shape) < 0.3)
    directions = np.maximum((weights > 0).astype(int) + (weights.T > 0), 1)
    source = distmmf.laplacian(wrap(weights), symmetrize=True)
    found = in_job(lambda job: whole(source.prepare(job)))
    np.testing.assert_allclose(found, scipy_laplacian((weights + weights.T) / directions), atol=1e-12)
    one_way = distmmf.laplacian(wrap(np.triu(MATRIX)))
    np.testing.assert_allclose(in_job(lambda job: whole(one_way.prepare(job))), scipy_laplacian(MATRIX))
