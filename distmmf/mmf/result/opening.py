"""A factorization, whether it is given as such or as its store."""

from os import PathLike

from distmmf.errors import InputError
from distmmf.mmf.result.factorization import Factorization
from distmmf.store import read_store


def as_mmf(given: Factorization | str | PathLike[str]) -> Factorization:
    if isinstance(given, Factorization):
        return given
    if not isinstance(given, str | PathLike):
        raise InputError(f"This needs an MMF or its store, not a {type(given).__name__}.")
    contents = read_store(given)
    if (kind := contents.attrs.get("kind")) != "mmf":
        raise InputError(f"This needs an MMF or its store, not a store of the kind {kind!r}.")
    return Factorization.from_contents(contents)
