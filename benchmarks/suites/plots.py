"""Drawing, exporting and comparing graphs. No peer does these, so each stands beside the least it could cost."""

import io
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import distmmf
from benchmarks.harness import Row, run_command, timed
from distmmf import plot
from distmmf.gallery import shuffled_grid

BARE_SCRIPT = "import io, matplotlib.pyplot as p; p.plot([0, 1]); p.savefig(io.BytesIO(), dpi=130)"


def _seconds_to_png(draw: Callable[[], Any]) -> float:
    def action() -> None:
        draw().get_figure(root=True).savefig(io.BytesIO(), dpi=130)
        plt.close("all")

    return timed(action, 2)[0]


def _shared_by_sets(first: distmmf.Factorization, second: distmmf.Factorization) -> int:
    return len(set(map(frozenset, first.tuples.tolist())) & set(map(frozenset, second.tuples.tolist())))


def run(folder: Path, large: bool) -> Iterator[Row]:
    plt.switch_backend("agg")
    bare = _seconds_to_png(lambda: plt.subplots(layout="constrained")[1].plot([0, 1])[0])
    bare_command = run_command([sys.executable, "-c", BARE_SCRIPT])[0]
    for side in 4, 317 if large else 64:
        matrix, rows = shuffled_grid(side), f"m = {side**2:,}"
        f, other = (distmmf.factorize(matrix, order=order) for order in (4, 3))
        for name, draw in {
            "graph": partial(plot.graph, f),
            "errors": partial(plot.errors, f),
            "approximation": partial(plot.matrix, f),
            "matrix": partial(plot.matrix, f, matrix),
            "scores": partial(plot.scores, distmmf.scores(f, matrix)),
            "flow": partial(plot.flow, {"first": f, "second": other}),
            "latent space": partial(plot.latent, np.random.default_rng(0).normal(size=(side**2, 2))),
        }.items():
            yield Row(f"draw the {name}, {rows}", _seconds_to_png(draw), "a figure of one line", bare)

        as_text = timed(pd.DataFrame(f.tuples).to_csv, 2)[0]
        for export in distmmf.graph_table, distmmf.to_dot, distmmf.to_networkx:
            yield Row(f"{export.__name__}, {rows}", timed(partial(export, f), 2)[0], "tuples to CSV", as_text)
        seconds, comparison = timed(partial(distmmf.compare_graphs, f, other), 2)
        by_sets = timed(partial(_shared_by_sets, f, other), 2)[0]
        yield Row(
            f"compare_graphs, {rows}", seconds, "shared tuples by Python sets", by_sets, str(comparison)
        )

        f.save(store := folder / f"{side}.mmf")
        seconds, peak, _ = run_command([sys.executable, "-m", "distmmf", "plot", str(store), f"{store}.png"])
        yield Row(
            f"distmmf plot, {rows}", seconds, "a script that draws one line", bare_command, f"{peak:.2f} GB"
        )
