"""Requests to remote storage: passing faults are retried, and the rest become errors that name their cause."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from distmmf.errors import InputError, TryAgainError

T = TypeVar("T")

log = logging.getLogger("distmmf")

PAUSES = (0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
"""The seconds before each new attempt, on average."""
_MOST_SECONDS = 20
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_REFUSING_STATUSES = {401, 403}
# Each storage library has exception classes of its own, but they name a broken connection alike.
_PASSING_WORDS = ("connect", "timeout", "payload", "incomplete", "responsestreaming")


def retrying(request: Callable[[], T], where: str, is_repeatable: bool = True) -> T:
    """What `request` returns. A lost connection, or a status such as 429 or 503, ends in `TryAgainError`.

    Refused credentials raise `InputError`, and any other exception passes through.
    """
    deadline = None
    for pause in (*PAUSES, None) if is_repeatable else (None,):
        try:
            return request()
        except (InputError, TryAgainError):
            raise
        except Exception as error:
            if refusal := next(filter(_is_refusal, _causes(error)), None):
                raise InputError(f"no access to {where}: {refusal}; check the credentials") from None
            if not (fault := next(filter(_is_passing, _causes(error)), None)):
                raise
            reason = str(fault) or type(fault).__name__
            # Some libraries have already retried for a long time.
            deadline = deadline or time.monotonic() + _MOST_SECONDS
            if pause is None or time.monotonic() > deadline:
                raise TryAgainError(
                    f"the storage at {where} keeps failing ({reason}); try again later"
                ) from error
            log.debug("Trying %s again: %s", where, reason)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
    raise AssertionError("the last attempt returns or raises")


def is_past_the_end(error: BaseException) -> bool:
    """Whether a request asked for a range that begins after its file's end."""
    return any(_status(cause) == 416 for cause in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """fsspec reports some faults as missing files, with the true one as the cause."""
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: Any) -> object:
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    statuses = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in statuses if isinstance(status, int)), None)


def _is_refusal(error: BaseException) -> bool:
    name = type(error).__name__
    is_denied = isinstance(error, PermissionError) or _status(error) in _REFUSING_STATUSES
    return is_denied or "Credentials" in name or "Certificate" in name


def _is_passing(error: BaseException) -> bool:
    names = " ".join(kind.__name__ for kind in type(error).__mro__).lower()
    return _status(error) in _PASSING_STATUSES or any(word in names for word in _PASSING_WORDS)
