"""Trees of named arrays, as Zarr, HDF5 and NetCDF hold them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from distmmf.errors import InputError, TryAgainError
from distmmf.sources.boxes import BoxReader
from distmmf.store.files import concurrently


class Node:
    """A group or an array. Nothing below it is looked at until it is asked for."""

    native: Any = None
    """The object of its library."""
    attrs: Mapping[str, Any] = {}
    shape: tuple[int, ...] = ()
    dtype: np.dtype | None = None
    """None for a group."""
    dims: tuple[str, ...] | None = None
    is_netcdf = False
    is_slow = False
    """Whether finding a member takes a request, so that it pays to find several at once."""

    def names(self) -> list[str]:
        """A group's members."""
        return []

    def find(self, path: str) -> Node | None:
        """What lies at a path below a group."""
        return None

    def load(self) -> np.ndarray:
        raise InputError("a group was found where an array belongs")

    def open(self, name: str) -> BoxReader:
        raise InputError(f"{name} is a group, not an array")


def choose_variable(shapes: Mapping[str, tuple[int, ...] | None], wanted: str | None, name: str) -> str:
    """The variable asked for, or else the only one with two dimensions or more. Unreadable ones have no shape."""
    candidates = [key for key, shape in shapes.items() if shape is None or len(shape) >= 2]
    if wanted is not None and wanted.strip("/") in shapes:
        return wanted.strip("/")
    if wanted is None and len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise InputError(f"{name} holds no array with rows and columns")
    listed = ", ".join(f"{key!r} {shapes[key] or '(unreadable)'}" for key in sorted(candidates)[:12])
    fault = "several arrays" if wanted is None else f"no variable {wanted!r}"
    raise InputError(f"{name} has {fault}; choose with --variable (variable=) among {listed}")


def member(group: Node, path: str, name: str) -> Node:
    if (node := group.find(path)) is None:
        raise InputError(f"{name} is half written or damaged: it has no {path!r}")
    return node


def members(group: Node, names: list[str]) -> dict[str, Node | None]:
    """The members of these names, with None for each that is there but cannot be opened."""

    def opened(name: str) -> dict[str, Node | None]:
        try:
            return {name: node} if (node := group.find(name)) else {}
        except TryAgainError:
            raise
        except Exception:
            return {name: None}

    found = concurrently(opened, names) if group.is_slow else map(opened, names)
    return {name: node for each in found for name, node in each.items()}
