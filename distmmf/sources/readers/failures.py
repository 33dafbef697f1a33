"""What the formats' libraries raise, turned into errors of one line that say what to do."""

from __future__ import annotations

import errno
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distmmf.errors import ChangedInputError, InputError, TryAgainError

OWN_ERRORS = (InputError, TryAgainError, MemoryError)
_SYSTEM_FAULTS = ("EAGAIN", "EDQUOT", "EIO", "EMFILE", "ENOMEM", "ENOSPC", "ENOTCONN", "ESTALE", "ETIMEDOUT")


class NoRowsError(InputError):
    """A file holds nothing, or only a header."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Read a block of an input that has been opened, perhaps by another machine."""
    try:
        yield
    except OWN_ERRORS:
        raise
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"{this_process()} cannot read {name} ({reason(error)}); the input must stay in place, and every worker "
            "must see it at the same path or URL"
        ) from error
    except EOFError as error:
        raise ChangedInputError(
            f"{this_process()} finds {name} shorter than it was; run again once it is complete"
        ) from error
    except Exception as error:
        kind = TryAgainError if is_system_fault(error) else InputError
        raise kind(f"{this_process()} cannot read {name}: {reason(error)}") from error


def is_system_fault(error: Exception) -> bool:
    """Whether the machine failed, and not the data. Libraries raise OSError for both."""
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _SYSTEM_FAULTS


def reason(error: Exception) -> str:
    return " ".join(str(getattr(error, "strerror", None) or error).split())[:300] or type(error).__name__


def this_process() -> str:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return f"the worker at {distributed.get_worker().address} on {socket.gethostname()}"
    return "this process"
