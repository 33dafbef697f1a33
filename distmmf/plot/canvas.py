"""What the figures share: colours, axes, and names that stay plain text."""

from collections.abc import Iterable

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from distmmf.mmf.graph.export import one_line
from distmmf.mmf.result.factorization import Factorization

BLUE, ORANGE, GREY, INK = "#2a6fb0", "#d9700f", "#c4c4c4", "#222222"
# The most rows that are named one by one.
NAMED_ROWS = 48
NAME_LENGTH = 28
ROW_INCHES = 0.16


def axes(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> Axes:
    if ax is None:
        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def split_off(ax: Axes) -> Axes:
    """Give the right half of a subplot's place to new axes."""
    place = ax.get_subplotspec()
    if place is None:
        return axes(ax.inset_axes((0.6, 0.1, 0.38, 0.4)))
    halves = place.subgridspec(1, 2)
    ax.set_subplotspec(halves[0])
    return axes(ax.figure.add_subplot(halves[1]))


def height_for(rows: int) -> float:
    return max(3.6, 1.4 + ROW_INCHES * rows)


def short_name(name: object) -> str:
    """Long names lose their middle, as those of one family often differ at the end."""
    text, half = one_line(name), NAME_LENGTH // 2
    return text if len(text) <= NAME_LENGTH else f"{text[:half]}…{text[1 - half :]}"


def name_ticks(
    axis: Axis, names: Iterable[str], rotation: float = 0, places: list[int] | None = None
) -> None:
    names = list(names)
    size = 10 if len(names) <= 16 else 8
    axis.set_ticks(
        places or range(len(names)), names, parse_math=False, usetex=False, fontsize=size, rotation=rotation
    )
    axis.set_tick_params(length=0)


def active_after(f: Factorization) -> np.ndarray:
    """The number of active rows after each level."""
    return f.shape[0] - 1 - np.arange(f.levels)


def count_active_rows(ax: Axes, size: float, core_size: int) -> None:
    """Run the levels from left to right on a scale of halvings, where the few coarse ones have room."""
    ax.set_xscale("log")
    ax.set_xlim(1.05 * size, max(core_size, 1) / 1.15)
    ratio = size / max(core_size, 1)
    ax.xaxis.set_major_locator(LogLocator(subs=(1,) if ratio > 50 else (1, 2, 5) if ratio > 4 else "all"))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_xlabel("active rows")


def caption(f: Factorization) -> str:
    return (
        f"{f.shape[0]:,} rows, order {f.order}, core {f.core_size:,}, relative error {f.relative_error:.3g}"
    )
