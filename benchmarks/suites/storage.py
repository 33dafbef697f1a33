"""Error against storage beside other approximations, and what the order and the core cost. See docs/choosing.md."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from scipy.sparse import csgraph, diags_array, eye_array, kron, vstack
from scipy.spatial.distance import pdist, squareform
from scipy.stats import gmean
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph

import distmmf
from benchmarks.harness import Row, timed
from distmmf.mmf.engine.options import DEFAULT_CORE_SIZE, DEFAULT_ORDER
from distmmf.mmf.result.factorization import Factorization

DEFAULT = (DEFAULT_ORDER, DEFAULT_CORE_SIZE)


def run(folder: Path, large: bool) -> Iterator[Row]:
    settings = list(product((2, 4, 8, 16), (16, 64, 256))) if large else [(2, 64), DEFAULT, (8, 64), (4, 256)]
    costs: dict[tuple[int, int], list[tuple[float, ...]]] = {setting: [] for setting in settings}
    for name, matrix in _matrices():
        eigh_seconds, rivals = timed(partial(Rivals, matrix))
        distmmf.factorize(matrix)
        for order, core_size in settings:
            cpu_start = time.process_time()
            seconds, f = timed(partial(distmmf.factorize, matrix, order=order, core_size=core_size))
            numbers = _numbers_and_indices(f)
            costs[order, core_size].append((f.relative_error, numbers, time.process_time() - cpu_start))
            errors = {"MMF": f.relative_error} | rivals.errors(numbers)
            listed = ", ".join(f"{method} {error:.3g}" for method, error in errors.items())
            case = f"{name}, m = {len(matrix):,}, order {order}, core {core_size}"
            note = f"{numbers / len(matrix):.0f} numbers a row: {listed}"
            yield Row(case, seconds, "numpy.linalg.eigh", eigh_seconds, note)

    default = gmean(costs[DEFAULT])
    for (order, core_size), measured in costs.items():
        mean = gmean(measured)
        note = "error × {:.2f}, storage × {:.2f}".format(*(mean / default)[:2])
        case = f"CPU time, geometric mean, order {order}, core {core_size}"
        yield Row(case, mean[2], "the defaults", default[2], note)


def _numbers_and_indices(f: Factorization) -> int:
    return f.stored_numbers + np.count_nonzero(f.tuples >= 0) + f.core_size


class Rivals:
    """Other ways to spend a number of stored values on a positive semidefinite matrix."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        values, vectors = np.linalg.eigh(matrix)
        self.factor = (vectors * np.sqrt(values.clip(0)))[:, ::-1]

    def errors(self, numbers: int) -> dict[str, float]:
        """The relative error of each. A low-rank factor is given its last column whole."""
        rank = -(-numbers // len(self.matrix))
        with_diagonal = self._residual(self.factor[:, : rank - 1])
        np.fill_diagonal(with_diagonal, 0)
        nystrom = [np.linalg.norm(self._residual(self._nystrom_factor(rank, seed))) for seed in range(3)]
        absolute = {
            "eigenpairs": np.linalg.norm(self._residual(self.factor[:, :rank])),
            "eigenpairs + diagonal": np.linalg.norm(with_diagonal),
            "Nyström": np.median(nystrom),
            "largest entries": self._dropped_entries(numbers),
        }
        return {method: float(error / np.linalg.norm(self.matrix)) for method, error in absolute.items()}

    def _residual(self, factor: np.ndarray) -> np.ndarray:
        return self.matrix - factor @ factor.T

    def _nystrom_factor(self, rank: int, seed: int) -> np.ndarray:
        chosen = np.random.default_rng(seed).choice(len(self.matrix), rank, replace=False)
        values, vectors = np.linalg.eigh(self.matrix[np.ix_(chosen, chosen)])
        kept = values > 1e-12 * values[-1]
        return self.matrix[:, chosen] @ (vectors[:, kept] / np.sqrt(values[kept]))

    def _dropped_entries(self, numbers: int) -> float:
        """Keep the diagonal, and the largest entries of one triangle at a value and an index each."""
        squares = np.sort(squareform(self.matrix, checks=False) ** 2)
        return np.sqrt(2 * squares[: -((numbers - len(self.matrix)) // 2)].sum())


def _matrices() -> Iterator[tuple[str, np.ndarray]]:
    random = np.random.default_rng(0)
    digits = load_digits().data
    distances = pdist(digits, "sqeuclidean")
    yield "wide kernel", np.exp(-squareform(distances) / np.median(distances))
    yield "narrow kernel", np.exp(-8 * squareform(distances) / np.median(distances))
    yield "spatial kernel", np.exp(-squareform(pdist(random.random((2000, 2)))) / 0.03)
    signals = random.standard_normal((500, 10)) @ random.standard_normal((10, 2000))
    yield "low-rank covariance", np.cov(signals + random.standard_normal(signals.shape), rowvar=False)
    neighbours = kneighbors_graph(digits, 10)
    yield "graph Laplacian", csgraph.laplacian(neighbours.maximum(neighbours.T), normed=True).toarray()
    yield "stiffness", _stiffness(45, random)


def _stiffness(side: int, random: np.random.Generator) -> np.ndarray:
    """A square net of springs, fixed at its rim, whose constants span three decades."""
    difference = diags_array([1.0, -1.0], offsets=[0, -1], shape=(side + 1, side))
    stretch = vstack([kron(difference, eye_array(side)), kron(eye_array(side), difference)])
    return (stretch.T @ diags_array(10 ** random.uniform(0, 3, stretch.shape[0])) @ stretch).toarray()
