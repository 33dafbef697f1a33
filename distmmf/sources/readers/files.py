"""Which reader a file needs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from distmmf.errors import InputError, TryAgainError
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers import cifti
from distmmf.sources.readers.classic_netcdf import read_classic_netcdf
from distmmf.sources.readers.condensed import read_condensed
from distmmf.sources.readers.failures import OWN_ERRORS, NoRowsError, is_system_fault, reason
from distmmf.sources.readers.hdf5 import read_hdf5
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.matlab import read_matlab
from distmmf.sources.readers.matrix_market import read_matrix_market
from distmmf.sources.readers.numpy_files import read_npy, read_npz
from distmmf.sources.readers.parquet import read_parquet
from distmmf.sources.readers.plink import read_genotypes, read_relationships
from distmmf.sources.readers.text.tables import read_text
from distmmf.sources.readers.text.workbooks import read_excel
from distmmf.sources.readers.zarr_groups import ROOT_FILES, read_zarr, root_in_archive


class Format(NamedTuple):
    """A reader, and how its files are known: by their first bytes, or else by their ending."""

    read: Callable[[InputFile, Role, ReadOptions], Source]
    signatures: tuple[bytes, ...] = ()
    suffixes: tuple[str, ...] = ()


FORMATS = {
    "bed": Format(read_genotypes, (b"\x6c\x1b",)),
    "cifti": Format(cifti.read_cifti, cifti.SIGNATURES, (".nii",)),
    "condensed": Format(read_condensed),
    "csv": Format(read_text),
    "edges": Format(read_text, (), (".cites", ".edgelist", ".edges", ".el")),
    "excel": Format(read_excel, (), (".xlsx", ".xlsm")),
    "grm": Format(read_relationships),
    "hdf5": Format(read_hdf5, (b"\x89HDF",), (".h5", ".hdf5", ".h5ad", ".nc", ".cool", ".mcool")),
    "matlab": Format(read_matlab, (b"MATLAB 5.0 MAT", b"MATLAB 7.3 MAT"), (".mat",)),
    "mtx": Format(read_matrix_market, (), (".mtx",)),
    "netcdf3": Format(read_classic_netcdf, (b"CDF\x01", b"CDF\x02", b"CDF\x05")),
    "npy": Format(read_npy, (b"\x93NUMPY",), (".npy",)),
    "npz": Format(read_npz, (), (".npz",)),
    "parquet": Format(read_parquet, (b"PAR1\x15",), (".parquet",)),
    "zarr": Format(read_zarr),
}
_ADVICE = {
    (".zip", ".tar", ".tgz", ".7z"): "is an archive; unpack it first",
    (".xls", ".ods"): "is in a spreadsheet format that is not read; save it as .xlsx or CSV",
    (".rds", ".rdata", ".rda"): "is in R's own format; export it with write.csv or Matrix::writeMM",
    (".feather", ".arrow", ".orc"): "is in a format of tables that is not read; save it as Parquet",
    (".zst",): "is compressed with Zstandard; unpack it first",
    (".hic",): "is in Juicer's format; convert it with hic2cool",
    (".pgen", ".bgen"): "holds genotypes in a format that is not read; convert it with plink2 --make-bed",
    (".grm.N.bin",): "counts the variants behind each relationship; give the .grm.bin file beside it",
    (".grm.bin.1", ".rel.bin.1"): "is one part of a matrix; join the parts in their order with cat",
    (".pkl", ".pickle"): "is a pickle, which could run code; save it as .npy or Parquet",
}


def open_file(location: str | os.PathLike[str], role: Role, options: ReadOptions) -> Source:
    """Read the file or store at a path or URL. Whatever its library raises becomes a one-line error."""
    path, separator, inner = os.fspath(location).rpartition("cool::")
    if separator and not Path(location).exists():
        # Cooler names a matrix within a file so.
        location, options = f"{path}cool", replace(options, variable=f"{inner}/{options.variable or ''}")
    file, kind = InputFile.at(location), options.format
    if kind is not None and kind not in FORMATS:
        raise InputError(f"{kind!r} is not a format; choose among {', '.join(FORMATS)}")
    try:
        is_folder = _is_folder(file)
        kind = kind or (_folder_format(file) if is_folder else _file_format(file))
        if kind == "edges" and not is_folder and (holder := _file_format(file)) in ("parquet", "excel"):
            kind = holder
        options.require_use(kind, file.name)
        before = None if is_folder else file.place.mark()
        source = FORMATS[kind].read(
            file, role, replace(options, format="edges") if kind == "edges" else options
        )
        if not is_folder and file.place.mark() != before:
            raise TryAgainError(f"{file.name} changed while it was being read; run again once it is complete")
        return source.replace(origin=file.url)
    except OWN_ERRORS:
        raise
    except UnicodeError as error:
        otherwise = "save the distances as .npy" if kind == "condensed" else "--format"
        raise InputError(
            f"{file.name} is not {options.encoding.removesuffix('-sig')} text; "
            f"pass --encoding (encoding=), such as cp1252 or utf-16, or {otherwise} if it is not text"
        ) from error
    except Exception as error:
        # Each library has exceptions of its own.
        if isinstance(error, FileNotFoundError) and kind is None:
            raise InputError(f"{file.name} does not exist") from None
        if is_system_fault(error):
            raise TryAgainError(f"reading {file.name} failed: {reason(error)}") from error
        raise InputError(
            f"cannot read {file.name}{f' as {kind}' if kind else ''}: {reason(error)}"
        ) from error


def _is_folder(file: InputFile) -> bool:
    if file.is_local:
        if Path(file.url).exists() and not (Path(file.url).is_dir() or Path(file.url).is_file()):
            raise InputError(
                f"{file.name} is a pipe or a device, which cannot be read twice; save it to a file"
            )
        return Path(file.url).is_dir()
    if file.url.startswith("reference:"):
        return True
    if file.url.startswith("http"):
        return ".zarr" in file.url and file.suffix != ".zip"
    if not (is_file := file.place.is_file()) and not file.place.exists():
        raise FileNotFoundError(file.url)
    return not is_file


def _folder_format(file: InputFile) -> str:
    folder = Path(file.url)
    if not file.is_local or any((folder / name).exists() for name in ROOT_FILES):
        return "zarr"
    raise InputError(f"{file.name} is a folder but no Zarr store, or one that is still being written")


def _file_format(file: InputFile) -> str:
    with file.open() as stream:
        start = stream.read(32)
    if not start:
        raise NoRowsError(f"{file.name} is empty")
    if re.search(r"\.(grm|rel|king|dist|mdist|mibs)\.bin(\.gz)?$", file.url):
        return "grm"
    if start.lstrip(b"\xef\xbb\xbf% \r\n").lower().startswith(b"matrixmarket"):
        return "mtx"
    for kind, form in FORMATS.items():
        if start.startswith(form.signatures):
            return kind
    if start.startswith(b"PK") and root_in_archive(file) is not None:
        return "zarr"
    for suffixes, advice in _ADVICE.items():
        if file.suffix in suffixes or file.url.endswith(suffixes):
            raise InputError(f"{file.name} {advice}")
    return next((kind for kind, form in FORMATS.items() if file.suffix in form.suffixes), "csv")


def read_lines(location: str | os.PathLike[str], encoding: str) -> list[str]:
    """The lines of a small text, without blank ones."""
    file = InputFile.at(location)
    try:
        with file.open_text(encoding) as text:
            return [line.strip() for line in text if line.strip()]
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {file.name}: {error}") from error
