"""Checks of the sizes that a header claims, before anything is allocated."""

from __future__ import annotations

from distmmf.errors import InputError
from distmmf.runtime import format_bytes, require_memory
from distmmf.runtime.memory import machine_memory


def check_claim(claim: str, needed: int, most_bytes: int, name: str) -> None:
    if needed > most_bytes:
        raise InputError(
            f"{name} claims {claim}, which takes at least {format_bytes(needed)}, more than the file holds; "
            "it is cut short or its header is damaged"
        )


def require_room(needed: int, name: str) -> None:
    require_memory(needed, machine_memory(), f"reading {name}", "store it as Zarr, which is read in pieces")
