"""The variables of a file that the user has opened with netCDF4."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from distmmf.sources.boxes import BoxReader, OpenArray
from distmmf.sources.readers.nodes import Node

# The NetCDF library is not thread-safe.
_LOCK = threading.Lock()


class NetcdfNode(Node):
    """A group or a variable. It gives values as they are stored, so that they decode as a file's do."""

    is_netcdf = True

    def __init__(self, node: Any) -> None:
        self.native, self.attrs = node, {name: node.getncattr(name) for name in node.ncattrs()}
        self._members: dict[str, Any] = {}
        if "variables" in dir(node):
            self._members = {**node.variables, **node.groups}
            return
        self.shape, self.dims = node.shape, node.dimensions
        self.dtype = np.dtype(object if node.dtype is str else node.dtype)
        self.chunks = chunks if isinstance(chunks := node.chunking(), list) else None

    def names(self) -> list[str]:
        return list(self._members)

    def find(self, path: str) -> Node | None:
        first, _, rest = path.partition("/")
        child = NetcdfNode(self._members[first]) if first in self._members else None
        return child.find(rest) if child and rest else child

    def load(self) -> np.ndarray:
        return self[...]

    def open(self, name: str) -> BoxReader:
        return OpenArray(self, name)

    def __getitem__(self, box: Any) -> np.ndarray:
        variable = self.native
        switches = variable.set_auto_mask, variable.set_auto_scale, variable.set_auto_chartostring
        with _LOCK:
            settings = variable.mask, variable.scale, variable.chartostring
            try:
                for switch in switches:
                    switch(False)
                return np.asarray(variable[box])
            finally:
                for switch, setting in zip(switches, settings, strict=True):
                    switch(setting)
