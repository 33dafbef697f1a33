"""Signals and failures, turned into one line and an exit code."""

import atexit
import errno
import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from types import FrameType

import click

from distmmf.errors import (
    DamagedStoreError,
    InputError,
    NotAccurateEnoughError,
    TooLargeError,
    TryAgainError,
    is_disk_full,
)

UNEXPECTED, BAD_INPUT, TOO_LARGE, DAMAGED, NOT_ACCURATE, TRY_AGAIN = 1, 2, 3, 4, 5, 75

_CODES: list[tuple[type[Exception], int]] = [
    (TooLargeError, TOO_LARGE),
    (MemoryError, TOO_LARGE),
    (DamagedStoreError, DAMAGED),
    (NotAccurateEnoughError, NOT_ACCURATE),
    (InputError, BAD_INPUT),
    (TryAgainError, TRY_AGAIN),
    (OSError, TRY_AGAIN),
]
# Waiting does not mend a path. Nor does it mend an error without a number, as decompressors raise for damaged data.
_LASTING_ERRORS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)
_LASTING_NUMBERS = (None, errno.ENAMETOOLONG, errno.ELOOP, errno.EROFS, errno.EINVAL)
_STOPPING = (signal.SIGINT, signal.SIGTERM)
_SECONDS_TO_STOP = 3


class _Stopped(SystemExit):
    """Raised on a signal, so that the job cleans up. By itself, SIGTERM would skip every `finally`."""


def _raise_stopped(number: int, frame: FrameType | None) -> None:
    for stopping in _STOPPING:
        signal.signal(stopping, lambda *_: _exit_stopped(number))
    raise _Stopped(number)


def _enforce_deadline(signals: socket.socket) -> None:
    """Exit soon after a signal, even if a kernel or the cleaning up hangs. Checkpoints and commits are atomic."""
    while (number := signals.recv(1)[0]) not in _STOPPING:
        pass
    time.sleep(_SECONDS_TO_STOP)
    _exit_stopped(number)


def _stop_on_signals() -> None:
    # Python's resource tracker inherits this filter. Without it, it complains of the semaphores of killed workers.
    sys.warnoptions.append("ignore:resource_tracker")
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.detach())
    threading.Thread(target=_enforce_deadline, args=[signals], daemon=True).start()
    for stopping in _STOPPING:
        signal.signal(stopping, _raise_stopped)


def _exit_stopped(number: int) -> None:
    for worker in multiprocessing.active_children():
        worker.kill()
    os.write(2, f"Stopped by {signal.Signals(number).name}. The same command resumes the job.\n".encode())
    # A normal exit would wait for the tasks still running on threads.
    os._exit(128 + number)


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, click.ClickException):
        return error.exit_code, error.format_message()
    code = next((code for kind, code in _CODES if isinstance(error, kind)), UNEXPECTED)
    if isinstance(error, OSError) and not isinstance(error, ConnectionError | TimeoutError):
        code = BAD_INPUT if isinstance(error, _LASTING_ERRORS) or error.errno in _LASTING_NUMBERS else code
    if code == UNEXPECTED:
        return code, "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, OSError) and is_disk_full(error):
        return (
            code,
            f"the disk is full at {error.filename or 'the output'}; free some space and run the job again",
        )
    if isinstance(error, OSError) and error.filename:
        return code, f"{error.filename}: {error.strerror}"
    return code, " ".join(str(error).splitlines()) or type(error).__name__


def run_to_exit(command: click.Command) -> None:
    """Run a click command as the whole of this process."""
    _stop_on_signals()
    # Collecting the libraries' objects at the exit would add a fifth of a second to every command.
    atexit.register(gc.freeze)
    try:
        sys.exit(command.main(prog_name="distmmf", standalone_mode=False))
    except _Stopped as stopped:
        _exit_stopped(stopped.args[0])
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        sys.exit(BAD_INPUT)
    except Exception as error:
        from distmmf.store import redact

        code, message = _explain(error)
        click.echo(f"Error: {redact(message)}", err=True)
        sys.exit(code)
