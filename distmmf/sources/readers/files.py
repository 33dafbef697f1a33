"""Which reader a file needs."""

from __future__ import annotations

import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from distmmf.errors import InputError, TryAgainError
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers import cifti
from distmmf.sources.readers.failures import OWN_ERRORS, is_system_fault, reason
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.zarr_groups import ROOT_FILES, root_in_archive

_READERS = {
    "bed": ("plink", "read_genotypes"),
    "cifti": ("cifti", "read_cifti"),
    "condensed": ("condensed", "read_condensed"),
    "csv": ("text.tables", "read_text"),
    "edges": ("text.tables", "read_text"),
    "excel": ("text.workbooks", "read_excel"),
    "grm": ("plink", "read_relationships"),
    "hdf5": ("hdf5_files", "read_hdf5"),
    "matlab": ("matlab", "read_matlab"),
    "mtx": ("matrix_market", "read_matrix_market"),
    "netcdf3": ("classic_netcdf", "read_classic_netcdf"),
    "npy": ("numpy_files", "read_npy"),
    "npz": ("numpy_files", "read_npz"),
    "parquet": ("parquet", "read_parquet"),
    "zarr": ("zarr_groups", "read_zarr"),
}
_SIGNATURES = {b"\x89HDF": "hdf5", b"CDF\x01": "netcdf3", b"CDF\x02": "netcdf3", b"\x93NUMPY": "npy"}
_SIGNATURES |= {b"PAR1\x15": "parquet", b"\x6c\x1b": "bed", b"CDF\x05": "netcdf3"}
_SIGNATURES |= {b"MATLAB 5.0 MAT": "matlab", b"MATLAB 7.3 MAT": "matlab"} | dict.fromkeys(
    cifti.SIGNATURES, "cifti"
)
_SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".h5ad": "hdf5", ".nc": "hdf5", ".mtx": "mtx", ".npy": "npy"}
_SUFFIXES |= {".npz": "npz", ".parquet": "parquet", ".xlsx": "excel", ".xlsm": "excel"}
_SUFFIXES |= {".cool": "hdf5", ".mcool": "hdf5", ".mat": "matlab", ".nii": "cifti"}
_SUFFIXES |= dict.fromkeys((".cites", ".edgelist", ".edges", ".el"), "edges")
_ADVICE = {
    (".zip", ".tar", ".tgz", ".7z"): "is an archive; unpack it first",
    (".xls", ".ods"): "is in a spreadsheet format that is not read; save it as .xlsx or CSV",
    (".rds", ".rdata", ".rda"): "is in R's own format; export it with write.csv or Matrix::writeMM",
    (".hic",): "is in Juicer's format; convert it with hic2cool",
    (".pgen", ".bgen"): "holds genotypes in a format that is not read; convert it with plink2 --make-bed",
    (".pkl", ".pickle"): "is a pickle, which could run code; save it as .npy or Parquet",
}


def open_file(location: str | os.PathLike[str], role: Role, options: ReadOptions) -> Source:
    """Read the file or store at a path or URL. Whatever its library raises becomes a one-line error."""
    path, separator, inner = os.fspath(location).rpartition("cool::")
    if separator and not Path(location).exists():
        # Cooler names a matrix within a file so.
        location, options = f"{path}cool", replace(options, variable=f"{inner}/{options.variable or ''}")
    file, kind = InputFile.at(location), options.format
    if kind is not None and kind not in _READERS:
        raise InputError(f"{kind!r} is not a format; choose among {', '.join(_READERS)}")
    try:
        is_folder = _is_folder(file)
        kind = kind or (_folder_format(file) if is_folder else _file_format(file))
        if kind == "edges" and not is_folder and (holder := _file_format(file)) in ("parquet", "excel"):
            kind = holder
        options.require_use(kind, file.name)
        module, function = _READERS[kind]
        reader = getattr(import_module(f"{__package__}.{module}"), function)
        before = None if is_folder else file.place.mark()
        source = reader(file, role, replace(options, format="edges") if kind == "edges" else options)
        if not is_folder and file.place.mark() != before:
            raise TryAgainError(f"{file.name} changed while it was being read; run again once it is complete")
        return source.replace(origin=file.url)
    except OWN_ERRORS:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{file.name} is not {options.encoding.removesuffix('-sig')} text; "
            "pass --encoding (encoding=), such as cp1252 or utf-16, or --format if it is not text"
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
        raise InputError(f"{file.name} is empty")
    if file.url.endswith((".grm.bin", ".rel.bin")):
        return "grm"
    if start.lstrip(b"\xef\xbb\xbf% \r\n").lower().startswith(b"matrixmarket"):
        return "mtx"
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    if start.startswith(b"PK") and root_in_archive(file) is not None:
        return "zarr"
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
