"""Where a resumable job keeps its scratch, and for how long."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from distmmf.errors import ChangedInputError, InputError, NotAccurateEnoughError, TryAgainError
from distmmf.jobs.records import RECORDS
from distmmf.store.folder import Folder, Location, open_folder
from distmmf.store.generations import WORK, Output, digest
from distmmf.store.lock import Lock

log = logging.getLogger("distmmf")

_PREFIX = "checkpoints-"


@contextmanager
def checkpoint_folder(job: str, output: Output | None, scratch: Location | None) -> Iterator[Folder]:
    """The locked folder of one job, under `scratch` or else in the output.

    It outlives only those failures that running the job again can get past.
    """
    with ExitStack() as stack:
        homes = [output.folder / WORK] if output else []
        if scratch is not None:
            homes.append(open_folder(scratch) / f"distmmf-{digest(output.folder.url) if output else job}")
            stack.callback(homes[-1].remove_if_empty)
        lock = output.lock if output else stack.enter_context(Lock(homes[-1], homes[-1].url))
        folder = homes[-1] / f"{_PREFIX}{job}"
        _discard_others(folder, homes)
        is_resumed = bool(folder.names())
        try:
            yield folder
        except (ChangedInputError, NotAccurateEnoughError):
            _discard(folder, lock)
            raise
        except InputError:
            # A mistyped memory limit must not cost the work of earlier runs.
            if not is_resumed:
                _discard(folder, lock)
            raise
        _discard(folder, lock)


def _discard_others(folder: Folder, homes: list[Folder]) -> None:
    for other in (home / name for home in homes for name in home.names() if name.startswith(_PREFIX)):
        if other.url != folder.url:
            log.info("Discarding the checkpoints of a job with other input or options")
            remove_checkpoints(other)


def _discard(folder: Folder, lock: Lock) -> None:
    with suppress(OSError, TryAgainError):
        if lock.is_held():
            remove_checkpoints(folder)


def remove_checkpoints(folder: Folder) -> None:
    """The records go first, so that a kill in between leaves none that points at missing data."""
    folder.remove(RECORDS)
    folder.remove()
