"""How a source was made from its input, so that a grown input can be made into the same kind of matrix."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from distmmf.sources.options import ReadOptions

Opener = TypeVar("Opener", bound=Callable[..., Any])

_READING_DEFAULTS = {field.name: field.default for field in fields(ReadOptions)}
_OF_ONE_INPUT = ("rows", "new_points")
"""These options would be wrong for a grown input."""


@dataclass(frozen=True)
class Recipe:
    """Plain JSON values, with no location of the input in them. Options at their defaults are left out."""

    input_kind: str
    """A file's ending, or an object's type."""
    reading: dict[str, Any]
    derivations: list[tuple[str, dict[str, Any]]]
    """The name and the options of each function that was then applied, such as `laplacian`."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Recipe:
        return cls(stored["input_kind"], stored["reading"], [tuple(step) for step in stored["derivations"]])

    def then(self, function: str, reading: dict[str, Any], parameters: dict[str, Any]) -> Recipe:
        """This recipe, followed by a call of `function`."""
        if self.derivations:
            recipe, parameters = self, parameters | reading
        else:
            recipe = replace(self, reading=self.reading | reading)
        if function.startswith("open_") and parameters.keys() <= {"labels"}:
            return recipe
        return replace(recipe, derivations=[*self.derivations, (function, parameters)])

    def gives_entries_of(self, other: Recipe) -> bool:
        """Whether the two would make the same entries of the same input."""
        return (self.derivations, self._entry_options) == (other.derivations, other._entry_options)

    @property
    def _entry_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.reading.items() if name not in ("labels", "allow_absent")}

    def __str__(self) -> str:
        def listed(options: dict[str, Any]) -> list[str]:
            return [f"{name}={value!r}" for name, value in options.items()]

        text = ", ".join(["input", *listed(self._entry_options)])
        for function, options in self.derivations:
            text = f"{function}({', '.join([text, *listed(options)])})"
        return text if self.derivations else f"open_matrix({text})"


def input_kind(data: Any) -> str:
    """What decides which reading options make sense for an input."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        data = data[0]
    if not isinstance(data, str | os.PathLike):
        return type(data).__name__
    name = Path(os.fspath(data).partition("?")[0]).name.lower()
    for packing in (".gz", ".bz2", ".xz", ".zst", ".zip"):
        name = name.removesuffix(packing)
    return Path(name).suffix


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The reading options, and the others."""
    reading = {name: value for name, value in options.items() if name in _READING_DEFAULTS}
    return reading, {name: value for name, value in options.items() if name not in reading}


def remembered(opener: Opener) -> Opener:
    """Make a function that opens or derives a source note its call in the source's `recipe`."""
    signature = inspect.signature(opener)
    defaults = _READING_DEFAULTS | {name: each.default for name, each in signature.parameters.items()}

    @wraps(opener)
    def remembering(*arguments: Any, **keywords: Any) -> Any:
        source, given = opener(*arguments, **keywords), dict(signature.bind(*arguments, **keywords).arguments)
        data = given.pop(next(iter(signature.parameters)))
        given |= given.pop("options", {})
        plain = {name: _as_json(name, value) for name, value in given.items() if name not in _OF_ONE_INPUT}
        options = {name: value for name, value in plain.items() if value != _as_json(name, defaults[name])}
        before = getattr(data, "recipe", None)
        before = before if isinstance(before, Recipe) else Recipe(input_kind(data), {}, [])
        recipe = before.then(opener.__name__, *split_options(options))
        return source if recipe == source.recipe else source.replace(recipe=recipe)

    return cast(Opener, remembering)


def _as_json(name: str, value: Any) -> Any:
    if name == "labels":
        # A list of labels cannot name new rows, and a URL may hold a secret.
        is_file = isinstance(value, str | os.PathLike) and "://" not in os.fspath(value)
        return str(Path(value).absolute()) if is_file else None
    if name == "dtype" and value is not None:
        return np.dtype(value).name
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(name, each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range | set | frozenset):
        return [_as_json(name, each) for each in value]
    return value if isinstance(value, int | float) else str(value)
