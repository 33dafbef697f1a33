"""How kernels are compiled: without the GIL, and cached on disk."""

import gc
import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock

Function = TypeVar("Function", bound=Callable[..., Any])

_LONGEST_WAIT_SECONDS = 120
# Numba makes its settings at run time, so type checkers do not know them.
_settings: Any = numba.config


def kernel(function: Function) -> Function:
    """Compile with sums that may be reordered, so that they vectorize. NaN keeps its meaning."""
    return _compile(function, fastmath={"contract", "reassoc", "nsz"})


def strict_kernel(function: Function) -> Function:
    """Compile arithmetic as it is written, for whatever decides a graph. The function may not allocate.

    A callee is optimized once when freshly compiled and twice when it comes from the cache, so reordered sums
    could round differently on a cold worker and a warm one.
    """
    return _compile(function, _nrt=False)


def inner_kernel(function: Function) -> Function:
    """A strict kernel that only other kernels may call. Without an entry for Python it compiles much sooner."""
    return cast(Function, _dispatcher(function, _nrt=False, no_cpython_wrapper=True))


def inlined(function: Function) -> Function:
    """A part of one strict kernel, which is compiled into it: that saves a call, and a round of optimizing."""
    return cast(Function, _dispatcher(function, inline="always"))


def _dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = numba.njit(**options)(function)
    # Numba would compile a callee once more for each constant that it is given.
    typed = compiled.get_call_template
    compiled.get_call_template = lambda kinds, keywords: typed(
        tuple(map(numba.types.unliteral, kinds)), keywords
    )
    return compiled


def _compile(function: Function, **options: Any) -> Function:
    compiled = _dispatcher(function, **options)
    # In a read-only container there is no cache, and each process compiles for itself.
    if (root := _cache_root()) is not None:
        folder = root / _stamp(function.__globals__["__file__"], _callee_files(function))
        usual, _settings.CACHE_DIR = _settings.CACHE_DIR, str(folder)
        try:
            compiled.enable_caching()
        finally:
            _settings.CACHE_DIR = usual
        compiled.compile = partial(_compile_in_turn, compiled.compile, folder / f"{function.__name__}.lock")
    return cast(Function, compiled)


def _compile_in_turn(compile_: Callable[[Any], Any], lock: Path, signature: Any) -> Any:
    """One process compiles a kernel while the others wait to load it. Two at once could mix up its cache files."""
    # Numba's lock comes first, as it does when a kernel is compiled as another's callee.
    with global_compiler_lock, ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(lock, timeout=_LONGEST_WAIT_SECONDS))
        # Compiling makes millions of small objects, and looking for cycles among them would take a tenth longer.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        return compile_(signature)


@cache
def _cache_root() -> Path | None:
    """The first folder that can be written: the user's choice, the package's own, or one in the home folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    for folder in filter(None, (_settings.CACHE_DIR, Path(__file__).with_name("__pycache__"), home)):
        with suppress(OSError):
            (root := Path(folder, "distmmf")).mkdir(parents=True, exist_ok=True)
            if os.access(root, os.W_OK):
                return root
    return None


def _callee_files(function: Callable[..., Any]) -> frozenset[str]:
    """The files of the kernels that the function's module has imported, and of theirs in turn."""
    imported = {
        value.py_func.__module__: value.py_func
        for value in function.__globals__.values()
        if numba.extending.is_jitted(value) and value.py_func.__module__ != function.__module__
    }
    return frozenset().union(
        *({other.__globals__["__file__"]} | _callee_files(other) for other in imported.values())
    )


@cache
def _stamp(own_file: str, callee_files: frozenset[str]) -> str:
    """The name of a cache folder that no other kind of processor shares, nor any other version of a callee."""
    files = [own_file, __file__, str(Path(__file__).with_name("lanes.py")), *sorted(callee_files)]
    processor = repr((_settings.CPU_NAME, _settings.CPU_FEATURES, _host_processor())).encode()
    return hashlib.sha256(processor + b"".join(Path(file).read_bytes() for file in files)).hexdigest()[:16]


@cache
def _host_processor() -> tuple[str, str]:
    return binding.get_host_cpu_name(), get_host_cpu_features()
