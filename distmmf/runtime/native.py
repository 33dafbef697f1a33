"""Settings of BLAS and the C allocator that tasks need, and their undoing."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from threadpoolctl import LibController, ThreadpoolController

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC_MMAP_THRESHOLD = 128 << 10
_KEPT_BYTES = 32 << 20

_guard = threading.Lock()
_users = 0
_former_threads: dict[str, tuple[LibController, int]] = {}


@lru_cache(maxsize=1)
def _blas_libraries(imported_modules: int) -> list[LibController]:
    """The search takes milliseconds, so it is repeated only after an import, which may have loaded another library."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(library: LibController, threads: int) -> None:
    library.set_num_threads(threads)
    # Without this, threadpoolctl would ignore the limits that other threads set, for as long as this thread lives.
    if library.internal_api == "openblas":
        library.clear_controlling_thread()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS on one thread until the last of the overlapping users leaves."""
    global _users
    with _guard:
        _users += 1
        for library in _blas_libraries(len(sys.modules)):
            _former_threads.setdefault(library.filepath, (library, library.num_threads))
            _set_threads(library, 1)
    try:
        yield
    finally:
        with _guard:
            _users -= 1
            while _users == 0 and _former_threads:
                _set_threads(*_former_threads.popitem()[1])


def keep_freed_memory(keep: bool) -> None:
    """Suspend or restore the MALLOC_TRIM_THRESHOLD_ that Dask's nanny gives its worker.

    Under it, glibc maps fresh pages for every temporary array above 128 KiB.
    """
    threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if threshold.isdigit() and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES if keep else _GLIBC_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT_BYTES if keep else int(threshold))
        if not keep:
            libc.malloc_trim(0)
