"""Outputs that other programs read as they lie: plain Zarr stores and single files.

Each is written as a draft beside its place, and moved there once it is complete, with checksums for `verify`.
"""

from __future__ import annotations

import json
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from xxhash import xxh3_128, xxh3_128_hexdigest

from distmmf.errors import DamagedStoreError, InputError
from distmmf.runtime import Runner
from distmmf.store.contents import METADATA, group_metadata, to_json
from distmmf.store.files import concurrently
from distmmf.store.folder import Bytes, Folder, Location, open_folder
from distmmf.store.outputs import WORK, Output

_JOB, _KIND, _ENTRIES = "distmmf_outputs", "distmmf_kind", "distmmf_arrays"
_MANIFEST, _MANIFEST_CHECKSUM = "distmmf_manifest", "distmmf_manifest_checksum"
_JOURNAL = "publishing.json"
_PASSING = "unfinished-"


@dataclass
class Draft:
    """A complete output that is not yet in its place: a folder with its files' checksums, or one local file."""

    folder: Folder
    checksums: dict[str, str] = field(default_factory=dict)
    root: dict[str, Any] = field(default_factory=lambda: group_metadata({}))
    """A Zarr store's own metadata, which is written last, as nothing opens without it."""

    def write(self, path: str, data: Bytes) -> None:
        self.folder.write(path, [data])
        self.checksums[path] = xxh3_128_hexdigest(data)


class Publication(Output):
    """`kind` says what made it. With `renew`, it takes the place of an output of that kind without being asked."""

    _cleanup: ExitStack

    def __init__(self, location: Location, kind: str, renew: bool = False) -> None:
        super().__init__(location)
        self.kind, self._renew = kind, renew

    def new_draft(self) -> Draft:
        """A vacant place that lasts as long as the lock."""
        return Draft(self._passing_folder())

    @contextmanager
    def locked(self, inputs: Iterable[Location | None] = ()) -> Iterator[Self]:
        with super().locked(inputs), ExitStack() as self._cleanup:
            for name in self.work.names():
                if name.startswith(_PASSING):
                    self.work.remove(name)
            yield self

    def _passing_folder(self) -> Folder:
        folder = self.work / f"{_PASSING}{uuid.uuid4().hex}"
        folder.create()
        self._cleanup.callback(folder.remove)
        return folder


class ZarrOutput(Publication):
    """A Zarr group or array. Only what distmmf wrote there is ever removed."""

    def _inspect(self) -> None:
        names = {name for name in self.folder.names() if name != WORK and not name.endswith(".partial")}
        self._attributes = _attributes(self.folder) if METADATA in names else {}
        self.job, self.is_taken = self._attributes.get(_JOB), bool(self._attributes)
        # A job that was killed while it moved its arrays into place has left their names.
        journal = _read_json(self.work / _JOURNAL) or ()
        self._own = {*self._attributes.get(_ENTRIES, ()), *journal}
        is_ours = self._attributes.get(_KIND) == self.kind if self._attributes else journal or not names
        if not is_ours or self.folder.is_file():
            raise InputError(
                f"{self.folder.url} exists and holds no {self.kind} of distmmf's, so it is never overwritten; "
                "choose another path"
            )
        if not self.is_taken:
            self._require_store_name()

    def require_vacant(self) -> None:
        if not self._renew:
            super().require_vacant()

    def read(self) -> None:
        missing, changed = _compare(self.folder, self._attributes)
        # Files that were changed may hold someone's work, so only lost ones are made again unasked.
        if changed and not self._renew:
            raise InputError(
                f"{self.folder.url} has been changed or damaged since this job wrote it ({changed[0]}); "
                "use --overwrite (overwrite=True) to replace it"
            )
        _require_intact(self.folder, missing, changed)
        # A kill at the very end of a commit leaves this.
        self.work.remove(_JOURNAL)

    def commit(self, result: Draft, job: str | None = None, runner: Runner | None = None) -> None:
        manifest = to_json(result.checksums, sort_keys=True, indent=0).encode()
        # Zarr warns of a strange file in a group, but not of one among an array's chunks.
        deepest = max(sorted(result.checksums), key=lambda path: path.count("/"))
        manifest_path = f"{deepest.rpartition('/')[0]}/checksums.json"
        result.write(manifest_path, manifest)
        entries = sorted({path.partition("/")[0] for path in result.checksums})
        present = set(self.folder.names())
        if foreign := sorted(present.intersection(entries) - self._own):
            raise InputError(
                f"{self.folder.url} holds {foreign[0]}, which distmmf did not write; choose another path"
            )
        old = self._passing_folder()
        self.lock.check()
        self.work.write(_JOURNAL, [to_json(sorted({*self._own, *entries})).encode()], durable=True)
        self.folder.remove(METADATA)
        for name in sorted(present & self._own):
            if self.folder.is_local:
                # Renaming is quicker than removing, and the store is closed meanwhile.
                (self.folder / name).move(old / name)
            else:
                self.folder.remove(name)
        for name in entries:
            (result.folder / name).move(self.folder / name)
        marks = {_JOB: job, _KIND: self.kind, _ENTRIES: entries, _MANIFEST: manifest_path}
        attributes = result.root["attributes"] | marks | {_MANIFEST_CHECKSUM: xxh3_128_hexdigest(manifest)}
        self.folder.write(
            METADATA, [to_json(result.root | {"attributes": attributes}, indent=1).encode()], True
        )
        self.work.remove(_JOURNAL)


