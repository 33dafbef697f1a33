"""Which reader a file needs."""

from __future__ import annotations

import errno
import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from distmmf.errors import InputError, TryAgainError
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.byte_ranges import file_mark
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.text.edges import SUFFIXES

_READERS = {
    "bed": ("plink", "read_genotypes"),
    "csv": ("text.tables", "read_text"),
    "edges": ("text.tables", "read_text"),
    "excel": ("text.tables", "read_excel"),
    "grm": ("plink", "read_relationships"),
    "hdf5": ("containers", "read_hdf5"),
    "mtx": ("matrix_market", "read_matrix_market"),
    "netcdf3": ("containers", "read_classic_netcdf"),
    "npy": ("numpy_files", "read_npy"),
    "npz": ("numpy_files", "read_npz"),
    "parquet": ("parquet", "read_parquet"),
    "zarr": ("containers", "read_zarr"),
}
_SIGNATURES = {b"\x89HDF": "hdf5", b"CDF\x01": "netcdf3", b"CDF\x02": "netcdf3", b"\x93NUMPY": "npy"}
_SIGNATURES |= {b"PAR1\x15": "parquet", b"%%MatrixMarket": "mtx", b"\x6c\x1b": "bed"}
_SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".h5ad": "hdf5", ".nc": "hdf5", ".mtx": "mtx", ".npy": "npy"}
_SUFFIXES |= {".npz": "npz", ".parquet": "parquet", ".xlsx": "excel", ".xlsm": "excel"}
_SUFFIXES |= dict.fromkeys(SUFFIXES, "edges")
_ADVICE = {
    (".zip", ".tar", ".tgz", ".7z"): "is an archive; unpack it first",
    (".xls", ".ods"): "is in a spreadsheet format that is not read; save it as .xlsx or CSV",
    (".rds", ".rdata", ".rda"): "is in R's own format; export it with write.csv or Matrix::writeMM",
    (".mat",): "is a MATLAB file; export it with writematrix or h5write",
    (".pkl", ".pickle"): "is a pickle, which could run code; save it as .npy or Parquet",
}
_ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")


def open_file(location: str | os.PathLike[str], role: Role, options: ReadOptions) -> Source:
    """Read the file or store at a path or URL. Whatever its library raises becomes a one-line error."""
    file, kind = InputFile.at(location), options.format
    if kind is not None and kind not in _READERS:
        raise InputError(f"{kind!r} is not a format; choose among {', '.join(_READERS)}")
    try:
        is_folder = _is_folder(file)
        kind = kind or (_folder_format(file) if is_folder else _file_format(file))
        options.require_use(kind, file.name)
        module, function = _READERS[kind]
        reader = getattr(import_module(f"{__package__}.{module}"), function)
        before = None if is_folder else file_mark(file.url)
        source = reader(file, role, replace(options, format="edges") if kind == "edges" else options)
        if not is_folder and file_mark(file.url) != before:
            raise TryAgainError(f"{file.name} changed while it was being read; run again once it is complete")
        return source.replace(origin=file.url)
    except (InputError, TryAgainError, MemoryError):
        raise
    except UnicodeError as error:
        raise InputError(
            f"{file.name} is not {options.encoding.removesuffix('-sig')} text; "
            "pass --encoding (encoding=), such as cp1252 or utf-16, or --format if it is not text"
        ) from error
    except Exception as error:
        # Each library has exceptions of its own.
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())[:300]
        if isinstance(error, FileNotFoundError) and kind is None:
            raise InputError(f"{file.name} does not exist") from None
        is_transient = any(word in type(error).__name__ for word in ("Connect", "Timeout"))
        if is_transient or getattr(error, "errno", None) == errno.ENOSPC:
            raise TryAgainError(f"reading {file.name} failed: {reason}") from error
        raise InputError(f"cannot read {file.name}{f' as {kind}' if kind else ''}: {reason}") from error


def _is_folder(file: InputFile) -> bool:
    if file.is_local:
        if Path(file.url).exists() and not (Path(file.url).is_dir() or Path(file.url).is_file()):
            raise InputError(
                f"{file.name} is a pipe or a device, which cannot be read twice; save it to a file"
            )
        return Path(file.url).is_dir()
    from fsspec import url_to_fs

    filesystem, path = url_to_fs(file.url, use_listings_cache=False)
    return (
        ".zarr" in file.url if file.url.startswith("http") else filesystem.info(path)["type"] == "directory"
    )


def _folder_format(file: InputFile) -> str:
    folder = Path(file.url)
    if not file.is_local or any((folder / name).exists() for name in _ZARR_METADATA):
        return "zarr"
    if any(folder.glob("*.parquet")):
        return "parquet"
    raise InputError(f"{file.name} is a folder but no Zarr store, or one that is still being written")


def _file_format(file: InputFile) -> str:
    with file.open() as stream:
        start = stream.read(16)
    if not start:
        raise InputError(f"{file.name} is empty")
    if file.url.endswith((".grm.bin", ".rel.bin")):
        return "grm"
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    for suffixes, advice in _ADVICE.items():
        if file.suffix in suffixes:
            raise InputError(f"{file.name} {advice}")
    return _SUFFIXES.get(file.suffix, "csv")


def read_lines(location: str | os.PathLike[str], encoding: str) -> list[str]:
    """The lines of a small text, without blank ones."""
    file = InputFile.at(location)
    try:
        with file.open_text(encoding) as text:
            return [line.strip() for line in text if line.strip()]
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {file.name}: {error}") from error
