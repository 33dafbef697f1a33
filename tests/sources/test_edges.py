import networkx as nx
import numpy as np
import pandas as pd
import pytest

import distmmf
from distmmf import InputError, open_matrix
from tests.sources.reading import whole

EDGES = [(10, 2), (2, 7), (7, 10), (7, 33), (33, 33), (2, 10), (2, 7), (33, 10)]
ADJACENCY = nx.to_numpy_array(nx.Graph(EDGES), [2, 7, 10, 33])


@pytest.mark.parametrize(
    ("top", "line"),
    [
        ("", "{} {}"),
        ("# Nodes: 4\r\n# FromNodeId\tToNodeId\r\n", "{}\t{}\r"),
        ("source,target\n", "{},{}"),
        ("My graph\n\ngene_a;gene_b\n", "{};{}"),
        ("", "{}.0 {}.0 {{}}"),
    ],
)
def test_edge_lists(saved, top, line):
    path = saved(top + "".join(line.format(*edge) + "\n" for edge in EDGES), "graph.txt")
    graph = open_matrix(path, format="edges")
    assert graph.is_sparse
    assert graph.row_labels.tolist() == [2, 7, 10, 33]
    np.testing.assert_array_equal(whole(graph), ADJACENCY)
    np.testing.assert_array_equal(whole(distmmf.laplacian(path)), np.diag(ADJACENCY.sum(1)) - ADJACENCY)


def test_weighted_edges_between_names(saved):
    graph = open_matrix(saved(",from,to,kind,weight\n0,b,a,x,1.5\n1,a,b,x,1.5\n2,c,a,y,1\n3,c,a,y,2\n"))
    assert graph.row_labels.tolist() == ["a", "b", "c"]
    assert whole(graph).tolist() == [[0, 1.5, 3], [1.5, 0, 0], [3, 0, 0]]


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("weight,source,target\n5,1,2\n7,2,3\n", None, {}),
        (",0,1,2\n0,1,2,5\n1,2,3,7\n", None, {"format": "edges"}),
        ("1 2 {'weight': 5}\n2 3 {'weight': 7.0}\n", None, {}),
        ("from,to,n\n#a,#b,5\n#b,x,7\n", None, {}),
        ("0,1,2\n1,2,5\n2,3,7\n", "--header", {"header": True}),
        ("3 3 2\n1 2 5\n2 3 7\n", "--header", {"header": True}),
        ("3 2\n0 1 5\n1 2 7\n", "--skip-line 1", {"skip_lines": 1}),
        ("# source target time\n1 2 5\n2 3 7\n", "--variable", {"variable": "time"}),
        ("% asym positive\n1 2  5 9\n2 3  7 8\n" + "3 3  0 7\n" * 9, "--variable", {"variable": "2"}),
        ("from,to,time\n1,2,5\n2,3,7\n", "--variable", {"variable": "time"}),
        ("id,from,to,n\n8,1,2,5\n9,2,3,7\n", "--drop", {"drop": "id"}),
    ],
)
def test_the_columns_of_an_edge_list(saved, text, message, options):
    if message:
        with pytest.raises(InputError, match=message):
            distmmf.laplacian(saved(text))
    assert whole(distmmf.laplacian(saved(text), **options)).tolist() == [[5, -5, 0], [-5, 12, -7], [0, -7, 7]]


@pytest.mark.parametrize(
    ("text", "advice", "options"),
    [
        ("4 4\n0 1\n1 2\n2 3\n3 0\n", "--header", {"header": True}),
        ("a binds b\nb binds c\nc binds d\nd binds a\n", "--nodes", {"nodes": (0, 2), "drop": 1}),
    ],
)
def test_a_ring_of_four_gains_no_node(saved, text, advice, options):
    with pytest.raises(InputError, match=advice):
        distmmf.laplacian(saved(text))
    assert whole(distmmf.laplacian(saved(text), **options)).diagonal().tolist() == [2] * 4


