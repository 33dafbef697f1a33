"""`insert`: add rows to a finished factorization."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from distmmf.errors import InputError, TryAgainError
from distmmf.jobs.job import Job, run_job
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.plan import most_scratch, plan_matrix
from distmmf.mmf.engine.random_matrix import WIDTH
from distmmf.mmf.growth.reopening import open_grown
from distmmf.mmf.growth.report import as_unchanged
from distmmf.mmf.growth.strips import open_strip
from distmmf.mmf.growth.update import update_from_matrix, update_from_strip
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime.native import single_threaded_blas
from distmmf.sources import Source
from distmmf.sources.arrays import ArraySource
from distmmf.store import Contents, read_store
from distmmf.store.folder import Location, open_folder
from distmmf.store.generations import read_pointer

if TYPE_CHECKING:
    from distributed import Client

Verify = Literal["spot", "full"]

_PLANNED_STRIP_SIZE = 4096


def insert(
    factorization: Factorization | Location,
    source: Any = None,
    *,
    rows: Any = None,
    verify: Verify = "spot",
    max_error: float | None = None,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> Factorization:
    """Bring a factorization up to date with its matrix, which has grown by rows and columns at the end.

    The new rows update the result's sketch, and the levels are refitted, or searched again, from that. A result
    that was not made `appendable` gets its sketch from the whole matrix, at its first insert. `info["append"]` of
    the result says what was done, and `novelty` how badly the standing hierarchy explained each new row.

    Parameters
    ----------
    factorization : Factorization, path or URL
        A store is updated in place, atomically.
    source : optional
        The whole grown matrix, in any form that `factorize` takes. A file or table is read, and a matrix derived
        from it, as in the first run. If old entries have changed, it is factorized afresh.
    rows : optional, shape (b, n + b)
        In place of `source`: only the b new rows, against the n old columns and then their own.
    verify : {"spot", "full"}
        Reread only those old rows of `source` whose Zarr chunks were rewritten, and a sample; or all. Other
        sources are always reread.
    max_error : float, optional
        As for `factorize`. By default, the last one given.
    memory_limit, scratch, client, **file_options
        As for `factorize`.

    Examples
    --------
    >>> import numpy as np, distmmf
    >>> x = np.random.default_rng(0).random(200)
    >>> C = np.exp(-abs(x - x[:, None]))
    >>> f = distmmf.factorize(C[:190, :190], core_size=16, appendable=True)
    >>> distmmf.insert(f, rows=C[190:]).shape
    (200, 200)
    """
    request = InsertRequest.open(factorization, source, rows, file_options)
    return request.run(verify, max_error, memory_limit=memory_limit, scratch=scratch, client=client)


@dataclass(frozen=True)
class InsertRequest:
    """A factorization and what it is to take in, opened and checked against each other."""

    f: Factorization
    store: Location | None
    version: object
    """The store's, when `f` was read."""
    given: Source
    is_strip: bool

    @classmethod
    def open(
        cls,
        base: Factorization | Location,
        source: Any,
        rows: Any,
        options: dict[str, Any],
        derivation: str | None = None,
    ) -> InsertRequest:
        if (source is None) == (rows is None):
            raise InputError("Give either the whole grown matrix, or its new rows with --rows (rows=).")
        if rows is not None and derivation:
            raise InputError("The new rows are entries of the matrix, so --as does not apply to them.")
        store, version = None, None
        if isinstance(base, Factorization):
            f = base
        else:
            store, version, contents = base, read_pointer(open_folder(base)), read_store(base)
            if (kind := contents.attrs.get("kind")) != "mmf":
                remedy = (
                    "a compressed matrix takes no new rows, so compress the grown one"
                    if kind == "compressed"
                    else "`distmmf ppca` adds samples to a model"
                )
                raise InputError(f"{open_folder(base).url} holds no MMF; {remedy}.")
            f = Factorization.from_contents(contents)
        given = open_grown(f, source, options, derivation) if rows is None else open_strip(f, rows, options)
        return cls(f, store, version, given, rows is not None)

    @property
    def input_bytes(self) -> int:
        """About how much it reads, if no old entry has changed."""
        size, given = self.given.shape[1], self.given
        if given.is_sparse or not self.f.is_appendable:
            return given.nbytes
        return min(size, size - self.f.shape[0] + WIDTH) * size * given.dtype.itemsize

    def _plan(self, memory: int) -> None:
        """Refuse workers that could not search and measure the grown matrix, as an insert may have to."""
        matrix = self.given
        if self.is_strip:
            # Without the matrix nothing is measured, and the tasks of a search do not grow with its size.
            size = min(matrix.shape[1], _PLANNED_STRIP_SIZE)
            matrix = ArraySource(np.broadcast_to(matrix.dtype.type(0), (size, size)), matrix.name)
        plan_matrix(matrix, Options(self.f.order, max(self.f.core_size, 1)), memory)

    def run(self, verify: Verify, max_error: float | None, **running: Any) -> Factorization:
        """`running` goes to `run_job`."""
        if verify not in ("spot", "full"):
            raise InputError(f"verify is 'spot' or 'full', not {verify!r}.")
        f, given, is_strip, store, version = self.f, self.given, self.is_strip, self.store, self.version

        def body(job: Job) -> Contents | Factorization:
            if store is not None and read_pointer(open_folder(store)) != version:
                raise TryAgainError(
                    f"{open_folder(store).url} was updated by another job meanwhile; run again"
                )
            with single_threaded_blas():
                new = (
                    update_from_strip(f, given, job)
                    if is_strip
                    else update_from_matrix(f, given, verify == "full", job)
                )
            return f if new is f else new.to_contents()

        outcome = run_job(
            body,
            out=store,
            update=store is not None,
            plan=self._plan,
            max_error=f.info.get("max_error") if max_error is None else max_error,
            input_bytes=max(most_scratch(given, f.order), f.sketch_bytes),
            **running,
        )
        if isinstance(outcome, Factorization):
            return as_unchanged(outcome)
        return Factorization.from_contents(outcome)
