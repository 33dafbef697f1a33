import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import fcluster, is_monotonic, is_valid_linkage, to_tree
from sklearn.metrics import adjusted_rand_score

import distmmf
from distmmf.mmf.graph import clustering
from tests.graph.examples import random_graph

SIZES = [200, 120, 60, 30]


@pytest.fixture(autouse=True)
def few_groups(monkeypatch):
    monkeypatch.setattr(clustering, "_GROUPS", 100)


def planted_graph():
    chances = np.full((4, 4), 0.002) + np.diag([12 / size for size in SIZES])
    return nx.Graph(nx.stochastic_block_model(SIZES, chances, seed=0).edges)


@pytest.mark.parametrize("method", clustering.METHODS)
def test_a_diffusion_finds_planted_communities_and_scipy_cuts_alike(method):
    tree = distmmf.hierarchy(distmmf.factorize(distmmf.diffusion(planted_graph()), order=8, core_size=4))
    found = tree.clusters(4, method)
    assert adjusted_rand_score(np.repeat(range(4), SIZES)[found.index.astype(int)], found) > 0.95
    assert found.value_counts().index.tolist() == [0, 1, 2, 3]
    assert adjusted_rand_score(fcluster(tree.linkage(method), 4, "maxclust"), found) == 1


@pytest.mark.parametrize(("size", "core_size"), [(2, 1), (40, 3), (300, 3), (300, 290)])
def test_the_linkage_is_one_tree_that_cuts_into_any_count(size, core_size):
    tree = distmmf.hierarchy(random_graph(size, 2, core_size))
    linkage = tree.linkage()
    assert is_valid_linkage(linkage, throw=True)
    assert is_monotonic(linkage)
    assert sorted(to_tree(linkage).pre_order()) == list(range(size))
    for count in 1, 2, size:
        assert len(set(tree.clusters(count))) == count
    with pytest.raises(distmmf.InputError, match="clusters, not 0"):
        tree.clusters(0)


def test_isolated_nodes_are_clusters_of_their_own():
    graph = nx.disjoint_union(nx.complete_graph(20), nx.empty_graph(400))
    found = distmmf.hierarchy(distmmf.factorize(distmmf.diffusion(graph), core_size=2)).clusters(401)
    assert adjusted_rand_score(np.maximum(np.arange(420), 19), found) == 1


def test_a_small_detached_group_does_not_take_the_place_of_a_large_one():
    graph = nx.Graph(nx.planted_partition_graph(2, 45, 0.5, 0.02, seed=0).edges)
    nx.add_path(graph, [0, *range(90, 98)])
    tree = distmmf.hierarchy(distmmf.factorize(distmmf.diffusion(graph), order=8))
    for method, score in ("balanced", 1), ("average", 0):
        found = tree.clusters(2, method).rename(int).loc[range(90)]
        assert adjusted_rand_score(np.arange(90) // 45, found) == score


def test_from_an_edge_list_to_clusters_and_a_picture(tmp_path, run_cli):
    edges, store, out, kinds = (tmp_path / name for name in ("g.edges", "f.zarr", "c.csv", "kinds.txt"))
    nx.write_edgelist(nx.barbell_graph(12, 0), edges, data=False)
    run_cli("factorize", edges, store, "--as", "diffusion", "--steps", 4)
    assert json.loads(run_cli("clusters", store, out, "--count", 2, "--json").stdout)["sizes"] == [12, 12]
    assert adjusted_rand_score(pd.read_csv(out)["cluster"], np.arange(24) // 12) == 1
    kinds.write_text("left\n" * 12 + "right\n" * 12)
    run_cli("plot", store, tmp_path / "m.svg", "--kind", "matrix", "--clusters", 2, "--color", kinds)
    assert "right" in (tmp_path / "m.svg").read_text()