@pytest.mark.parametrize("write", [pd.DataFrame.to_csv, pd.DataFrame.to_parquet])
def test_edges_in_many_files(tmp_path, write):
    frame = pd.DataFrame(EDGES, columns=["u", "v"])
    for top in (0, 5):
        write(frame[top : top + 5], tmp_path / f"part-{top}.{write.__name__[3:]}", index=False)
    np.testing.assert_array_equal(whole(distmmf.laplacian(tmp_path)), np.diag(ADJACENCY.sum(1)) - ADJACENCY)


def test_a_frame_of_edges():
    frame = pd.DataFrame({"source": [1, 2, 3], "target": [2, 3, 1], "weight": [5, 7, 1]})
    assert whole(distmmf.laplacian(frame)).tolist() == [[6, -5, -1], [-5, 12, -7], [-1, -7, 8]]
    unnamed = open_matrix(pd.DataFrame(frame.to_numpy()), format="edges")
    assert whole(unnamed).tolist() == [[0, 5, 1], [5, 0, 7], [1, 7, 0]]


def test_points_are_no_edge_list(saved):
    with pytest.raises(InputError, match="unlike a node"):
        distmmf.laplacian(
            saved(
                pd.DataFrame(np.random.default_rng(0).random((9, 2)), columns=["w", "x"]).to_csv(index=False)
            )
        )


@pytest.mark.parametrize("text", ["0 1 1\n1 0 0\n1 0 0\n", "node1,node2,node3\n0,1,1\n1,0,0\n1,0,0\n"])
def test_a_small_adjacency_matrix_is_no_edge_list(saved, text):
    assert whole(distmmf.laplacian(saved(text))).tolist() == [[2, -1, -1], [-1, 1, 0], [-1, 0, 1]]


def test_a_narrow_table_is_no_edge_list(saved):
    with pytest.raises(InputError, match=r"not square: it is 9 × 3.*--format edges"):
        open_matrix(
            saved(pd.DataFrame(np.arange(27).reshape(9, 3) ** 2 % 7 + 3).to_csv(index=False, header=False))
        )


PATH = [[0, 5, 0], [5, 0, 7], [0, 7, 0]]
CONTACTS = "".join(f"{20 * (n + 50)} {n % 8} {(3 * n + 1) % 8}\n" for n in range(32))


@pytest.mark.parametrize(
    ("text", "advice", "options"),
    [
        ("CHR_A SNP_A CHR_B SNP_B weight\n1 a 1 b 5\n1 b 1 c 7\n", "--nodes", {"nodes": ("SNP_A", "SNP_B")}),
        ("run,u,v,weight\n8,1,2,5\n9,2,3,7\n", "--nodes", {"nodes": ("u", "v")}),
        ("time,u,v,n\n8,1,2,5\n9,2,3,7\n", "--nodes", {"nodes": (1, 2), "variable": "n"}),
        ("gene1,gene2,p,n\na,b,.1,5\nb,c,.2,7\n", "--variable", {"variable": "n"}),
        ("1 2 5 0 0 0 0 0 0 0 4 6\n2 3 7 0 0 0 0 0 0 0 6 4\n", "--nodes", {"variable": "2"}),
        ("1 2 5 1600000000\n2 3 7 1600000900\n", "--variable", {"variable": "2"}),
        ("userId,movieId,n\n1,2,5\n2,3,7\n", "--no-bipartite", {"bipartite": False}),
    ],
)
def test_columns_are_not_guessed_among_many(saved, text, advice, options):
    with pytest.raises(InputError, match=advice):
        open_matrix(saved(text), format="edges")
    assert whole(open_matrix(saved(text), format="edges", **options)).tolist() == PATH


@pytest.mark.parametrize("start", [1_200_000_000, 1_600_000_000_000, 20010105, 1995])
def test_times_are_not_taken_for_weights(saved, start):
    path = saved(f"1 2 {start}\n2 3 {start + 9}\n", "graph.edges")
    with pytest.raises(InputError, match=r"--drop '2' if they are times, or --variable '2'"):
        open_matrix(path)
    assert whole(open_matrix(path, drop="2")).tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    assert whole(open_matrix(path, variable="2"))[0, 1] == start


