"""Whether the workers see the driver's files, and run its version."""

import uuid
from functools import partial

from distmmf import __version__
from distmmf.errors import InputError, TryAgainError
from distmmf.runtime import Runner
from distmmf.store.folder import Folder

_PREFIX = "probe-"


def blind_worker(folder: Folder, runner: Runner) -> tuple[str, str] | None:
    """A worker that cannot read and write in an existing folder, and why not; None if all can."""
    if runner.in_process:
        return None
    probe = f"{_PREFIX}{uuid.uuid4().hex}"
    folder.write(f"{probe}/driver", [])
    outcomes = runner.everywhere(partial(_probe, folder, probe, __version__))
    folder.remove(probe)
    for worker, outcome in outcomes.items():
        if isinstance(outcome, ImportError):
            raise InputError(f"the worker at {worker} needs the driver's packages: {outcome}")
    return next(((worker, why) for worker, why in outcomes.items() if isinstance(why, str)), None)


def require_visible_scratch(folder: Folder, runner: Runner) -> None:
    if blind := blind_worker(folder, runner):
        raise InputError(
            f"the worker at {blind[0]} cannot use the scratch folder {folder.url} ({blind[1]}); "
            "point --scratch (scratch=) at a shared folder or an S3 URL"
        )


def _probe(folder: Folder, probe: str, version: str) -> str | ImportError | None:
    if version != __version__:
        return ImportError(f"it has distmmf {__version__}, not {version}")
    try:
        if folder.modified(f"{probe}/driver") is None:
            return "it does not see the driver's files"
        folder.write(f"{probe}/{uuid.uuid4().hex}", [])
    except (OSError, InputError, TryAgainError) as error:
        return str(error)
    return None
