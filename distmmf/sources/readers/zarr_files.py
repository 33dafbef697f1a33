"""Where the files of a Zarr array lie. They are fetched here, as Zarr reads what it cannot find as the fill value."""

from __future__ import annotations

from typing import Any

from distmmf.sources.readers.input_file import InputFile
from distmmf.store.folder import Folder, Mark, RemoteFolder, open_folder
from distmmf.store.retries import retrying


class StoreFiles:
    """What a Zarr store holds below a path, read as a `Folder` is. It is in memory, in a zip file, or references."""

    is_local = False

    def __init__(self, path: Any, archive: InputFile | None = None) -> None:
        self.path, self.archive, self.url = path, archive, archive.url if archive else None

    def names(self) -> list[str]:
        from zarr.core.sync import collect_aiterator

        return sorted(collect_aiterator(self.path.store.list_dir(self._prefix)))

    def listing(self, *hints: object) -> dict[str, Mark]:
        """Its files have no marks."""
        from zarr.core.sync import collect_aiterator

        if self.archive:
            # The file may have been replaced since it was opened.
            self.path = type(self.path)(open_archive(self.archive), self.path.path)
        keys = collect_aiterator(self.path.store.list_prefix(self._prefix))
        return {key.removeprefix(self._prefix): Mark(0, 0) for key in keys}

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        from zarr.abc.store import RangeByteRequest, SuffixByteRequest
        from zarr.core.sync import sync

        part: Any = None
        if length is not None:
            part = SuffixByteRequest(-offset) if offset < 0 else RangeByteRequest(offset, offset + length)
        try:
            data = retrying(lambda: sync((self.path / name).get(byte_range=part)), str(self.path))
        except RuntimeError as error:
            # A reference whose file is gone raises an error of its own.
            raise error.__cause__ if isinstance(error.__cause__, FileNotFoundError) else error from None
        if data is None:
            raise FileNotFoundError(name)
        return data.to_bytes()

    @property
    def _prefix(self) -> str:
        return f"{self.path.path}/".lstrip("/")


def open_archive(file: InputFile) -> Any:
    """A local zip file as a store."""
    from zarr.core.sync import sync
    from zarr.storage import ZipStore

    return sync(ZipStore.open(file.url, mode="r"))


def files_of(array: Any) -> tuple[Folder | StoreFiles, bool]:
    """The files of an array, and whether a worker needs only their address to read them."""
    from zarr.storage import FsspecStore, LocalStore, ZipStore

    store = array.store
    if isinstance(store, LocalStore):
        return open_folder(store.root / array.path), True
    if isinstance(store, ZipStore) and store.read_only:
        return StoreFiles(array.store_path, InputFile.at(store.path)), True
    filesystem = getattr(store.fs, "sync_fs", store.fs) if isinstance(store, FsspecStore) else None
    # The marks of references, archives and caches say nothing of the files behind them.
    if filesystem is None or any(hasattr(filesystem, name) for name in ("references", "fo", "fs")):
        return StoreFiles(array.store_path), False
    url = filesystem.unstrip_protocol(f"{store.path}/{array.path}".rstrip("/"))
    given = _own_options(filesystem)
    configured = _own_options(type(filesystem)()) if given and url.startswith("s3") else {}
    if url.startswith("file://") or given == configured:
        return open_folder(url), not url.startswith("memory")
    return RemoteFolder(url, type(filesystem)(*filesystem.storage_args, **given)), False


def _own_options(filesystem: Any) -> dict[str, Any]:
    ours = ("asynchronous", "use_listings_cache")
    return {key: value for key, value in filesystem.storage_options.items() if key not in ours}
