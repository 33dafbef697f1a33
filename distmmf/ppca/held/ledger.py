"""What a model remembers of the rows that it holds: each one's digest and label, and the tables they came in."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from distmmf.sources import Source
from distmmf.sources.protocol import digest

MOST_ROWS_UNASKED = 2**24
"""A fit that is not meant for appending records its rows up to this many, which take 128 MB."""


@dataclass(frozen=True)
class Ledger:
    """The recorded rows, in the order in which they were added. A model may also hold rows without a record."""

    digests: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    labels: np.ndarray | None = None
    """None unless every row had one."""
    tables: list[dict[str, Any]] = field(default_factory=list)
    """Each table's `name`, its count of `rows`, the `end` of its new rows in the ledger, its `tail`, and the `recipe`
    that it was read by. If all its rows lie there in one run, it also has the `marks` of its chunks."""

    def extended(
        self, source: Source, digests: np.ndarray, new: np.ndarray, tail: dict[str, Any] | None
    ) -> Ledger:
        """With those rows of a table that the mask `new` picks."""
        labels = None if source.row_labels is None else source.row_labels[new]
        if len(self.digests):
            labels = (
                None if labels is None or self.labels is None else np.concatenate(alike(self.labels, labels))
            )
        added, rows = digests if new.all() else digests[new], len(digests)
        joined = np.concatenate([self.digests, added]) if len(self.digests) else added
        table = {"name": source.name, "rows": rows, "end": len(joined), "tail": tail}
        table["recipe"] = source.recipe and asdict(source.recipe)
        if np.array_equal(joined[-rows:], digests):
            table["marks"] = _marks(source, rows)
        # Only a name's latest table is looked at again.
        earlier = [
            {key: each[key] for key in ("name", "rows", "end")} if each["name"] == source.name else each
            for each in self.tables
        ]
        return Ledger(joined, labels, [*earlier, table])

    def latest(self, name: str) -> dict[str, Any]:
        """The record of the last table of that name; empty if there was none."""
        return next((table for table in reversed(self.tables) if table["name"] == name), {})

    def unchanged_digests(self, source: Source) -> np.ndarray:
        """Those of the leading rows of a grown store whose chunks have not been written since, and need no reading."""
        table = self.latest(source.name)
        if not table.get("marks") or table["marks"] != _marks(source, table["rows"]):
            return self.digests[:0]
        return self.digests[table["end"] - table["rows"] :][: table["marks"]["rows"]]


def can_identify(labels: np.ndarray | None) -> bool:
    """Whether labels say which rows these are. Those that only count them, from 0 or 1, begin anew in each file."""
    if labels is None:
        return False
    if str(labels[0]) not in ("0", "1"):
        return True
    counts = int(labels[0]) + np.arange(len(labels))
    return not np.array_equal(labels, counts.astype(str) if labels.dtype.kind == "U" else counts)


def alike(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two sets of labels in one form, in which a date or a number is the same however its file wrote it."""
    if first.dtype.kind == second.dtype.kind != "U":
        return first, second
    return _as_text(first), _as_text(second)


def _as_text(labels: np.ndarray) -> np.ndarray:
    import pandas

    text = pandas.Series(labels.astype(str)).str.replace(r"^(\d{4}-\d\d-\d\d)T", r"\1 ", regex=True)
    text = text.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
    is_time = text.str.fullmatch(r"\d{4}-\d\d-\d\d \d\d:[\d:.]+")
    text[is_time] = (
        text[is_time]
        .str.replace(r"(?<=\.)(\d*?)0*$", r"\1", regex=True)
        .str.replace(r"( 00)?(:00)*\.?$", "", regex=True)
    )
    return text.to_numpy(str)


def _marks(source: Source, rows: int) -> dict[str, Any] | None:
    """A digest of the sizes and times of the chunks that lie wholly within the first `rows` rows, and their rows."""
    marks = source.marks()
    if not marks or len(axes := np.flatnonzero(marks["shape"] == source.shape[0])) != 1:
        return None
    height = int(marks["chunks"][axes[0]])
    within = marks["cells"][:, axes[0]] < rows // height
    listed = (marks[key][within] for key in ("cells", "sizes", "stamps", "change_times"))
    return {"rows": rows - rows % height, "digest": digest(source.origin, marks["chunks"], *listed)}
