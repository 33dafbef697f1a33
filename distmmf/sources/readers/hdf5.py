"""The arrays of an HDF5 file, and so of NetCDF-4, which is HDF5 with dimension scales."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import prod
from pathlib import Path
from posixpath import basename
from typing import Any, NamedTuple

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import IN_MEMORY_BYTES
from distmmf.sources.boxes import Box, BoxReader, OpenArray, chunk_grid
from distmmf.sources.labels import find_sample_axis
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, digest
from distmmf.sources.readers import cf
from distmmf.sources.readers.datasets import read_dataset
from distmmf.sources.readers.failures import reading
from distmmf.sources.readers.hic import read_contacts
from distmmf.sources.readers.input_file import InputFile, import_extra
from distmmf.sources.readers.nodes import Node
from distmmf.sources.readers.raw import RawArray, file_fingerprint
from distmmf.sources.readers.single_cells import read_cell_ranger


def read_hdf5(file: InputFile, role: Role, options: ReadOptions) -> Source:
    with open_hdf5(file) as opened:
        return read_hdf5_group(Hdf5Node(opened, file), file.name, role, options)


def read_hdf5_group(root: Node, name: str, role: Role, options: ReadOptions) -> Source:
    """Hi-C contacts, Cell Ranger's counts, or else one of the named arrays."""
    if known := read_contacts(root, name, options.variable) or read_cell_ranger(root, name, options.variable):
        find_sample_axis(None, options.sample_dim, name)
        return known
    return read_dataset(root, name, role, options)


@contextmanager
def open_hdf5(file: InputFile) -> Iterator[Any]:
    h5py = import_extra("h5py", "netcdf", file.name)
    with suppress(ImportError):
        # It adds the compression filters that h5py lacks, such as Zstandard and Blosc.
        import hdf5plugin  # noqa: F401
    with ExitStack() as stack:
        target = file.url if _is_plain(file) else stack.enter_context(file.open())
        yield stack.enter_context(h5py.File(target, "r"))


def _is_plain(file: InputFile) -> bool:
    return file.is_local and not file.decompressor


class Hdf5Node(Node):
    """A member of `file`, or of a file that the user has opened if that is None."""

    def __init__(self, node: Any, file: InputFile | None, above: tuple[Any, ...] = ()) -> None:
        self.native, self._file, self._above = node, file, (*above, node)
        self.attrs = {name: _attribute(node, name) for name in node.attrs if not name.endswith("_LIST")}
        if hasattr(node, "dims"):
            self.shape, self.dtype = node.shape or (), node.dtype
            self.dims = _dimension_names(node)
            self.is_netcdf = node.dtype.kind in "iuf" and bool(
                "_NCProperties" in node.file.attrs or cf.is_default_fill(node.fillvalue, node.dtype)
            )

    def names(self) -> list[str]:
        """Soft links are left out, as they only give other names to what is there."""
        return [
            name
            for name in (() if self.dtype else self.native)
            if type(self.native.get(name, getlink=True)).__name__ != "SoftLink"
        ]

    def find(self, path: str) -> Node | None:
        first, _, rest = path.partition("/")
        if self.dtype or not first or (link := self.native.get(first, getlink=True)) is None:
            return None
        if hasattr(link, "filename"):
            self._require_local()
            if self.native.get(first) is None:
                raise InputError(
                    f"{first!r} is a link to {link.path!r} in {link.filename}, which cannot be opened"
                )
        node = self.native.get(first)
        if node is None or node in self._above or "not a netCDF variable" in str(_attribute(node, "NAME")):
            return None
        child = Hdf5Node(node, self._file, self._above)
        return child.find(rest) if rest else child

    def load(self) -> np.ndarray:
        return np.asarray(self.native[...])

    def open(self, name: str) -> BoxReader:
        dataset, file = self.native, self._file
        if dataset.is_virtual or dataset.external:
            self._require_local()
        if _is_plain(file) if file else dataset.nbytes > IN_MEMORY_BYTES and _can_reopen(dataset):
            # A link may have led to another file.
            file = InputFile.at(dataset.file.filename)
        parts, unwritten = _survey(dataset, name)
        offset = None if unwritten or not _is_native(dataset) else dataset.id.get_offset()
        reader: BoxReader
        if file is None:
            reader = OpenArray(dataset, name)
        elif offset and not file.decompressor:
            reader = RawArray(file, name, offset, dataset.shape, dataset.dtype)
        else:
            reader = Hdf5Array(file, dataset, name, parts)
        reader.unwritten_values, reader.origin = tuple(unwritten), file.url if file else None
        return reader

    def _require_local(self) -> None:
        if self._file and not _is_plain(self._file):
            raise InputError(
                f"{self._file.name} takes its values from other files, which HDF5 finds only beside a local, "
                "uncompressed file; copy them all to a folder"
            )


