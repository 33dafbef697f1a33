"""Where a resumable job keeps its scratch and the draft of its output, and for how long."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from distmmf.errors import ChangedInputError, InputError, NotAccurateEnoughError, TryAgainError
from distmmf.jobs.identity import digest_of
from distmmf.jobs.records import RECORDS
from distmmf.store.files import concurrently
from distmmf.store.folder import Folder, Location, open_folder
from distmmf.store.lock import Lock
from distmmf.store.outputs import Output

log = logging.getLogger("distmmf")

_CHECKPOINTS, _DRAFT = "checkpoints-", "draft-"


@contextmanager
def job_folders(job: str, output: Output | None, scratch: Location | None) -> Iterator[tuple[Folder, Folder]]:
    """The locked folders of one job: its scratch, under `scratch` or else in the output, and its draft.

    They outlive only those failures that running the job again can get past.
    """
    with ExitStack() as stack:
        homes = _homes(job, output, scratch)
        stack.callback(homes[-1].remove_if_empty)
        lock = output.lock if output else stack.enter_context(Lock(homes[-1], homes[-1].url))
        folders = homes[-1] / f"{_CHECKPOINTS}{job}", homes[0] / f"{_DRAFT}{job}"
        if others := [other for other in _leftovers(homes) if other.url not in {own.url for own in folders}]:
            log.info("Discarding the checkpoints of a job with other input or options")
            _discard(others, lock)
        is_resumed = bool(folders[0].names())
        try:
            yield folders
        except (ChangedInputError, NotAccurateEnoughError):
            _discard([*folders], lock)
            raise
        except InputError:
            # A mistyped memory limit must not cost the work of earlier runs.
            if not is_resumed:
                _discard([*folders], lock)
            raise
        else:
            _discard([*folders], lock)
        finally:
            for folder in folders:
                folder.remove_if_empty()


def remove_leftovers(output: Output, scratch: Location | None) -> None:
    """Remove what a job left that was killed just after it had published its output."""
    homes = _homes("", output, scratch)
    _discard(_leftovers(homes), output.lock)
    homes[-1].remove_if_empty()


def remove_checkpoints(folder: Folder) -> None:
    """The records go first, so that a kill in between leaves none that points at missing data."""
    folder.remove(RECORDS)
    folder.remove()


def _homes(job: str, output: Output | None, scratch: Location | None) -> list[Folder]:
    homes = [output.work] if output else []
    if scratch is not None:
        homes.append(open_folder(scratch) / f"distmmf-{digest_of(output.folder.url) if output else job}")
    return homes


def _leftovers(homes: list[Folder]) -> list[Folder]:
    return [home / name for home in homes for name in home.names() if name.startswith((_CHECKPOINTS, _DRAFT))]


def _discard(folders: list[Folder], lock: Lock) -> None:
    with suppress(OSError, TryAgainError):
        if lock.is_held():
            concurrently(remove_checkpoints, folders)
