import json

import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray
from click.testing import CliRunner

from distmmf import InputError, solve
from distmmf.cli import answering, cli
from tests.mmf.random_mmf import grid_laplacian, spatial_kernel, symmetric

assert_close = np.testing.assert_allclose


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command in this process, and gives its JSON."""
    monkeypatch.chdir(tmp_path)

    def invoke(*words):
        done = CliRunner().invoke(cli, [*map(str, words), "--json"], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return invoke


def test_solve_matches_rows_by_label(run_cli, tmp_path):
    labels = list("abcdefgh")
    matrix, b = symmetric(8), pd.Series(np.arange(8) + 0.5, labels, name="load")
    pd.DataFrame(matrix, labels, labels).to_csv(tmp_path / "matrix.csv")
    b[::-1].to_csv(tmp_path / "b.csv")
    inputs = "solve", tmp_path / "matrix.csv", tmp_path / "b.csv"
    assert json.loads(run_cli(*inputs, tmp_path / "x.csv", "--shift", 1, "--json").stdout)["residual"] <= 1e-8
    x = pd.read_csv(tmp_path / "x.csv", index_col="label").load
    assert_close(x[labels], np.linalg.solve(matrix + np.eye(8), b))
    for name in ("matrix.csv", "b.csv"):
        assert "is the input" in run_cli(*inputs, tmp_path / name, "--overwrite", code=2).stderr


def test_solve_on_plain_arrays(run):
    scipy.io.mmwrite("matrix.mtx", grid_laplacian(5))
    np.save("b.npy", np.ones(25))
    run("solve", "matrix.mtx", "b.npy", "x.npy")
    assert_close(grid_laplacian(5) @ np.load("x.npy"), np.ones(25))


@pytest.mark.parametrize("top", ["", "0\n", "load\n"])
def test_the_size_settles_the_header_of_a_right_hand_side(run, tmp_path, top):
    np.save("matrix.npy", np.diag([1.0, 2, 4]))
    (tmp_path / "b.csv").write_text(top + "0\n-999\n6\n")
    run("solve", "matrix.npy", "b.csv", "x.npy")
    assert_close(np.load("x.npy").ravel(), [0, -499.5, 1.5], atol=1e-6)


@pytest.mark.parametrize("top", ["", "station,load\n"])
def test_a_column_of_node_ids_names_the_rows(run, tmp_path, top):
    (tmp_path / "g.edges").write_text("10 20\n20 30\n30 45\n")
    (tmp_path / "b.csv").write_text(top + "30,1\n10,0\n45,0\n20,5\n")
    run("solve", "g.edges", "b.csv", "x.csv", "--as", "laplacian", "--shift", 1)
    x = pd.read_csv("x.csv", index_col=0)
    shifted = np.diag([2, 3, 3, 2]) - np.eye(4, k=1) - np.eye(4, k=-1)
    assert_close(shifted @ x.loc[[10, 20, 30, 45]].to_numpy(), [[0], [5], [1], [0]], atol=1e-7)
    (tmp_path / "b.csv").write_text(top + "30,1\n10,0\n46,0\n20,5\n")
    with pytest.raises(InputError, match="lacks the label '45'"):
        run("solve", "g.edges", "b.csv", "y.csv", "--as", "laplacian", "--shift", 1)


def test_ids_may_stand_in_any_column_but_not_alone(run, tmp_path):
    (tmp_path / "g.edges").write_text("10 20\n20 30\n")
    (tmp_path / "b.csv").write_text("load,node\n2,30.0\n-2,10.0\n0,20.0\n")
    run("solve", "g.edges", "b.csv", "x.npy", "--as", "laplacian", "--shift", 1)
    assert_close(np.load("x.npy").ravel(), [-1, 0, 1], atol=1e-8)
    (tmp_path / "b.csv").write_text("node\n30\n10\n20\n")
    with pytest.raises(InputError, match="ids but no values"):
        run("solve", "g.edges", "b.csv", "y.npy", "--as", "laplacian", "--shift", 1)


@pytest.mark.parametrize("first", [0, 1])
def test_row_numbers_are_told_from_a_vector_or_asked_about(run, first):
    np.save("matrix.npy", np.diag([1.0, 2, 4]))
    table = pd.DataFrame({"node": np.array([2, 0, 1]) + first, "b": [8.0, 5.5, 6]})
    table.to_csv("named.csv", index=False)
    table.rename(columns={"node": "a"}).to_csv("unclear.csv", index=False)
    with pytest.raises(InputError, match="--ids or --no-ids"):
        run("solve", "matrix.npy", "unclear.csv", "x.npy")
    for words in (["named.csv"], ["unclear.csv", "--ids"]):
        run("solve", "matrix.npy", *words, "x.npy", "--overwrite")
        assert_close(np.load("x.npy").ravel(), [5.5, 3, 2])
    run("solve", "matrix.npy", "unclear.csv", "y.npy", "--no-ids")
    assert_close(np.load("y.npy"), table.to_numpy() / [[1], [2], [4]], atol=1e-9)


def test_eigenpairs_logdet_and_multiply(run):
    labels, matrix = list("abcdefgh"), symmetric(8)
    pd.DataFrame(matrix, labels, labels).to_csv("matrix.csv")
    values = np.linalg.eigvalsh(matrix)[:-4:-1]
    assert_close(
        run("eigenpairs", "matrix.csv", "v.csv", "--count", 3, "--values", "l.csv")["values"], values
    )
    assert_close(pd.read_csv("l.csv").value, values)
    vectors = pd.read_csv("v.csv", index_col=0)
    assert list(vectors.index) == labels
    run("multiply", "matrix.csv", "v.csv", "y.parquet")
    assert_close(pd.read_parquet("y.parquet").loc[labels], vectors * values, atol=1e-12)
    run("eigenpairs", "matrix.csv", "v.nc", "-k", 3, "--coordinates")
    assert_close(xarray.load_dataset("v.nc").coordinate, vectors * np.sqrt(values), atol=1e-12)
    assert_close(
        run("logdet", "matrix.csv", "--shift", 2)["value"], np.linalg.slogdet(matrix + 2 * np.eye(8))[1]
    )


def test_a_large_command_resumes_from_beside_its_output(large, interrupt, run, monkeypatch, tmp_path):
    monkeypatch.setattr(answering, "SMALL_INPUT_BYTES", 0)
    np.save("matrix.npy", spatial_kernel(300))
    np.save("b.npy", np.ones(300))
    unbroken, words = run("solve", "matrix.npy", "b.npy", "x.npy"), ["solve", "matrix.npy", "b.npy", "y.npy"]
    interrupt(lambda: cli.main(words, standalone_mode=False), unbroken["passes"] - 1)
    assert run(*words)["passes"] == 2
    assert_close(np.load("y.npy"), np.load("x.npy"))
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["b.npy", "matrix.npy", "x.npy", "y.npy"]


def test_a_large_determinant_resumes_from_the_current_folder(large, interrupt, run, monkeypatch, tmp_path):
    monkeypatch.setattr(answering, "SMALL_INPUT_BYTES", 0)
    np.save("matrix.npy", spatial_kernel(300))
    words = ["logdet", "matrix.npy", "--standard-error", "3"]
    unbroken = run(*words)
    interrupt(lambda: cli.main(words, standalone_mode=False), unbroken["passes"])
    resumed = run(*words)
    assert (resumed["value"], resumed["passes"]) == (pytest.approx(unbroken["value"]), 1)
    assert [path.name for path in tmp_path.iterdir()] == ["matrix.npy"]


@pytest.mark.parametrize(
    "labels",
    [range(10, 18), np.arange(8) / 2 + 400, ["-x", "=y", *"abcdef"], [f"2001 {n}" for n in range(8)]],
)
def test_a_solution_is_read_back_by_its_labels(run, labels):
    matrix, b = symmetric(8) + 9 * np.eye(8), np.sin(np.arange(8))
    pd.DataFrame(matrix, labels, labels).to_csv("matrix.csv")
    pd.Series(b, labels, name="b").rename_axis("label")[::-1].to_csv("b.csv")
    run("solve", "matrix.csv", "b.csv", "x.csv")
    run("multiply", "matrix.csv", "x.csv", "back.npy")
    assert_close(np.load("back.npy").ravel(), b, atol=1e-7)


def test_dates_match_their_text(tmp_path):
    dates = pd.date_range("2020-01-01", periods=3)
    matrix, b = pd.DataFrame(np.diag([1.0, 2, 4]), dates, dates), pd.Series([4.0, 8, 4], dates)[::-1]
    matrix.to_csv(tmp_path / "matrix.csv")
    assert_close(solve(tmp_path / "matrix.csv", b).x, [4, 4, 1])
    assert_close(solve(matrix, b.set_axis(b.index.strftime("%Y-%m-%d"))).x, [4, 4, 1])


def test_a_rising_first_column_that_is_no_label_is_asked_about(run):
    np.save("matrix.npy", 2 * np.eye(8))
    pd.DataFrame({"dose": np.arange(10, 18), "b": np.sin(np.arange(8))}).to_csv("b.csv", index=False)
    with pytest.raises(InputError, match="--ids or --no-ids"):
        run("solve", "matrix.npy", "b.csv", "x.npy")
    run("solve", "matrix.npy", "b.csv", "x.npy", "--no-ids")
    assert_close(np.load("x.npy")[:, 0], np.arange(10, 18) / 2)