def _dimension_names(dataset: Any) -> tuple[str, ...] | None:
    scales = [
        basename(dim[0].name or "") if len(dim) else "" for dim in (dataset.dims if dataset.shape else ())
    ]
    return tuple(name or f"dim_{axis}" for axis, name in enumerate(scales)) if any(scales) else None


def _attribute(node: Any, name: str) -> Any:
    try:
        return node.attrs.get(name)
    except (OSError, TypeError):
        # h5py has no NumPy type for some attributes, none of which says how to read the values.
        return None


def _can_reopen(dataset: Any) -> bool:
    opened = dataset.file
    is_settled = opened.mode == "r" and opened.driver in ("sec2", "windows")
    return is_settled and dataset.name is not None and Path(opened.filename).is_file()


def _is_native(dataset: Any) -> bool:
    """Whether NumPy's type has the same bits as the stored one. HDF5 also has such types as 12-bit integers."""
    import h5py

    return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True))


class _Part(NamedTuple):
    """A dataset that supplies the values within a box of another. A file of raw values has no key."""

    file: InputFile
    key: str | None
    box: Box


class Hdf5Array(BoxReader):
    """A dataset that HDF5 decodes. The file is open only during a read."""

    def __init__(self, file: InputFile, dataset: Any, name: str, parts: list[_Part]) -> None:
        super().__init__(name, dataset.shape, dataset.dtype, dataset.chunks)
        self._file, self._key, self._parts = file, dataset.name, parts

    def fill(self, box: Box, out: np.ndarray) -> None:
        with reading(self.name), ExitStack() as stack:
            # HDF5 reads a part that it cannot open as the fill value, so each is opened here first.
            for file, key, own in self._parts:
                if key and all(a.start < b.stop and b.start < a.stop for a, b in zip(own, box, strict=True)):
                    stack.enter_context(open_hdf5(file))[key]
            out[...] = stack.enter_context(open_hdf5(self._file))[self._key][box]

    def fingerprint(self) -> str:
        files = dict.fromkeys([self._file, *(part.file for part in self._parts)])
        return digest(self._key, list(map(file_fingerprint, files)))


def _survey(dataset: Any, name: str, depth: int = 0) -> tuple[list[_Part], list[float]]:
    """The other datasets and files that a dataset's values come from, and what its unwritten entries read as."""
    parts: list[_Part] = []
    unwritten: list[float] = []
    if dataset.is_virtual:
        covered = 0
        for mapping in dataset.virtual_sources():
            first, last = mapping.vspace.get_select_bounds()
            with _mapped(dataset, mapping, name, depth) as source:
                inner, inner_unwritten = _survey(source, name, depth + 1)
                own = _Part(
                    InputFile.at(source.file.filename), source.name, tuple(map(slice, first, np.add(last, 1)))
                )
            parts += [own, *(part._replace(box=own.box) for part in inner)]
            covered, unwritten = covered + mapping.vspace.get_select_npoints(), unwritten + inner_unwritten
        is_written = covered >= dataset.size
    elif dataset.external:
        parts = [_Part(InputFile.at(path), None, ()) for path, _, _ in dataset.external]
        held = (min(size, Path(path).stat().st_size - offset) for path, offset, size in dataset.external)
        is_written = sum(held) >= dataset.nbytes
    elif dataset.chunks:
        is_written = dataset.id.get_num_chunks() >= prod(chunk_grid(dataset.shape, dataset.chunks))
    else:
        is_written = dataset.id.get_storage_size() > 0 or not dataset.size
    return parts, unwritten if is_written else [*unwritten, dataset.fillvalue]


@contextmanager
def _mapped(virtual: Any, mapping: Any, name: str, depth: int) -> Iterator[Any]:
    """The dataset behind one mapping of a virtual dataset. Its file is sought where HDF5 seeks it."""
    import h5py

    own, given = Path(virtual.file.filename), Path(mapping.file_name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(own.parent)).split(os.pathsep)
    folders = [*map(Path, filter(None, prefixes)), own.parent, Path()]
    places = [given] * given.is_absolute() + [
        Path(f, given.name if given.is_absolute() else given) for f in folders
    ]
    with ExitStack() as stack:
        source = None
        if mapping.file_name == ".":
            source = virtual.file.get(mapping.dset_name)
        elif path := next(filter(Path.is_file, places), None):
            source = stack.enter_context(h5py.File(path, "r")).get(mapping.dset_name)
        described = f"{name} is a virtual dataset, whose part {mapping.dset_name!r} in {mapping.file_name}"
        if not isinstance(source, h5py.Dataset) or depth > 8:
            raise InputError(f"{described} is gone")
        if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
            fits = source.size == mapping.vspace.get_select_npoints()
        else:
            ends = mapping.src_space.get_select_bounds()[1]
            fits = len(ends) == source.ndim and all(np.less(ends, source.shape))
        if not fits:
            raise InputError(f"{described} no longer has the shape that it had")
        yield source
