"""Which rows of a table a model holds already. Labels decide; without them, the digests of all rows do.

Where neither can tell, nothing is guessed: the table is refused, and the user says which rows are new.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from distmmf.errors import InputError
from distmmf.kernels.mixing import ODD_MULTIPLIER, mix
from distmmf.ppca.held.ledger import Ledger, alike, can_identify
from distmmf.sources import Source
from distmmf.sources.protocol import describe_index

# A run of equal rows is convincing if chance would give it to fewer than one table in 2²⁰.
_CONVINCING_BITS = 20


class UnclearRowsError(InputError):
    """Whether the model holds some rows cannot be told."""


def unclear_rows(cause: str, unmatched: str = "to add the rows that equal no held one") -> UnclearRowsError:
    """The refusal, with the options that settle it. `unmatched` says what that choice would do here."""
    return UnclearRowsError(
        f"{cause}. Give --new-rows all if all its rows are new, --new-rows N if its last N are, --new-rows "
        f"unmatched {unmatched}, or --overwrite in place of --append to fit this table alone"
    )


class Match(NamedTuple):
    new: np.ndarray
    """(n,) whether each row is one that the model lacks."""
    is_revised: bool = False
    """Whether the table has every recorded row, but some with other values."""


def match_rows(ledger: Ledger, source: Source, digests: np.ndarray, take_unmatched: bool) -> Match:
    """With `take_unmatched`, whatever matches no recorded row is new, and nothing is refused."""
    if not labels_decide(ledger, source):
        return _by_values(ledger, ledger.digests, digests, source, take_unmatched)
    import pandas

    assert ledger.labels is not None
    assert source.row_labels is not None
    labels = np.concatenate(alike(ledger.labels, source.row_labels))
    codes = pandas.factorize(labels, use_na_sentinel=False)[0]
    old, given = np.split(codes, [len(ledger.labels)])
    old_pairs = ledger.digests + mix(old.astype(np.uint64), ODD_MULTIPLIER)
    pairs = digests + mix(given.astype(np.uint64), ODD_MULTIPLIER)
    known = np.isin(given, old)
    if known.any() and np.bincount(given).max() > 1:
        # Labels that repeat, such as the dates of a panel, are only one more column.
        return _by_values(ledger, old_pairs, pairs, source, take_unmatched, known)
    changed = known & ~np.isin(pairs, old_pairs)
    if take_unmatched or not changed.any():
        return Match(~known)
    if known.sum() == len(old) and 2 * changed.sum() < len(old):
        return Match(~known, is_revised=True)
    raise unclear_rows(
        f"the model holds other values under the labels of {changed.sum():,} rows of {source.name}, first row "
        f"{describe_index(source.row_labels, int(changed.argmax()))}, and cannot take the old ones out",
        "to keep the old values and add the new labels",
    )


def labels_decide(ledger: Ledger, source: Source) -> bool:
    return ledger.labels is not None and can_identify(source.row_labels)


def _by_values(
    ledger: Ledger,
    old: np.ndarray,
    given: np.ndarray,
    source: Source,
    take_unmatched: bool,
    known: np.ndarray | None = None,
) -> Match:
    """Held rows must lead the table, in their old order. `known` says which rows have a label that is held."""
    if take_unmatched or not len(old):
        return Match(~np.isin(_numbered(given), _numbered(old)))
    bits, ends = _surprises(old), np.array([table["end"] for table in ledger.tables])
    first, has_grown = 0, False
    while first < len(given) and (run := _held_run(old, given[first:], ends, bits)):
        first, has_grown = first + len(run), run.stop == len(old)
        if len(run) == len(old):
            return Match(np.arange(len(given)) >= first)
    # A table can stand for the whole history only if it was the whole history when it was last seen.
    if len(given) >= len(old) == ledger.latest(source.name).get("rows"):
        unchanged = bits[given[: len(old)] == old].sum()
        if unchanged > max(bits.sum() / 2, _CONVINCING_BITS):
            return Match(np.arange(len(given)) >= len(old), is_revised=True)
    equal = np.isin(given[first:], old)
    # After the model's last row, a table goes on with new ones. They may recur as often as the held ones do.
    if has_grown and _is_by_chance(equal, old):
        return Match(np.arange(len(given)) >= first)
    if (unclear := equal if known is None else known[first:]).any():
        raise unclear_rows(
            f"{unclear.sum():,} rows of {source.name}, first row "
            f"{describe_index(source.row_labels, first + int(unclear.argmax()))}, are like rows that the model "
            "holds, but no label of their own says whether they are the same samples"
        )
    return Match(np.arange(len(given)) >= first)


def _held_run(old: np.ndarray, given: np.ndarray, ends: np.ndarray, bits: np.ndarray) -> range:
    """The longest run of old rows that begins `given`, and lasts to its end or to that of a held table.

    It is empty unless it is beyond chance.
    """
    starts = np.flatnonzero(old == given[0])
    if not len(starts):
        return range(0)
    lengths = _common_lengths(old, given, starts)
    table_ends = np.r_[0, ends][np.searchsorted(ends, starts + lengths, "right")]
    lengths = np.where(lengths == len(given), lengths, table_ends - starts)
    # Of equally long runs, the one at the model's end is what a sliding window would hold.
    best = len(starts) - 1 - lengths[::-1].argmax()
    run = range(starts[best], starts[best] + lengths[best])
    places = 1 if run.stop == len(old) else len(old)
    return run if run and bits[run.start : run.stop].sum() >= _CONVINCING_BITS + np.log2(places) else range(0)


def _common_lengths(old: np.ndarray, given: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """How many rows from each start equal the first of `given`, by bisection on sums that weigh each row's place."""
    powers = np.full(len(old), ODD_MULTIPLIER).cumprod()
    powers = np.r_[np.uint64(1), powers[:-1]]
    old_sums, sums = (
        np.r_[np.uint64(0), (rows * powers[: len(rows)]).cumsum()] for rows in (old, given[: len(old)])
    )
    low, high = np.ones(len(starts), int), np.minimum(len(old) - starts, len(given))
    while (low < high).any():
        middle = (low + high + 1) // 2
        same = old_sums[starts + middle] - old_sums[starts] == sums[middle] * powers[starts]
        low, high = np.where(same, middle, low), np.where(same, high, middle - 1)
    return low


def _surprises(old: np.ndarray) -> np.ndarray:
    """`−log₂` of the chance that a new row equals each old one, by Good and Turing. A repeat is no surprise."""
    _, kinds, counts = np.unique(old, return_inverse=True, return_counts=True)
    recurring = min(1, (2 * (counts == 2).sum() + 1) / ((counts == 1).sum() + 1))
    bits = -np.log2((counts[kinds] - 1 + recurring) / len(old))
    bits[1:][old[1:] == old[:-1]] = 0
    return bits


def _is_by_chance(equal: np.ndarray, old: np.ndarray) -> bool:
    """Whether no more rows equal an old one than new rows of the same kind would."""
    repeated = len(old) - (np.unique(old, return_counts=True)[1] == 1).sum()
    expected = len(equal) * repeated / len(old)
    return bool(equal.sum() <= expected + 5 * np.sqrt(expected + 2 * expected**2 / max(repeated, 1)))


def _numbered(digests: np.ndarray) -> np.ndarray:
    """Digests that also tell a row's first occurrence from its second, and so on."""
    order = digests.argsort(kind="stable")
    occurrences = np.empty(len(digests), np.uint64)
    occurrences[order] = np.arange(len(digests)) - digests[order].searchsorted(digests[order])
    return digests + mix(occurrences, ODD_MULTIPLIER)
