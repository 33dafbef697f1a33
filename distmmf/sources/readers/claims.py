"""Checks of the sizes that a header claims, before anything is allocated."""

from __future__ import annotations

from typing import IO

from distmmf.errors import InputError
from distmmf.runtime import format_bytes, require_memory
from distmmf.runtime.memory import machine_memory
from distmmf.sources.readers.input_file import InputFile


def check_claim(claim: str, needed: int, most_bytes: int, name: str) -> None:
    if needed > most_bytes:
        raise InputError(
            f"{name} claims {claim}, which takes at least {format_bytes(needed)}, more than the file holds; "
            "it is cut short or its header is damaged"
        )


def require_room(needed: int, name: str) -> None:
    require_memory(needed, machine_memory(), f"reading {name}", "store it as Zarr, which is read in pieces")


def read_exactly(stream: IO[bytes], count: int, name: str) -> bytes:
    if len(data := stream.read(count)) < count:
        raise InputError(f"{name} ends early; it is cut short or its header is damaged")
    return data


def require_uncompressed(file: InputFile) -> None:
    if file.decompressor:
        raise InputError(f"{file.name} is compressed, so it cannot be read in blocks; unpack it first")
