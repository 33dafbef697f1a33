"""Several graphs in a row, such as those of a network's layers."""

from collections.abc import Mapping
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from distmmf.errors import InputError
from distmmf.mmf.graph.compare import GraphComparison, compare_graphs, matching_rows
from distmmf.mmf.graph.export import row_names
from distmmf.mmf.graph.hierarchy import hierarchy
from distmmf.mmf.result.factorization import Factorization
from distmmf.plot import canvas
from distmmf.plot.canvas import BLUE, ORANGE
from distmmf.plot.levels import add_legend, draw_levels

LEVEL_BINS = 20


def flow(graphs: Mapping[str, Factorization]) -> Figure:
    """Draw graphs side by side, on the rows of the last, marking the tuples that each shares with the one before.

    Where the rows are too many to name, or the last graph lacks some, draw the shared fraction by level.

    Parameters
    ----------
    graphs : mapping
        Two or more factorizations, in order, by title.
    """
    if len(graphs) < 2:
        raise InputError(f"A flow needs two or more graphs, not {len(graphs)}.")
    titles, results = [canvas.short_name(title) for title in graphs], list(graphs.values())
    comparisons = [compare_graphs(later, earlier) for earlier, later in pairwise(results)]
    last = results[-1]
    if last.shape[0] > canvas.NAMED_ROWS or any((matching_rows(f, last) < 0).any() for f in results):
        return _shared_by_level(titles, results, comparisons)

    order = hierarchy(last).order
    size = (1.5 + sum(max(2.4, 0.16 * f.levels) for f in results), canvas.height_for(len(order)) + 0.3)
    figure, panels = plt.subplots(1, len(results), figsize=size, sharey=True, layout="constrained")
    for ax, title, f, comparison in zip(panels, titles, results, [None, *comparisons], strict=True):
        shared, note = np.zeros(f.levels, bool), ""
        if comparison is not None:
            shared = comparison.levels["shared"].to_numpy()
            note = f"{comparison.summary()['shared_links'] or 0:.0%} of links shared"
        rows = matching_rows(last, f)[order]
        draw_levels(canvas.axes(ax), f, range(f.levels), rows, np.where(shared, ORANGE, BLUE))
        ax.set_title(f"{title}\n{note}", fontsize=10, parse_math=False)
        ax.tick_params(axis="y", length=0)
    canvas.name_ticks(panels[0].yaxis, map(canvas.short_name, row_names(last)[order]))
    add_legend(figure, {"new tuple": BLUE, "also in the graph before": ORANGE})
    return figure


def _shared_by_level(
    titles: list[str], results: list[Factorization], comparisons: list[GraphComparison]
) -> Figure:
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    size, core_size = max(f.shape[0] for f in results[1:]), min(f.core_size for f in results[1:])
    for ax, column, what in zip(panels, ["shared", "shared_links"], ["tuples", "links"], strict=True):
        for f, comparison in zip(results[1:], comparisons, strict=True):
            active = canvas.active_after(f)
            bins = np.digitize(active, np.geomspace(max(f.core_size, 1), f.shape[0], LEVEL_BINS))
            means = comparison.levels[[column]].assign(active=active).groupby(bins).mean()
            ax.plot(means["active"], means[column], marker="o", markersize=4, clip_on=False)
        canvas.count_active_rows(canvas.axes(ax), size, core_size)
        ax.set(ylim=(0, 1), title=f"{what} shared with the graph before")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    names = [f"{earlier} → {later}" for earlier, later in pairwise(titles)]
    legend = figure.legend(panels[0].lines, names, loc="outside lower center", ncols=3, frameon=False)
    plt.setp(legend.get_texts(), parse_math=False)
    return figure
