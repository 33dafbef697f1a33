"""Clusters from a diffusion's hierarchy, against known classes and beside Louvain and spectral clustering.

The .gml files are those of github.com/vlivashkin/community-graphs, in `gml_connected_subgraphs`. The .arff files
are UCI's tables, as github.com/deric/clustering-benchmark has them.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse
from sklearn import datasets
from sklearn.cluster import SpectralClustering
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import scale

import distmmf
from benchmarks.harness import Row, timed
from benchmarks.inputs import public_files

# These played no part in the choice of the default method.
NETWORKS = (
    "cora",
    "Operating_Systems",
    "Human_Computer_Interaction",
    "eu-core",
    "news_5cl1_0.1",
    "polbooks",
    "karate",
)
TABLES = "segment", "vehicle", "wisc", "dermatology", "glass", "zoo"


def _neighbours(points: np.ndarray) -> Any:
    graph = kneighbors_graph(points, 15)
    return graph.maximum(graph.T)


def _labelled_graphs(large: bool) -> Iterator[tuple[str, Any, np.ndarray]]:
    for path in public_files("pbmc_neighbours.mtx"):
        types = path.with_name("pbmc_cell_types.txt").read_text().splitlines()
        yield "blood cells", scipy.io.mmread(path).tocsr(), np.array(types)
    for path in public_files("DataTrn.txt"):
        yield (
            "oil flow",
            _neighbours(np.loadtxt(path)),
            np.loadtxt(path.with_name("DataTrnLbls.txt")).argmax(axis=1),
        )
    for name, prepare in (
        ("digits", np.asarray),
        ("iris", np.asarray),
        ("wine", scale),
        ("breast_cancer", scale),
    ):
        points, classes = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name, _neighbours(prepare(points)), classes
    points, classes = datasets.make_blobs(
        20_000 if large else 3000, 8, centers=12, cluster_std=3, random_state=0
    )
    yield "overlapping blobs", _neighbours(points), classes
    for path in public_files(*(f"{name}.gml" for name in NETWORKS)):
        network = nx.Graph(nx.read_gml(path, label="id"))
        weights = scipy.sparse.csr_matrix(nx.to_numpy_array(network, weight=None))
        yield path.stem, weights, np.array([str(known) for _, known in network.nodes(data="gt")])
    for path in public_files(*(f"{name}.arff" for name in TABLES)):
        lines = (line.strip() for line in path.read_text(errors="ignore").splitlines())
        table = pd.DataFrame([line.split(",") for line in lines if line and line[0] not in "%@"])
        features = table.iloc[:, :-1].apply(pd.to_numeric, errors="coerce")
        yield path.stem, _neighbours(scale(features.fillna(features.mean()))), table.iloc[:, -1].to_numpy(str)


def _hierarchy(graph: Any, count: int) -> Any:
    return distmmf.hierarchy(distmmf.factorize(distmmf.diffusion(graph), order=8, core_size=count))


def _louvain(graph: Any) -> np.ndarray:
    numbers = np.empty(graph.shape[0], int)
    for number, members in enumerate(
        nx.community.louvain_communities(nx.from_scipy_sparse_array(graph), seed=0)
    ):
        numbers[list(members)] = number
    return numbers


def run(_folder: Path, large: bool) -> Iterator[Row]:
    for name, graph, classes in _labelled_graphs(large):
        count = len(set(classes))
        seconds, tree = timed(partial(_hierarchy, graph, count), 2)
        cutting, balanced = timed(partial(tree.clusters, count))
        peer_seconds, louvain = timed(partial(_louvain, graph))
        with warnings.catch_warnings(action="ignore"):
            spectral = SpectralClustering(count, affinity="precomputed", random_state=0).fit_predict(graph)
        found = {
            "balanced": balanced,
            "average": tree.clusters(count, "average"),
            "ward": tree.clusters(count, "ward"),
            "Louvain": louvain,
            "spectral": spectral,
        }
        scores = ", ".join(
            f"{method} {adjusted_rand_score(classes, each):.3f}" for method, each in found.items()
        )
        yield Row(
            f"{name}, {len(classes):,} nodes", seconds + cutting, "NetworkX's Louvain", peer_seconds, scores
        )
