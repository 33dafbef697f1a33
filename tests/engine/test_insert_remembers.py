"""An insert makes its matrix as the first run did."""

import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import distmmf
from tests.engine.truth import kernel

GRAPH = nx.barabasi_albert_graph(80, 3, seed=0)
LAPLACIAN = nx.normalized_laplacian_matrix(GRAPH, range(80)).toarray()
POINTS = np.random.default_rng(0).random((80, 3))
MATRIX = kernel(80)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_is_of(f, matrix):
    assert np.linalg.norm(f.to_dense() - matrix) / np.linalg.norm(matrix) == pytest.approx(
        f.relative_error, rel=0.02
    )


def test_the_command_reuses_the_derivation_and_refuses_another(run_cli):
    nx.write_edgelist(GRAPH.subgraph(range(70)), "g.edges", data=False)
    run_cli("factorize", "g.edges", "f.zarr", "--as", "normalized-laplacian")
    nx.write_edgelist(GRAPH, "g.edges", data=False)
    run_cli("insert", "f.zarr", "g.edges", "--as", "laplacian", code=2)
    with pytest.raises(distmmf.InputError, match=r"laplacian\(input, normalized=True\)"):
        distmmf.insert("f.zarr", distmmf.open_matrix("g.edges"))
    assert distmmf.load("f.zarr").shape == (70, 70)
    run_cli("insert", "f.zarr", "g.edges")
    assert_is_of(distmmf.load("f.zarr"), LAPLACIAN)


def test_reading_options_and_a_kernels_parameters_are_reused_again_and_again():
    table, expected = (
        pd.DataFrame(POINTS, columns=list("xyz")),
        np.exp(-cdist(POINTS[:, :2], POINTS[:, :2]) / 0.3),
    )
    table[:60].to_csv("p.csv", index=False)
    points = distmmf.open_table("p.csv", drop="z")
    f = distmmf.factorize(
        distmmf.kernel(points, "matern", nu=0.5, length_scale=np.float64(0.3), dtype=np.float64)
    )
    for size in (70, 80):
        table[:size].to_csv("p.csv", index=False)
        with pytest.raises(distmmf.InputError, match="old entries differ"):
            distmmf.insert(f, "p.csv", drop="y")
        f = distmmf.insert(f, "p.csv")
    assert_is_of(f, expected)


def test_a_derived_matrix_may_be_given_as_its_entries():
    f = distmmf.factorize(distmmf.kernel(POINTS[:70], "linear"), core_size=2)
    assert_is_of(distmmf.insert(f, POINTS @ POINTS.T), POINTS @ POINTS.T)
    assert_is_of(distmmf.insert(f, POINTS), POINTS @ POINTS.T)


def test_a_result_without_a_recipe_is_guarded_by_its_name():
    f = distmmf.factorize(distmmf.laplacian(GRAPH.subgraph(range(70)), normalized=True))
    f = f.replace(info={name: value for name, value in f.info.items() if name != "recipe"})
    with pytest.raises(distmmf.InputError, match="Repeat the --as"):
        distmmf.insert(f, GRAPH)
    assert_is_of(distmmf.insert(f, distmmf.laplacian(GRAPH, normalized=True)), LAPLACIAN)


def test_a_mirrored_triangle_stays_mirrored():
    f, stray = distmmf.factorize(np.tril(MATRIX[:70, :70]), symmetrize=True), np.tril(MATRIX)
    stray[3, 75] = 7
    assert_is_of(distmmf.insert(f, stray), MATRIX)


def test_no_location_is_stored_with_the_recipe():
    import fsspec

    with fsspec.open("memory://secret/labels.txt", "w") as file:
        file.write("\n".join(f"row {row}" for row in range(80)))
    f = distmmf.factorize(MATRIX, labels="memory://secret/labels.txt")
    assert f.labels[0] == "row 0"
    assert "secret" not in json.dumps(f.info["recipe"])


def test_the_greatest_error_holds_until_another_is_given():
    noise, grown = 5 * np.random.default_rng(0).standard_normal((40, 40)), MATRIX.copy()
    grown[40:, 40:] += noise + noise.T
    distmmf.factorize(MATRIX[:38, :38], "f.zarr", core_size=16, max_error=0.2)
    distmmf.insert("f.zarr", MATRIX[:40, :40])
    with pytest.raises(distmmf.NotAccurateEnoughError):
        distmmf.insert("f.zarr", grown)
    assert distmmf.load("f.zarr").shape == (40, 40)
    assert distmmf.insert("f.zarr", grown, max_error=0.9).info["max_error"] == 0.9
