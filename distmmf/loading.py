"""Open a stored result, of whichever kind it is."""

from __future__ import annotations

from os import PathLike
from pkgutil import resolve_name
from typing import Any

from distmmf.errors import InputError
from distmmf.store import Contents, read_store

# A store's kind, and the function that turns its contents into a result. Each imports only what it needs.
_READERS = {
    "mmf": "distmmf.mmf.result.factorization:Factorization.from_contents",
    "compressed": "distmmf.compression.result:Compressed.from_contents",
    "ppca": "distmmf.ppca.estimators:from_contents",
    "factor_analysis": "distmmf.ppca.estimators:from_contents",
}


def load(store: str | PathLike[str]) -> Any:
    """Read the current generation of a result store, and verify it.

    Parameters
    ----------
    store : path or URL
        Where a job, or a result's `save`, wrote.

    Returns
    -------
    Factorization, Compressed, PPCA or FactorAnalysis

    Raises
    ------
    DamagedStoreError
        If the store is incomplete, fails a checksum, or holds no valid result.
    """
    return from_contents(read_store(store))


def from_contents(contents: Contents) -> Any:
    kind = str(contents.attrs.get("kind"))
    if kind not in _READERS:
        raise InputError(f"The store's kind is {kind!r}, but this version loads only {', '.join(_READERS)}.")
    return resolve_name(_READERS[kind])(contents)
