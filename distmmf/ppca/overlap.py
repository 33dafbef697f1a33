"""Find a model's rows at other places in a new table, as in a sliding window, by the hashes of a few."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.moments import tiles
from distmmf.sources.passes import Passes

_LANDMARKS_OF_A_KIND = 16
# Chance can put one equal row into two tables, but hardly so many at the same distances.
_CONVINCING = 4
# Of rows that recur by chance, at most 37% are expected to recur exactly once.
_REORDERED_SHARE = 0.75
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(rows: np.ndarray) -> np.ndarray:
    """64 bits for each row, the same in either precision and for every NaN."""
    weights = np.full(rows.shape[1], _ODD_MULTIPLIER).cumprod()
    hashes = np.empty(len(rows), np.uint64)
    for part in tiles(rows.shape, least=1):
        values = np.add(rows[part], 0.0, dtype=np.float64)
        values[np.isnan(values)] = np.nan
        bits = values.view(np.uint64)
        hashes[part] = (bits ^ bits >> np.uint64(32)) @ weights
    return hashes


def choose_landmarks(places: np.ndarray, hashes: np.ndarray) -> dict[str, int]:
    """Of these rows the first, the last and some between, by hash. A row that repeats marks no place."""
    count, few = len(places), _LANDMARKS_OF_A_KIND
    chosen = np.unique(
        np.r_[:few, np.linspace(0, count - 1, few).astype(int), count - few : count].clip(0, count - 1)
    )
    distinct, repeats = np.unique(hashes, return_counts=True)
    single = chosen[repeats[distinct.searchsorted(hashes[chosen])] == 1]
    return {f"{hashes[row]:x}": int(places[row]) for row in single} if 2 * len(single) > len(chosen) else {}


def first_new_row(rows: Passes, first: int, batches: list[dict[str, Any]]) -> int:
    """Where the rows that no batch holds begin. Held rows anywhere after that are refused."""
    wanted = np.array([int(key, 16) for batch in batches for key in batch["landmarks"]], np.uint64)
    spans = sorted({tuple(batch["columns"]) for batch in batches})
    found: dict[str, list[int]] = {}
    for block in rows.map("Looking for known rows", _find, spans, wanted):
        for key, places in block.items():
            found[key] = (found.get(key, []) + places)[:2]

    name, size, start = rows.source.name, rows.source.shape[0], first
    matches = filter(None, (_match(batch, found, range(first, size), name) for batch in batches))
    for top, bottom, is_certain in sorted(matches):
        if top <= start:
            start = max(start, min(bottom, size))
        elif is_certain or bottom >= size:
            raise InputError(
                f"the model already holds rows {top:,} to {min(bottom, size) - 1:,} of {name}, which follow new "
                "ones; give it the new rows alone, or put them last"
            )
    return start


def _match(
    batch: dict[str, Any], found: dict[str, list[int]], searched: range, name: str
) -> tuple[int, int, bool] | None:
    """Where the batch would begin and end in the table, and whether that is beyond chance."""
    landmarks = batch["landmarks"]
    shifts = Counter(place - row for key, row in landmarks.items() for place in found.get(key, ()))
    if not shifts:
        return None
    [(shift, agreeing)] = shifts.most_common(1)
    if agreeing == sum(row + shift in searched for row in landmarks.values()):
        return shift, shift + batch["rows"], agreeing >= _CONVINCING
    seen_once = sum(len(found.get(key, ())) == 1 for key in landmarks)
    if agreeing >= _CONVINCING or seen_once >= max(_CONVINCING, _REORDERED_SHARE * len(landmarks)):
        raise InputError(
            f"the model holds some rows of {name} already, but they have been changed or reordered; give it the "
            "new rows alone, or fit all the rows together"
        )
    return None


def _find(
    block: np.ndarray, origin: tuple[int, int], spans: list[tuple[int, int]], wanted: np.ndarray
) -> dict[str, list[int]]:
    """The first two places of each wanted row."""
    found = {}
    for span in spans:
        hashes = hash_rows(block[:, slice(*span)])
        hits = np.flatnonzero(np.isin(hashes, wanted))
        for value in np.unique(hashes[hits]):
            found[f"{value:x}"] = (origin[0] + hits[hashes[hits] == value][:2]).tolist()
    return found