class FileOutput(Publication):
    """One file. If a job writes it, a hidden receipt beside it holds its checksum and that job's identity."""

    def __init__(self, location: Location, kind: str, renew: bool = False) -> None:
        super().__init__(location, kind, renew)
        self._parent, self._name = self.folder.split()
        self.work = self._parent / f".{self._name}{WORK}-work"
        self._found: tuple[object, str] | None = None

    def _inspect(self) -> None:
        self.is_taken = self.folder.exists()
        if self.is_taken and not self.folder.is_file():
            raise InputError(f"{self.folder.url} is a folder; choose another name")
        receipt = _read_json(_receipt(self.folder)) if self.is_taken else None
        self._jobs: dict[str, str] = {}
        if receipt and receipt.get("kind") == self.kind:
            mark = self.folder.mark()
            if self._found is None or self._found[0] != mark:
                self._found = mark, _checksum(self.folder)
            self._jobs = {
                checksum: job for checksum, job in receipt["jobs"].items() if checksum == self._found[1]
            }
        self.job = next(iter(self._jobs.values()), None)

    def require_vacant(self) -> None:
        if self.is_taken and not (self._renew and self.job):
            raise InputError(
                f"{self.folder.url} exists already; use --overwrite (overwrite=True) to replace it"
            )

    def new_draft(self) -> Draft:
        """The libraries that write files need a local path."""
        if self.folder.is_local:
            return Draft(self._passing_folder() / self._name.lower())
        temporary = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="distmmf-"))
        return Draft(open_folder(temporary) / self._name.lower())

    def read(self) -> None:
        """The file's checksum is what told its job."""

    def commit(self, result: Draft, job: str | None = None, runner: Runner | None = None) -> None:
        self.lock.check()
        receipt = _receipt(self.folder)
        if job is None:
            receipt.remove()
        else:
            # It vouches for both files, so that a kill before the next step leaves the old one known.
            jobs = self._jobs | {_checksum(result.folder): job}
            self._parent.write(
                receipt.split()[1], [to_json({"kind": self.kind, "jobs": jobs}).encode()], True
            )
        if self.folder.is_local:
            result.folder.move(self.folder)
        else:
            self._parent.write(self._name, _pieces(result.folder))


def is_publication(place: Folder) -> bool:
    """Whether this is a plain Zarr store or a file, as opposed to a result's store."""
    return place.is_file() or bool(_attributes(place))


def verify_publication(place: Folder) -> None:
    """Check every byte of a converted store or of an output; `DamagedStoreError` names what is wrong."""
    if not place.is_file():
        attributes = _attributes(place)
        if _MANIFEST not in attributes:
            raise InputError(f"{place.url} was written by an earlier version, which kept no checksums")
        _require_intact(place, *_compare(place, attributes))
    elif (receipt := _read_json(_receipt(place))) is None:
        raise InputError(f"{place.url} is not a distmmf store, and no checksum of it lies beside it")
    elif _checksum(place) not in receipt["jobs"]:
        raise DamagedStoreError(
            f"{place.url} has been changed or damaged; run its job again with --overwrite"
        )


def _attributes(store: Folder) -> dict[str, Any]:
    """Those of a store that distmmf published; none for any other."""
    attributes = (_read_json(store / METADATA) or {}).get("attributes") or {}
    # The first release marked its two kinds of output differently.
    if "distmmf_converted" in attributes:
        return {
            _KIND: "converted table",
            _ENTRIES: [name for name in attributes["distmmf_converted"] if name != METADATA],
        }
    if _JOB in attributes:
        return {_KIND: "model outputs"} | attributes
    return {}


def _compare(store: Folder, attributes: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The files that are missing, and those that are not what was written."""
    path = attributes[_MANIFEST]
    try:
        manifest = store.read(path)
    except FileNotFoundError:
        return [path], []
    if xxh3_128_hexdigest(manifest) != attributes[_MANIFEST_CHECKSUM]:
        return [], [path]

    def found(path: str) -> str | None:
        with suppress(FileNotFoundError):
            return _checksum(store / path)
        return None

    written = json.loads(manifest)
    checksums = dict(zip(written, concurrently(found, written), strict=True))
    missing = [path for path in written if checksums[path] is None]
    return missing, [path for path in written if checksums[path] not in (None, written[path])]


def _require_intact(store: Folder, missing: list[str], changed: list[str]) -> None:
    if changed:
        raise DamagedStoreError(
            f"{store.url} has been changed or damaged: {changed[0]} fails its checksum; "
            "run its job again with --overwrite"
        )
    if missing:
        raise DamagedStoreError(f"{store.url} is damaged: {missing[0]} is missing; run its job again")


def _receipt(file: Folder) -> Folder:
    parent, name = file.split()
    return parent / f".{name}{WORK}"


def _read_json(file: Folder) -> Any:
    with suppress(
        FileNotFoundError, NotADirectoryError, IsADirectoryError, json.JSONDecodeError, UnicodeError
    ):
        return json.loads(file.read())
    return None


def _pieces(place: Folder) -> Iterator[bytes]:
    with place.open() as file:
        offset = 0
        while len(piece := file.read(offset, place.piece_bytes)) == place.piece_bytes:
            yield piece
            offset += place.piece_bytes
        yield piece


def _checksum(file: Folder) -> str:
    state = xxh3_128()
    for piece in _pieces(file):
        state.update(piece)
    return state.hexdigest()
