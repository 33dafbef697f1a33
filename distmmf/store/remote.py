"""Requests to an fsspec file system that need more care than one call."""

from collections.abc import Iterable
from typing import Any

from xxhash import xxh3_128_hexdigest

from distmmf.store.files import Bytes, Mark
from distmmf.store.retries import is_past_the_end

UPLOAD_PART_BYTES = 16 << 20
_VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "last_modified", "created")


def fetch_range(system: Any, path: str, start: int | None, stop: int | None) -> bytes:
    if start is None and "s3" in system.protocol:
        # Without a range, s3fs first asks for the size, which doubles the requests.
        start = 0
    try:
        return system.cat_file(path, start=start, end=stop)
    except Exception as error:
        if is_past_the_end(error):
            return b""
        raise


def upload(parts: Iterable[Bytes], system: Any, path: str) -> None:
    file = system.open(path, "wb", block_size=UPLOAD_PART_BYTES)
    try:
        for part in parts:
            file.write(part)
    except BaseException:
        # Closing, even by the garbage collector, would publish what has been written so far.
        file.discard()
        file.closed = True
        raise
    file.close()


def remote_mark(info: dict[str, Any]) -> Mark:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    # Marks are stored with results, so this digest must stay as it is.
    return Mark(info["size"] or 0, int(xxh3_128_hexdigest(repr(str(version)).encode())[:15], 16))
