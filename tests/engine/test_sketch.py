"""The path of every large job, on small matrices."""

import numpy as np
import pytest
import scipy.sparse as sp

from distmmf.jobs.job import run_job
from distmmf.mmf.engine.estimates import branch_blocks, unrotated_branch_blocks
from distmmf.mmf.engine.insertion import insert_rows
from distmmf.mmf.engine.measure import measure
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.random_matrix import HELD_OUT, SEARCHED, random_rows
from distmmf.mmf.engine.search import SearchRule
from distmmf.mmf.engine.sketch import deflated, extended, sketch_matrix
from distmmf.mmf.engine.sketched import sketched
from distmmf.mmf.result.probes import probe_vectors
from distmmf.sources import open_matrix, open_table
from tests.engine.truth import indefinite, kernel, random_graph, write_zarr


def in_job(body):
    return run_job(body, input_bytes=0)


def assert_sketch_of(sketch, matrix):
    survey, off_diagonal = sketch.survey, np.square(matrix - np.diag(matrix.diagonal()))
    np.testing.assert_allclose(sketch.to_array(), matrix @ random_rows(3, slice(0, len(matrix))), atol=1e-10)
    np.testing.assert_allclose(survey.squares, np.square(matrix).sum(axis=1))
    np.testing.assert_allclose(survey.products, matrix @ probe_vectors(len(matrix)), atol=1e-10)
    np.testing.assert_array_equal(survey.diagonal, matrix.diagonal())
    np.testing.assert_array_equal(survey.strengths, -np.sort(-off_diagonal)[:, :8])
    linked = np.take_along_axis(off_diagonal, survey.neighbours, 1)
    np.testing.assert_array_equal(linked[survey.strengths > 0], survey.strengths[survey.strengths > 0])


def test_either_part_of_the_random_matrix_keeps_lengths_and_is_drawn_by_row():
    random, x = random_rows(7, slice(0, 5000)), np.random.default_rng(0).random((5000, 1)) - 0.3
    for part in (SEARCHED, HELD_OUT):
        assert np.linalg.norm(random[:, part].T @ x) == pytest.approx(np.linalg.norm(x), rel=0.2)
    assert not (random[[4000, 17]] != random_rows(7, np.array([4000, 17]))).nnz
    # Stored sketches depend on these.
    assert random_rows(0, slice(0, 1)).indices.tolist() == [57, 341, 566, 789, 1048]


@pytest.mark.parametrize("chunks", [(256, 256), (300, 170), (7, 1100)])
def test_sketch_is_the_product_whatever_the_chunks(tmp_path, chunks):
    source = open_matrix(write_zarr(tmp_path / "in", matrix := indefinite(1100), chunks, compressors=None))
    assert_sketch_of(in_job(lambda job: sketch_matrix(source, job, 3)), matrix)


def test_sketch_of_a_sparse_matrix():
    matrix = random_graph(700) + sp.eye_array(700)
    assert_sketch_of(in_job(lambda job: sketch_matrix(open_matrix(matrix), job, 3)), matrix.toarray())


@pytest.mark.parametrize(("old", "in_memory"), [(5, False), (1090, False), (1090, True)])
def test_new_rows_update_the_sketch_exactly(old, in_memory):
    matrix = indefinite(1100)

    def grown(job):
        first = sketch_matrix(open_matrix(matrix[:old, :old]), job, 3)
        return extended(first, open_table(matrix[old:]), job, in_memory)

    assert_sketch_of(in_job(grown), matrix)


def test_deflating_the_sketch_is_sketching_the_deflated_matrix():
    matrix = kernel(600)
    values, vectors = (part[..., -5:] for part in np.linalg.eigh(matrix))
    rest = matrix - vectors * values @ vectors.T
    sketch = in_job(lambda job: deflated(sketch_matrix(open_matrix(matrix), job, 3), vectors, values, job))
    np.testing.assert_allclose(sketch.to_array(), rest @ random_rows(3, slice(0, 600)), atol=1e-10)
    np.testing.assert_allclose(sketch.survey.products, rest @ probe_vectors(600), atol=1e-10)
    np.testing.assert_allclose(sketch.survey.squares, np.square(rest).sum(axis=1), rtol=0.2)


def test_a_branch_is_exact_inside_and_unbiased_outside():
    rows, random = indefinite(3000)[:256], random_rows(0, slice(0, 3000))[:, SEARCHED].toarray()
    block, gram = branch_blocks(rows[:, :256] @ random[:256], random[:256])
    np.testing.assert_allclose(block, rows[:, :256], atol=1e-9)
    np.testing.assert_allclose(gram, block @ block, atol=1e-8)
    assert branch_blocks(rows @ random, random[:256])[1].trace() == pytest.approx(
        np.square(rows).sum(), rel=0.01
    )
    from_sparse_rows = unrotated_branch_blocks(rows @ random, 0, np.arange(256))
    np.testing.assert_allclose(from_sparse_rows, branch_blocks(rows @ random, random[:256]), atol=1e-8)


@pytest.fixture(scope="module")
def from_the_sketch_alone():
    source, rule = open_matrix(kernel(1500)), SearchRule(4, 1, np.empty((0, 4), int))
    return in_job(lambda job: insert_rows(sketched(sketch_matrix(source, job, 0)), rule, job, Options()))


def test_the_sketch_alone_gives_a_factorization_and_its_error(from_the_sketch_alone):
    f, matrix = from_the_sketch_alone, kernel(1500)
    error = np.linalg.norm(matrix - f.to_dense()) / np.linalg.norm(matrix)
    assert abs(f.relative_error - error) < 3 * f.info["standard_error"] < 0.1 * error


def first_row(columns, rotated):
    return {"row": rotated[0].copy()}


@pytest.mark.parametrize(("dtype", "accuracy"), [("f8", 1e-12), ("f4", 1e-6)])
@pytest.mark.parametrize("is_triangle", [False, True])
def test_measuring_is_exact(from_the_sketch_alone, dtype, accuracy, is_triangle):
    f, matrix = from_the_sketch_alone, kernel(1500).astype(dtype)
    source = open_matrix(np.tril(matrix) if is_triangle else matrix)
    options = {"expected_error": 0.01} if is_triangle else {"hook": first_row}
    found = in_job(lambda job: measure(source, f.tuples, f.rotations, job, **options))
    basis = np.eye(1500)
    for members, rotation in zip(f.tuples, f.rotations, strict=True):
        members = members[members >= 0]
        basis[members] = rotation[: len(members), : len(members)] @ basis[members]
    rotated, core = basis @ matrix @ basis.T, np.ix_(f.core_indices, f.core_indices)
    atol = accuracy * np.linalg.norm(matrix)
    np.testing.assert_allclose(found.diagonal, rotated.diagonal()[f.tuples[:, 0]], atol=atol)
    np.testing.assert_allclose(found.block, rotated[core], atol=atol)
    if not is_triangle:
        hooked = np.concatenate([part["row"] for part in found.hooked])
        np.testing.assert_allclose(hooked, basis[0] @ matrix, atol=atol)
    np.fill_diagonal(rotated, 0)
    rotated[core] = 0
    assert found.squared_error == pytest.approx(np.square(rotated).sum(), rel=100 * accuracy)
