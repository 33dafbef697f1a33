"""Error against bytes on six kinds of matrix, for `compress`, `factorize` and the simple rivals.

`python -m benchmarks.frontier docs/images/error-against-bytes.png` draws the picture of docs/choosing.md.
"""

import sys
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csgraph, diags_array, eye_array, kron, vstack
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph

import distmmf

BYTES_A_ROW = 16, 32, 64, 128, 256, 512
RANKS = 0, 1, 2, 3, 4, 7, 10, 15, 24, 31, 48, 63, 96, 127
FLOOR = 1e-6


def matrices() -> Iterator[tuple[str, np.ndarray]]:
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


def rival_errors(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """At each of `BYTES_A_ROW`, with four bytes for every value and index."""
    size, words = len(matrix), np.array(BYTES_A_ROW) // 4
    values, vectors = np.linalg.eigh(matrix)
    order = np.argsort(-np.abs(values))
    values, vectors, mixes = values[order], vectors[:, order], []
    for rank in RANKS:
        rest = matrix - (vectors[:, :rank] * values[:rank]) @ vectors[:, :rank].T
        dropped = 2 * np.cumsum(np.sort(squareform(rest, checks=False) ** 2))
        kept = np.maximum(words - rank - 1, 0) * size // 2
        mixes.append(np.where(words > rank, dropped[-1 - kept], np.inf))
    by_eigenpairs = np.array([np.square(values[rank:]).sum() for rank in words])
    squares = {
        "eigenpairs": by_eigenpairs,
        "largest entries": mixes[0],
        "best mix of the two": np.min([by_eigenpairs, *mixes], axis=0),
    }
    return {name: np.sqrt(each) / np.linalg.norm(matrix) for name, each in squares.items()}


def mmf_bytes(f: distmmf.Factorization) -> int:
    """As if it, too, stored four bytes for every value and index."""
    return 4 * (f.stored_numbers + np.count_nonzero(f.tuples >= 0) + f.core_size)


def draw(path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.2), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True).flat
    for axes, (name, matrix) in zip(panels, matrices(), strict=True):
        size, rivals = len(matrix), rival_errors(matrix)
        results = [distmmf.compress(matrix, max_bytes=each * size) for each in (8, *BYTES_A_ROW)]
        own = np.array([(c.nbytes / size, max(c.relative_error, FLOOR)) for c in results])
        axes.loglog(*own.T, "o-", color="C3", markersize=4, label="compress", zorder=3)
        mmfs = [distmmf.factorize(matrix, order=order) for order in (2, 4, 8)]
        axes.loglog(
            *np.transpose([(mmf_bytes(f) / size, f.relative_error) for f in mmfs]),
            "s-",
            markersize=4,
            label="factorize",
        )
        for (rival, errors), style in zip(rivals.items(), ("C2--", "C1--", "k:"), strict=True):
            axes.loglog(BYTES_A_ROW, np.maximum(errors, FLOOR), style, label=rival)
        axes.set(title=name, ylim=(FLOOR / 2, 2), xticks=BYTES_A_ROW, xticklabels=BYTES_A_ROW)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        ratios = own[1:, 1] / np.maximum(rivals["best mix of the two"], FLOOR)
        print(f"{name}: error over the best mix's, by bytes a row: {np.round(ratios, 3)}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("bytes a row")
    figure.supylabel("relative error")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    draw(sys.argv[1])
