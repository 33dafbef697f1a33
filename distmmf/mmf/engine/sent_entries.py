"""Sparse entries on their way, through scratch, to the group that holds their row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from distmmf.jobs.scratch import Scratch
from distmmf.jobs.shuffle import receive_parts, send_parts
from distmmf.kernels.entries import ENTRY, sort_entries
from distmmf.mmf.engine.route import Routing


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """NumPy concatenates records field by field, and plain numbers many times as fast."""
    return np.concatenate([np.empty(0, np.int64), *(part.view(np.int64) for part in parts)]).view(ENTRY)


def send(entries: np.ndarray, routing: Routing, scratch: Scratch, file: str) -> None:
    groups = routing.branch_of[entries["row"]] // routing.group_size
    entries, edges = sort_entries(entries, groups, len(routing.groups))
    parts = ((group, entries[edges[group] : edges[group + 1]].view(np.int64)) for group in routing.groups)
    send_parts(scratch, file, parts)


@dataclass(frozen=True)
class Sent:
    """The files that `send` wrote."""

    scratch: Scratch
    files: list[str]

    def receive(self, group: int, routing: Routing) -> Iterator[tuple[int, np.ndarray]]:
        """Each branch of a group, and its entries: sorted by column, with its rows numbered from 0."""
        entries = joined(receive_parts(self.scratch, self.files, group))
        branches, offset = routing.branches(group), routing.span(group).start
        entries["row"] = routing.place_of[entries["row"]] - offset
        entries, _ = sort_entries(entries, entries["column"].copy(), len(routing.rows))
        branch_of = routing.branch_of[routing.rows[routing.span(group)]] - branches.start
        entries, edges = sort_entries(entries, branch_of[entries["row"]], len(branches))
        for place, branch in enumerate(branches):
            own = entries[edges[place] : edges[place + 1]]
            own["row"] -= routing.branch_edges[branch] - offset
            yield branch, own
