"""How well a factorization fits: by level and by row."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from distmmf.errors import InputError
from distmmf.mmf.result.factorization import Factorization
from distmmf.plot import canvas
from distmmf.plot.canvas import BLUE, GREY, ORANGE

HIGHEST_SCORES = 25


def errors(f: Factorization, ax: Axes | None = None) -> Axes:
    """Draw the relative error as the levels add to it. The curve shows what a larger core would give."""
    ax, total = canvas.axes(ax), np.sqrt(f.level_errors.cumsum())
    if f.shape[0] <= canvas.NAMED_ROWS:
        ax.bar(np.arange(f.levels), np.sqrt(f.level_errors), color=GREY, label="of the level alone")
        ax.plot(total, "o-", color=BLUE, markersize=4, label="up to the level")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_xlabel("level")
    else:
        active, exact_from = canvas.active_after(f), max(f.trunk.first_level - 1, 0) if f.trunk else 0
        if exact_from:
            fine = slice(exact_from + 1)
            ax.plot(active[fine], total[fine], "--", color=BLUE, label="before the trunk (estimated)")
        ax.plot(active[exact_from:], total[exact_from:], color=BLUE, label="up to the level")
        canvas.count_active_rows(ax, f.shape[0], f.core_size)
    ax.set(ylabel="relative error", ylim=(0, None))
    ax.set_title(canvas.caption(f), fontsize=11)
    ax.legend(frameon=False)
    return ax


def scores(values: ArrayLike, ax: Axes | None = None) -> Axes:
    """Draw the highest of the rows' scores by name and, where there are more, all of them by rank.

    Parameters
    ----------
    values : (m,) array or Series
        From `distmmf.scores` or `distmmf.leverage_scores`.
    ax : matplotlib.axes.Axes, optional
    """
    if np.ndim(values) != 1 or not np.size(values):
        raise InputError(f"Give one score for each row, not an array of shape {np.shape(values)}.")
    ranked = pd.Series(values).sort_values(ascending=False, kind="stable")
    shown = ranked if len(ranked) <= canvas.NAMED_ROWS else ranked.iloc[:HIGHEST_SCORES]
    ax = canvas.axes(ax, 6.4 if shown is ranked else 9, canvas.height_for(len(shown)))
    ax.barh(np.arange(len(shown)), shown, color=BLUE)
    canvas.name_ticks(ax.yaxis, map(canvas.short_name, shown.index))
    ax.set(xlabel="score", ylim=(len(shown) - 0.4, -0.6))
    if shown is not ranked:
        ax.set_title(f"the {len(shown)} highest", fontsize=10)
        every = canvas.split_off(ax)
        every.semilogx(np.arange(1, len(ranked) + 1), ranked.to_numpy(), color=BLUE)
        every.axhline(ranked.median(), color=ORANGE, linestyle="--", label="median")
        every.set(xlabel="rank", ylabel="score", ylim=(0, None))
        every.set_title(f"all {len(ranked):,}", fontsize=10)
        every.legend(frameon=False)
    return ax
