"""What tells one job from another: its function, and everything that the function was given.

The identity is taken from the function itself, so no caller lists arguments and none can be forgotten.
"""

import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_128

from distmmf import __version__
from distmmf.errors import ChangedInputError

_HASHED_BYTES = 4 << 20
_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, np.ndarray})


class Fingerprinted(Protocol):
    """An object that knows its own digest, such as a source or a stored array."""

    def fingerprint(self) -> str: ...


def _has_fingerprint(value: object) -> bool:
    return type(value) not in _PLAIN_TYPES and callable(getattr(type(value), "fingerprint", None))


class Identity:
    """The inputs that a function can reach, and on request a digest of all that it can reach."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._parts = list(_parts(function))
        self._inputs = {id(part): part for part in self._parts if _has_fingerprint(part)}
        self._fingerprints: dict[int, str] = {}

    @property
    def origins(self) -> list[str]:
        """The paths and URLs that the job reads."""
        files: list[Any] = [part for part in self._inputs.values() if getattr(part, "origin", None)]
        return [origin for part in files for origin in (part.origin, *getattr(part, "other_origins", ()))]

    def digest(self) -> str:
        """A name for the job. Every input is watched from now on."""
        return _hash([__version__, *self._parts], self._watch)

    def watch_files(self) -> None:
        """Watch only the inputs that other programs can change. Those in memory would cost a pass."""
        for part in self._inputs.values():
            if getattr(part, "origin", None):
                self._watch(part)

    def require_unchanged(self) -> None:
        """Fail if a watched input is no longer what it was."""
        for key, fingerprint in self._fingerprints.items():
            if self._inputs[key].fingerprint() != fingerprint:
                name = getattr(self._inputs[key], "name", "the input")
                raise ChangedInputError(
                    f"{name} changed while it was being read; run again once it is complete"
                )

    def _watch(self, part: Fingerprinted) -> str:
        if id(part) not in self._fingerprints:
            self._fingerprints[id(part)] = part.fingerprint()
        return self._fingerprints[id(part)]


def digest_of(value: object) -> str:
    """A digest of any value, by its content."""
    return _hash(list(_parts(value)), lambda part: part.fingerprint())


def _parts(value: Any, enclosing: tuple[int, ...] = ()) -> Iterator[Any]:
    """The plain values, arrays and inputs that make up a value, in a fixed order."""
    if type(value) in _PLAIN_TYPES:
        yield value
        return
    if id(value) in enclosing:
        return
    if _has_fingerprint(value):
        yield value
        members: Any = [getattr(value, name, None) for name in ("row_labels", "column_labels", "layout")]
    elif (members := _members(value)) is None:
        yield value
        return
    yield f"{type(value).__name__} of {len(members)}"
    for member in members:
        yield from _parts(member, (*enclosing, id(value)))


def _members(value: Any) -> list[Any] | None:
    """What a container, a function or one of our own objects holds; None for any other value."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        place = f"{value.__module__}.{value.__qualname__}"
        if value.__name__ == "<lambda>":
            place += f":{value.__code__.co_firstlineno}"
        return [place, value.__defaults__, value.__kwdefaults__, *_captured(value)]
    if type(value).__module__.startswith("distmmf.") and hasattr(value, "__dict__"):
        # What an object has cached depends on its past, not on what it is.
        cached = {
            name for name in vars(value) if isinstance(getattr(type(value), name, None), cached_property)
        }
        return [{name: member for name, member in vars(value).items() if name not in cached}]
    return None


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        # A variable that is assigned only later has no value yet.
        with suppress(ValueError):
            yield cell.cell_contents


def _hash(parts: list[Any], fingerprint: Callable[[Fingerprinted], str]) -> str:
    state = xxh3_128()
    for part in parts:
        if _has_fingerprint(part):
            part = fingerprint(part)
        for piece in _encode(part):
            state.update(piece)
        state.update(b"\0")
    return state.hexdigest()


def _encode(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is None or isinstance(value, str | int | float | slice | range):
        yield ascii(value).encode()
    elif type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "OT":
        yield ascii(value.tolist()).encode()
    elif type(value) in (np.ndarray, np.memmap):
        yield f"{value.dtype.str} {value.shape}".encode()
        rows = np.atleast_1d(value)
        step = max(1, _HASHED_BYTES * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), step):
            yield np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data
    else:
        try:
            yield pickle.dumps(value)
        except Exception:
            # Libraries refuse to be pickled in many ways. What cannot be compared counts as different.
            yield uuid.uuid4().bytes
