import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from scipy.spatial.distance import cdist
from sklearn.decomposition import KernelPCA

import distmmf
from distmmf import InputError, NotAccurateEnoughError
from tests.answers.matrices import dense, points, random_graph, with_spectrum
from tests.mmf.random_mmf import grid_laplacian, spatial_kernel

assert_close = np.testing.assert_allclose


def assert_are_eigenpairs(found, matrix, values):
    scale, vectors = np.abs(values).max() or 1, np.asarray(found.vectors)
    assert_close(found.values / scale, values / scale, atol=1e-9)
    assert_close(vectors.T @ vectors, np.eye(len(values)), atol=1e-10)
    residuals = np.linalg.norm((matrix @ vectors - vectors * found.values) / scale, axis=0)
    assert_close(found.residuals / scale, residuals, atol=1e-11)
    assert residuals.max() <= 1e-6


@pytest.mark.parametrize(
    "spectrum",
    [
        np.arange(1.0, 531) ** -1.5,
        np.r_[3, 3, 3, 2, -50, -40, np.linspace(-1, 1, 524)],
        np.r_[2, 1, np.zeros(528)],
        -np.arange(1.0, 531),
        np.zeros(530),
        1e150 * 0.8 ** np.arange(530),
        1e-150 * 0.8 ** np.arange(530),
    ],
)
def test_the_largest_of_any_spectrum(large, spectrum):
    matrix = with_spectrum(spectrum)
    assert_are_eigenpairs(distmmf.eigenpairs(matrix, 4), matrix, np.sort(spectrum)[:-5:-1])


def test_the_sketch_saves_passes(large, monkeypatch):
    matrix = spatial_kernel(600)
    with_sketch = distmmf.eigenpairs(matrix).passes
    monkeypatch.setattr(distmmf.answers.eigenvectors, "_SKETCH_COLUMNS", 600)
    assert with_sketch < distmmf.eigenpairs(matrix).passes


def test_signs_do_not_depend_on_chunks_workers_or_seeds(large, client, tmp_path):
    """On a line, every other eigenvector has two largest entries of opposite sign."""
    line = np.linspace(0, 1, 530)
    matrix = np.float32(np.exp(-abs(line - line[:, None])))
    found = distmmf.eigenpairs(matrix, 4)
    assert_are_eigenpairs(found, matrix, np.linalg.eigvalsh(dense(matrix))[:-5:-1])
    for seed, chunks in enumerate([(128, 128), (32, 530), (530, 64)]):
        stored = zarr.create_array(tmp_path / f"{seed}.zarr", data=matrix, chunks=chunks)
        again = distmmf.eigenpairs(stored, 4, seed=seed + 1, client=None if seed else client)
        assert_close(again.vectors, found.vectors, atol=1e-6)


@pytest.mark.parametrize("has_factor", [True, False])
@pytest.mark.parametrize("normalized", [True, False])
def test_a_laplacian_gives_its_smallest(monkeypatch, has_factor, normalized):
    if not has_factor:
        monkeypatch.setattr(distmmf.answers.ladder, "LARGEST_FACTOR_BYTES", 0)
    graph = scipy.sparse.block_diag([abs(grid_laplacian(18)), random_graph(200, 12)])
    source = distmmf.laplacian(graph, normalized)
    matrix = scipy.sparse.csgraph.laplacian(graph, normed=normalized).toarray()
    spectrum = np.linalg.eigvalsh(matrix)
    assert_are_eigenpairs(distmmf.eigenpairs(source, 5), matrix, spectrum[:5])
    assert_are_eigenpairs(distmmf.eigenpairs(source, 2, smallest=False), matrix, spectrum[:-3:-1])
    assert_close(distmmf.eigenpairs(source, 2).values, 0, atol=1e-11)


@pytest.mark.parametrize("form", [scipy.sparse.csr_array, dense])
def test_the_smallest_of_an_indefinite_matrix(form):
    matrix = grid_laplacian(15) - scipy.sparse.diags_array(np.r_[60.0, np.zeros(224)])
    found = distmmf.eigenpairs(form(matrix), 3, smallest=True)
    assert_are_eigenpairs(found, matrix, np.linalg.eigvalsh(dense(matrix))[:3])


@pytest.mark.parametrize("kind", ["rbf", "linear"])
def test_centring_gives_kernel_pca(large, kind):
    table = pd.DataFrame(points(530, 5) * [5, 4, 3, 2, 1], [f"p{i}" for i in range(530)])
    source = distmmf.kernel(table, kind)
    found = distmmf.eigenpairs(source, 3, center=True)
    reference = KernelPCA(3, kernel="precomputed", eigen_solver="dense")
    expected = reference.fit_transform(source.read(slice(None), slice(None)))
    assert_close(found.values, reference.eigenvalues_, rtol=1e-9)
    assert_close(abs(found.coordinates.loc[table.index]), abs(expected), atol=1e-5)


def test_principal_coordinates_recover_the_points(large):
    distances = cdist(points(530, 3), points(530, 3))
    found = distmmf.eigenpairs(distances, 3, distances=True).coordinates
    assert_close(cdist(found, found), distances, atol=1e-6)
    for wrong, complaint in (
        (np.exp(-distances), "zero on the diagonal"),
        (random_graph(99, 4), "is sparse"),
    ):
        with pytest.raises(InputError, match=complaint):
            distmmf.eigenpairs(wrong, 2, distances=True)


def test_it_says_what_it_reached():
    with pytest.raises(NotAccurateEnoughError, match=r"came down to 0\.\d+ in 2 passes"):
        distmmf.eigenpairs(with_spectrum(np.linspace(1, 2, 300)), max_passes=2)
    with pytest.raises(InputError, match="1 to 3"):
        distmmf.eigenpairs(np.eye(3), 4)


def test_it_resumes(large, interrupt, tmp_path):
    matrix = spatial_kernel(530)
    unbroken = distmmf.eigenpairs(matrix)
    interrupt(lambda: distmmf.eigenpairs(matrix, scratch=tmp_path), unbroken.passes)
    resumed = distmmf.eigenpairs(matrix, scratch=tmp_path)
    assert resumed.passes <= 2
    assert_close(resumed[1], unbroken[1], atol=1e-12)


@pytest.mark.parametrize(
    "matrix",
    [
        lambda: random_graph(400, 8),
        lambda: -grid_laplacian(20),
        lambda: scipy.sparse.block_diag([[[0, 1], [1, 0]]] * 30 + [grid_laplacian(15) / 9]),
        lambda: scipy.sparse.diags_array(np.r_[1e6, 1e3, -1e5, np.linspace(0, 1, 300)]),
        lambda: scipy.sparse.eye_array(50),
    ],
)
def test_both_ends_of_a_sparse_spectrum(matrix):
    matrix, spectrum = matrix(), np.linalg.eigvalsh(dense(matrix()))
    assert_are_eigenpairs(distmmf.eigenpairs(matrix, 5), matrix, spectrum[:-6:-1])
    assert_are_eigenpairs(distmmf.eigenpairs(matrix, 5, smallest=True), matrix, spectrum[:5])
