"""What every output has in common: it is checked first, written under a lock, and published last."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, Self

from distmmf.errors import InputError
from distmmf.runtime import Runner
from distmmf.store.folder import Folder, Location, open_folder
from distmmf.store.lock import Lock
from distmmf.store.secrets import redact

WORK = ".distmmf"
"""The folder inside a store for the lock, the checkpoints and the draft."""
FILE_ENDINGS = {
    ".csv", ".tsv", ".txt", ".json", ".parquet", ".pq", ".feather", ".arrow", ".xlsx", ".mtx", ".npy", ".npz",
    ".nc", ".nc4", ".cdf", ".netcdf", ".h5", ".hdf5", ".h5ad", ".mat", ".pkl", ".pickle", ".joblib", ".rds",
    ".png", ".svg", ".pdf", ".html", ".zip", ".tar", ".gz", ".bz2", ".xz", ".zst",
}  # fmt: skip
"""A name with one of these promises a file of that format, so it never names a Zarr store."""


class Output(ABC):
    """A place that one job at a time writes. A reader finds the old output or the new, never a mixture."""

    lock: Lock
    job: str | None = None
    """The identity of the job whose output is there."""
    version: str | None = None
    """What tells the output that is there from all earlier ones."""
    is_taken = False

    def __init__(self, location: Location) -> None:
        self.folder = open_folder(location)
        self.work = self.folder / WORK

    @abstractmethod
    def _inspect(self) -> None:
        """Find out what is there, and refuse a place that must never be written."""

    @abstractmethod
    def read(self) -> Any:
        """Check all that is there, and return what `commit` did; `DamagedStoreError` if it should be made again."""

    @abstractmethod
    def commit(self, result: Any, job: str | None = None, runner: Runner | None = None) -> Any:
        """Publish a result in place of what is there."""

    def fingerprint(self) -> str:
        """Where a job writes is no part of its identity."""
        return type(self).__name__

    def check(self, inputs: Iterable[Location | None] = ()) -> None:
        """Refuse an output that is an input, holds one or lies in one, or that belongs to someone else."""
        for source in (open_folder(redact(os.fspath(source))) for source in inputs if source):
            if self.folder.contains(source):
                relation = "is" if self.folder.url == source.url else "holds"
                raise InputError(
                    f"{self.folder.url} {relation} the input, so it is never overwritten; choose another path"
                )
            if source.contains(self.folder):
                raise InputError(
                    f"{self.folder.url} lies inside the input; choose a path outside {source.url}"
                )
        self._inspect()

    @contextmanager
    def locked(self, inputs: Iterable[Location | None] = ()) -> Iterator[Self]:
        """Check the place and hold it. A place that gets no output is left as it was found."""
        self.check(inputs)
        is_new = self.folder.is_local and not self.folder.exists()
        try:
            with Lock(self.work, self.folder.url) as self.lock:
                # Another job may have finished here in the meantime.
                self._inspect()
                yield self
        finally:
            if is_new:
                self.folder.remove_if_empty()

    def require_vacant(self) -> None:
        if self.is_taken:
            raise InputError(
                f"{self.folder.url} already holds a result; use --overwrite (overwrite=True) to replace it"
            )

    def _require_store_name(self) -> None:
        if (suffix := ending(self.folder)) in FILE_ENDINGS:
            raise InputError(
                f"{self.folder.url} would be a Zarr store, not a {suffix} file; give it a name that ends in .zarr"
            )


def ending(place: Folder) -> str:
    """The part of a name that tells its format, in lower case."""
    return PurePosixPath(place.split()[1]).suffix.lower()
