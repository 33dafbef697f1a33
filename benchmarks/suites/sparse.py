"""Normalized Laplacians on two warm workers, beside pMMF (see benchmarks/peer.py).

The graphs are looked for by name below the folder BENCHMARK_DATA: CA-GrQc.txt and Email-Enron.txt from the SNAP
collection, and fe_4elt2.mtx from DIMACS10.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import distmmf
from benchmarks.harness import Row, timed
from benchmarks.inputs import public_files
from benchmarks.peer import beside_pmmf, measure, pmmf
from distmmf.gallery import shuffled_grid
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime.cluster import local_cluster

CORE_SIZE = 256
Factorize = Callable[..., Factorization]


def run(folder: Path, large: bool) -> Iterator[Row]:
    with local_cluster(workers=2) as client:
        factorize = partial(distmmf.factorize, core_size=CORE_SIZE, client=client)
        for order in (2, 4):
            factorize(distmmf.laplacian(shuffled_grid(70), normalized=True), order=order)
        yield from _graphs(factorize, folder, large)
        yield from _grids(factorize, (316, 1000) if large else (50, 158))
        yield _against_dense(factorize, 100 if large else 60)


def _graphs(factorize: Factorize, folder: Path, large: bool) -> Iterator[Row]:
    for path in public_files("CA-GrQc.txt", "fe_4elt2.mtx", "Email-Enron.txt"):
        is_small = path.stem != "Email-Enron"
        matrix = distmmf.laplacian(path, normalized=True)
        for order in (2, 4) if is_small else (2,):
            ours = measure(partial(factorize, matrix, order=order))
            peer = pmmf(matrix, order, CORE_SIZE, folder) if order == 2 and (is_small or large) else None
            yield beside_pmmf(f"{path.stem}, m = {matrix.shape[0]:,}, order {order}", ours, peer)


def _grids(factorize: Factorize, sides: tuple[int, int]) -> Iterator[Row]:
    smaller, larger = (
        beside_pmmf(
            f"shuffled {side} × {side} grid, order 4",
            measure(partial(factorize, distmmf.laplacian(shuffled_grid(side), normalized=True), order=4)),
        )
        for side in sides
    )
    yield smaller
    yield replace(larger, baseline="a tenth of the rows", baseline_seconds=smaller.seconds)


def _against_dense(factorize: Factorize, side: int) -> Row:
    matrix = distmmf.laplacian(shuffled_grid(side), normalized=True).read_sparse(slice(None))
    seconds, sparse = timed(partial(factorize, matrix, order=4))
    dense_seconds, dense = timed(partial(factorize, matrix.toarray(), order=4), 2)
    errors = sparse.relative_error, dense.relative_error
    note = f"error {errors[0]:.4f} beside {errors[1]:.4f} ({errors[0] / errors[1] - 1:+.1%})"
    return Row(f"shuffled {side} × {side} grid, order 4, sparse", seconds, "dense input", dense_seconds, note)
