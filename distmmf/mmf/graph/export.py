"""The graph of a factorization, its sequence of (tuple, wavelet), in other programs' terms."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from distmmf.mmf.result.factorization import Factorization
from distmmf.mmf.result.opening import as_mmf

if TYPE_CHECKING:
    import networkx
    import pandas as pd

# Graphviz reads backslash codes and HTML entities even inside quotes.
DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def row_names(f: Factorization) -> np.ndarray:
    """The labels, or else the row numbers."""
    return np.arange(f.shape[0]) if f.labels is None else f.labels


def one_line(name: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(name))


def links(f: Factorization) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each partner of each wavelet: the level, the wavelet, the partner, and its weight in the wavelet."""
    level, slot = np.nonzero(f.tuples[:, 1:] >= 0)
    return level, f.tuples[level, 0], f.tuples[level, slot + 1], f.rotations[level, 0, slot + 1]


def graph_table(f: Factorization | str | PathLike[str], labels: bool = True) -> pd.DataFrame:
    """The graph as a table, one line for each level.

    Parameters
    ----------
    f : Factorization, or its store
    labels : bool
        Name rows by their labels, where they have any, and not by their numbers.

    Returns
    -------
    pandas.DataFrame
        `wavelet`; `partner_1` and on, the rest of its tuple; `diagonal`, its entry of `H`; `error_share`, the
        level's share of the squared relative error; and `relative_error` up to and including the level.
    """
    import pandas as pd

    f = as_mmf(f)
    names = pd.Series(row_names(f) if labels else np.arange(f.shape[0])).convert_dtypes().array
    columns = ["wavelet", *(f"partner_{slot}" for slot in range(1, f.order))]
    members = {
        name: names.take(rows, allow_fill=True) for name, rows in zip(columns, f.tuples.T, strict=True)
    }
    return pd.DataFrame(members, pd.RangeIndex(f.levels, name="level")).assign(
        diagonal=f.wavelet_diagonal,
        error_share=f.level_errors,
        relative_error=np.sqrt(f.level_errors.cumsum()),
    )


def to_networkx(f: Factorization | str | PathLike[str]) -> networkx.DiGraph:
    """The graph as an acyclic `networkx.DiGraph`, with an edge from each wavelet to the rest of its tuple.

    Nodes are row numbers, with `label`, `core`, and the `level` that retires them (`f.levels` for the core).
    An edge has its `level`, and the partner's `coefficient` in the wavelet, which may be negative.
    """
    import networkx

    f = as_mmf(f)
    graph = networkx.DiGraph(order=f.order, relative_error=f.relative_error)
    graph.add_nodes_from(
        (row, {"label": one_line(name), "level": level, "core": level == f.levels})
        for row, (name, level) in enumerate(zip(row_names(f), f.retirement_levels().tolist(), strict=True))
    )
    graph.add_edges_from(
        (wavelet, partner, {"level": level, "coefficient": coefficient})
        for level, wavelet, partner, coefficient in zip(*(part.tolist() for part in links(f)), strict=True)
    )
    return graph


def to_dot(f: Factorization | str | PathLike[str]) -> str:
    """The graph of `to_networkx` in Graphviz's DOT language. Heavier partners have thicker edges."""
    f = as_mmf(f)
    lines = ["digraph mmf {", "  rankdir=LR;"]
    for row, (name, level) in enumerate(zip(row_names(f), f.retirement_levels().tolist(), strict=True)):
        place, shape = ("core", "box") if level == f.levels else (f"level {level}", "ellipse")
        lines.append(f'  {row} [label="{one_line(name).translate(DOT_ESCAPES)}\\n{place}", shape={shape}];')
    for _, wavelet, partner, coefficient in zip(*(part.tolist() for part in links(f)), strict=True):
        lines.append(f"  {wavelet} -> {partner} [penwidth={0.3 + 3 * abs(coefficient):.2f}];")
    return "\n".join([*lines, "}\n"])
