"""What two graphs have in common."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from distmmf.errors import InputError
from distmmf.mmf.graph.export import links, row_names
from distmmf.mmf.result.factorization import Factorization
from distmmf.mmf.result.opening import as_mmf


@dataclass(frozen=True, eq=False)
class GraphComparison:
    """A first graph, seen in a second.

    Attributes
    ----------
    levels : pandas.DataFrame
        For each level of the first: its `wavelet`; whether its tuple is `shared`, as a set of rows, by any level
        of the second; that `second_level`; whether it retires the `same_wavelet`; and `shared_links`, the
        fraction of the wavelet's partners that the second links with it too, in either direction.
    moved : pandas.DataFrame
        The rows of both that retire from another tuple, or join or leave the core, with their `first_level` and
        `second_level` (missing in the core).
    common_rows : int
        The rows of both.
    """

    levels: pd.DataFrame
    moved: pd.DataFrame
    common_rows: int

    def summary(self) -> dict[str, Any]:
        """The headline figures, as JSON values."""
        shared_links = self.levels["shared_links"].dropna()
        return {
            "levels": len(self.levels),
            "shared_tuples": int(self.levels["shared"].sum()),
            "shared_links": float(shared_links.mean()) if len(shared_links) else None,
            "common_rows": self.common_rows,
            "moved_rows": len(self.moved),
        }

    def __repr__(self) -> str:
        figures = self.summary()
        return (
            f"{figures['shared_tuples']:,} of {figures['levels']:,} tuples and {figures['shared_links'] or 0:.0%} "
            f"of links are shared; {figures['moved_rows']:,} of {self.common_rows:,} rows moved"
        )


def compare_graphs(
    first: Factorization | str | PathLike[str], second: Factorization | str | PathLike[str]
) -> GraphComparison:
    """The tuples that two graphs share, by level, and the rows that moved.

    Rows are matched by label if both have labels, and else by number. Either may have rows that the other lacks,
    as before and after an append.
    """
    first, second = as_mmf(first), as_mmf(second)
    counterparts = matching_rows(first, second)
    # One numbering for both: the second's, continued with the rows that it lacks. The last entry maps the padding.
    numbers = np.r_[
        np.where(counterparts >= 0, counterparts, second.shape[0] + np.arange(first.shape[0])), -1
    ]
    first_sets, second_sets = _number_sets(numbers[first.tuples], second.tuples)
    # The core retires from no tuple: it takes a set number of its own.
    second_retirement = second.retirement_levels()
    common = np.flatnonzero(counterparts >= 0)
    before, after = first.retirement_levels()[common], second_retirement[counterparts[common]]
    stayed = np.r_[first_sets, -1][before] == np.r_[second_sets, -1][after]

    # No set recurs within a graph, as one of its members retires.
    second_levels = pd.Index(second_sets).get_indexer(first_sets)
    levels = pd.DataFrame(
        {
            "wavelet": row_names(first)[first.tuples[:, 0]],
            "shared": second_levels >= 0,
            "second_level": pd.arrays.IntegerArray(second_levels, second_levels < 0),
            "same_wavelet": np.r_[second.tuples[:, 0], -1][second_levels] == numbers[first.tuples[:, 0]],
            "shared_links": _shared_links(first, second, numbers),
        },
        pd.RangeIndex(first.levels, name="level"),
    )
    moved = pd.DataFrame(
        {
            "first_level": pd.arrays.IntegerArray(before, before == first.levels),
            "second_level": pd.arrays.IntegerArray(after, after == second.levels),
        },
        pd.Index(row_names(first)[common], name="row"),
    )
    return GraphComparison(levels, moved[~stayed], len(common))


def matching_rows(first: Factorization, second: Factorization) -> np.ndarray:
    """For each row of the first, its number in the second, or -1. Repeated labels match in their order."""
    if first.labels is None or second.labels is None:
        rows = np.arange(first.shape[0])
        return np.where(rows < second.shape[0], rows, -1)
    first_keys, second_keys = (
        pd.MultiIndex.from_arrays([names, names.groupby(names, sort=False).cumcount()])
        for names in (pd.Series(labels.astype(str)) for labels in (first.labels, second.labels))
    )
    rows = second_keys.get_indexer(first_keys)
    if (rows < 0).all():
        raise InputError(
            "The two graphs have no label in common; to match rows by number, pass f.replace(labels=None)."
        )
    return rows


def _number_sets(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """A number for each tuple of either graph, equal for equal sets of rows."""
    order = max(first.shape[1], second.shape[1])
    padded = [
        np.pad(tuples, ((0, 0), (0, order - tuples.shape[1])), constant_values=-1)
        for tuples in (first, second)
    ]
    sets = np.ascontiguousarray(np.sort(np.concatenate(padded), axis=1))
    numbers = np.unique(sets.view(f"V{sets.itemsize * order}").ravel(), return_inverse=True)[1]
    return np.split(numbers, [len(first)])


def _shared_links(first: Factorization, second: Factorization, numbers: np.ndarray) -> np.ndarray:
    def keys(ends: np.ndarray, other_ends: np.ndarray) -> pd.Index:
        rows = first.shape[0] + second.shape[0]
        return pd.Index(np.minimum(ends, other_ends) * rows + np.maximum(ends, other_ends))

    level, wavelets, partners, _ = links(first)
    found = keys(numbers[wavelets], numbers[partners]).isin(keys(*links(second)[1:3]))
    with np.errstate(invalid="ignore"):
        return np.bincount(level, found, first.levels) / np.bincount(level, minlength=first.levels)