def test_a_time_before_the_nodes_is_no_node(saved):
    with pytest.raises(InputError, match="--nodes"):
        open_matrix(saved(CONTACTS, "graph.edges"))
    assert open_matrix(saved(CONTACTS), nodes=(1, 2), drop=0).shape == (8, 8)


@pytest.mark.parametrize(
    ("top", "options"), [("% bip unweighted\n% 3 2 2\n", {}), ("user item\n", {"bipartite": True})]
)
def test_the_sides_of_a_bipartite_graph_stay_apart(saved, top, options):
    graph = open_matrix(saved(top + "1 1\n1 2\n2 2\n"), **options)
    assert graph.row_labels.tolist() == ["left 1", "left 2", "right 1", "right 2"]
    assert whole(graph).tolist() == [[0, 0, 1, 1], [0, 0, 0, 1], [1, 0, 0, 0], [1, 1, 0, 0]]


def test_names_that_look_the_same_are_one_node(saved, tmp_path):
    frame = pd.DataFrame({"from": ["Ana ", "Zoe\u0308"], "to": ["Zo\u00eb", "\u00a0Zu"], "weight": [5, 7]})
    frame.to_parquet(tmp_path / "edges.parquet")
    for data in (frame, saved(frame.to_csv(index=False, quoting=1)), tmp_path / "edges.parquet"):
        graph = open_matrix(data)
        assert graph.row_labels.tolist() == ["Ana", "Zo\u00eb", "Zu"]
        assert whole(graph).tolist() == PATH


def test_edges_in_parquet(tmp_path):
    frame = pd.DataFrame({"n": [5, 7], "u": np.array([1, 2], "i4"), "v": [2, 3]})
    frame.to_parquet(tmp_path / "one.parquet")
    (tmp_path / "parts").mkdir()
    for row in (0, 1):
        frame[row : row + 1].to_parquet(tmp_path / f"parts/{row}.parquet")
    for name in ("one.parquet", "parts"):
        for options in ({}, {"format": "edges"}):
            assert whole(open_matrix(tmp_path / name, nodes=("u", "v"), **options)).tolist() == PATH
    frame.assign(v=[2, None]).to_parquet(tmp_path / "gap.parquet")
    with pytest.raises(InputError, match=r"edge 2 of .* lacks a node"):
        open_matrix(tmp_path / "gap.parquet", nodes=("u", "v"))


def test_names_that_differ_in_case_may_be_one_node(saved):
    path = saved("from,to,weight\nAna,Bo,5\nBO,Cy,7\n")
    with pytest.raises(InputError, match=r"'(Bo|BO)' and '(Bo|BO)' .* --ignore-case"):
        open_matrix(path)
    assert whole(open_matrix(path, ignore_case=True)).tolist() == PATH
    assert open_matrix(path, ignore_case=False).shape == (4, 4)


def test_a_name_split_by_its_case_is_not_to_be_averaged():
    names = ["Ana", "Bo", "ana"]
    pivoted = pd.DataFrame([[1, 5, 0], [0, 1, 5], [0, 0.1, 1]], names, names)
    with pytest.raises(InputError, match="'Ana' and 'ana' differ only in case") as refusal:
        distmmf.factorize(pivoted)
    assert "symmetrize" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("11,9,#DIV/0!\n9,4,2.5\n4,11,1.5\n4,5,1\n", "may be a header or data"),
        ("1 2\n2 3\n3 1\nNA 2\n", "edge 4 .* lacks a node"),
        ("1 2 0\n" + "".join(f"{n} {n + 1} {1_200_000_000 + n}\n" for n in range(9)), "may hold times"),
    ],
)
def test_one_stray_cell_does_not_change_how_the_edges_are_read(tmp_path, text, message):
    (tmp_path / "g.edges").write_text(text)
    with pytest.raises(InputError, match=message):
        open_matrix(tmp_path / "g.edges")
