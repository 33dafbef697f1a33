"""Colouring rows and samples by the category that each belongs to."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import color_sequences
from matplotlib.colors import to_rgb
from matplotlib.legend import Legend
from matplotlib.patches import Patch

from distmmf.errors import InputError
from distmmf.linalg.operands import as_rows
from distmmf.plot.canvas import GREY, short_name

# Its strong shades come first, and its greys are kept for the rest.
_PALETTE = [
    color_sequences["tab20"][number] for number in (*range(0, 20, 2), *range(1, 20, 2)) if number // 2 != 7
]


@dataclass(frozen=True)
class Categories:
    """Each row's category, as a number into `names` and `palette`."""

    codes: np.ndarray
    names: list[str]
    palette: np.ndarray

    @property
    def colours(self) -> np.ndarray:
        return self.palette[self.codes]

    def commonest(self, groups: np.ndarray) -> np.ndarray:
        """For each group number up to the largest, the colour that most of its rows have."""
        counts = np.zeros((groups.max() + 1, len(self.names)), int)
        np.add.at(counts, (groups, self.codes), 1)
        return self.palette[counts.argmax(axis=1)]

    def add_legend(self, owner: Any, **placing: Any) -> Legend:
        """Name the colours beside a figure or an axes."""
        handles = [Patch(color=colour) for colour in self.palette]
        legend = owner.legend(handles, self.names, frameon=False, fontsize=8, **placing)
        for text in legend.get_texts():
            text.set(parse_math=False, usetex=False)
        return legend


def is_categorical(values: Any) -> bool:
    kind = values.dtype if isinstance(values, pd.Series | pd.Categorical) else np.asarray(values).dtype
    return isinstance(kind, pd.CategoricalDtype) or kind.kind in "bOSUT"


def categories_of(values: Any, size: int, labels: np.ndarray | None = None) -> Categories:
    """A Series is matched to the labels. Gaps, and the rarest of too many categories, are grey."""
    if np.shape(values) != (size,):
        raise InputError(
            f"Give a category for each of the {size:,} rows, not an array of {np.shape(values)}."
        )
    series = pd.Series(values)
    kept = series.value_counts().loc[lambda counts: counts > 0].index[: len(_PALETTE)]
    kept = kept[np.argsort(kept if kept.dtype.kind in "iuf" else kept.map(str).to_numpy(str))]
    numbered = pd.Series(kept.get_indexer(series), series.index)
    codes = as_rows(numbered if isinstance(values, pd.Series) else numbered.to_numpy(), size, labels)[0]
    names, palette = [short_name(name) for name in kept], _PALETTE[: len(kept)]
    if (codes < 0).any():
        names, palette = [*names, "other"], [*palette, to_rgb(GREY)]
    return Categories(codes % len(names), names, np.array(palette))
