"""The matrix that a question is about: checked once, and read in whichever ways the answer needs."""

from __future__ import annotations

from functools import cached_property
from numbers import Integral, Real

import numpy as np
from scipy.sparse import csr_array, eye_array, vstack

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.jobs.records import Arrays
from distmmf.kernels.sparse_products import is_exactly_symmetric
from distmmf.linalg.low_rank import LowRank, nystrom
from distmmf.linalg.products import Multiplier, row_strips
from distmmf.linalg.streaming import as_one_step
from distmmf.mmf.engine.intake import SUSPICION, Intake, take_in
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.random_matrix import SEARCH_COLUMNS, random_rows
from distmmf.runtime.memory import USABLE_SHARE, machine_memory
from distmmf.sources import Source, ensure_symmetric, rounding_tolerance
from distmmf.sources.arrays import ArraySource
from distmmf.sources.passes import Strip
from distmmf.sources.protocol import spans
from distmmf.sources.sparse import in_memory
from distmmf.sources.symmetry import Symmetrize

_PROBES = 6
_WIDEST_THIN_FACTOR = 4096
# A diagonal entry this far below its row's norm says nothing of the row's scale.
_NEGLIGIBLE_DIAGONAL = 1e-12


class Matrix:
    """A prepared symmetric source within a running job.

    Attributes
    ----------
    multiply : Multiplier
    memory : int
        The bytes that one large array on the driver may take.
    """

    def __init__(self, source: Source, job: Job, seed: int) -> None:
        self.source, self.job, self.seed, self.size = source, job, seed, source.shape[0]
        self.multiply = Multiplier(source, job)
        self.memory = driver_memory(job) // 4
        self.is_small = self.multiply.is_small
        self._intake: Intake | None = None

    @classmethod
    def checked(
        cls, prepared: Source, job: Job, symmetrize: Symmetrize, seed: int, by_sketch: bool = False
    ) -> Matrix:
        """Refuse or mend an unsymmetric source. Random products usually clear it, at a fraction of the cost.

        With `by_sketch`, those of the sketch do, for a caller that needs it anyway.
        """
        matrix = cls(prepared, job, seed)
        if prepared.is_symmetric:
            if matrix.is_small or prepared.is_sparse:
                # Any product names an entry that is not finite, but an exact factor would take none.
                matrix.multiply(np.zeros((1, matrix.size)))
            return matrix
        if by_sketch:
            intake = matrix._take_in(symmetrize)
            if intake.source is not matrix.multiply.readable:
                matrix = cls(intake.source, job, seed)
            matrix._intake = intake
            return matrix
        if matrix._is_plainly_symmetric():
            return matrix
        symmetric = ensure_symmetric(prepared, job, symmetrize)
        return matrix if symmetric is prepared else cls(symmetric, job, seed)

    @cached_property
    def _probed(self) -> Arrays:
        def probe() -> Arrays:
            probes = np.random.default_rng(0).standard_normal((_PROBES, self.size))
            with as_one_step("Checking the matrix"):
                products = self.multiply(probes)
            return {"forms": probes @ products.T, "row_norms": np.hypot.reduce(products) / _PROBES**0.5}

        return self.job.checkpoint("probes", probe)

    def _is_plainly_symmetric(self) -> bool:
        if self.source.is_sparse:
            sparse, diagonal = self.sparse, np.zeros(self.size)
            if is_symmetric := is_exactly_symmetric(sparse.indptr, sparse.indices, sparse.data, diagonal):
                self.diagonal = diagonal
            return is_symmetric
        forms, norm = self._probed["forms"], np.hypot.reduce(self._probed["row_norms"])
        asymmetry = np.linalg.norm((forms - forms.T) / (norm or 1)) / (_PROBES * (_PROBES - 1)) ** 0.5
        return bool(asymmetry <= SUSPICION * rounding_tolerance(self.source))

    @cached_property
    def sparse(self) -> csr_array:
        """A sparse source, whole."""
        checked = self.multiply.sparse_matrix
        return in_memory(self.source).matrix if checked is None else checked

    @cached_property
    def diagonal(self) -> np.ndarray:
        if self.source.is_sparse:
            return self.sparse.diagonal()
        if isinstance(held := self.multiply.readable, ArraySource):
            return held.array.diagonal().astype(np.float64)
        parts = row_strips(self.multiply.readable, self.job).step(
            "diagonal", "Reading the diagonal", _diagonal
        )
        return np.concatenate([part["diagonal"] for part in parts], dtype=np.float64)

    def row_sizes(self, shift: float) -> np.ndarray:
        """The magnitude of each shifted diagonal entry or, where that is no guide, about its row's norm."""
        if self.source.operator is not None and not self.is_small:
            # Each entry of an operator costs a whole product.
            return np.full(self.size, self._probed["row_norms"].mean() + abs(shift) or 1.0)
        sizes = np.abs(self.diagonal + shift)
        if sizes.min() <= _NEGLIGIBLE_DIAGONAL * sizes.max():
            norms = self._probed["row_norms"]
            sizes = np.where(sizes > _NEGLIGIBLE_DIAGONAL * norms, sizes, norms)
        return np.where(sizes > 0, sizes, sizes.max() or 1.0)

    def entries(self) -> np.ndarray:
        """A copy of all of them, in float64."""
        return _read_whole(self.multiply.readable)

    @cached_property
    def thin_width(self) -> int | None:
        """The columns of `Z`, if the matrix is `Z Zᵀ` and these are few."""
        factor = self.source.factor()
        most = min(self.size // 2, _WIDEST_THIN_FACTOR, self.memory // (8 * self.size))
        return None if factor is None or factor.shape[1] > most else factor.shape[1]

    def thin_factor(self) -> np.ndarray:
        factor = self.source.factor()
        assert factor is not None
        return _read_whole(factor)

    def _take_in(self, symmetrize: Symmetrize = False) -> Intake:
        self.multiply.passes += 1
        options = Options(seed=self.seed, symmetrize=symmetrize)
        return take_in(self.multiply.readable, self.job, options, with_sketch=True)

    def low_rank(self, columns: int, center: bool = False) -> LowRank:
        """The Nyström approximation from a sketch this wide, a power of two; with `center`, of the centred matrix."""
        sketch = (self._intake or self._take_in()).sketch
        assert sketch is not None
        # Sums of the sketch's columns are a narrower sketch.
        fold = vstack([eye_array(columns)] * (SEARCH_COLUMNS // columns))
        random = random_rows(sketch.seed, slice(0, self.size))[:, :SEARCH_COLUMNS] @ fold
        images = np.empty((self.size, columns), sketch.values.dtype)
        for rows in spans(self.size, sketch.values.chunks[0] * -(-1024 // sketch.values.chunks[0])):
            wide = sketch.values.read(rows, slice(None))[:, :SEARCH_COLUMNS]
            wide.reshape(len(wide), -1, columns).sum(axis=1, out=images[rows])
        if center:
            sums = np.ldexp(self.multiply(np.ones((1, self.size)))[0], -sketch.exponent)
            images -= np.outer(sums, random.mean(axis=0))
            images -= images.mean(axis=0, dtype=np.float64)
        vectors, values = nystrom(images, random, columns)
        return LowRank(vectors, np.ldexp(values, sketch.exponent))


def driver_memory(job: Job) -> int:
    """Without a cluster, the memory limit is this process's."""
    runner = job.runner
    return runner.memory * runner.slots if runner.in_process else int(USABLE_SHARE * machine_memory())


def _read_whole(source: Source) -> np.ndarray:
    whole = np.empty(source.shape)
    for rows in spans(len(whole), source.chunks[0] * -(-1024 // source.chunks[0])):
        if source.dtype == whole.dtype:
            source.read(rows, slice(None), whole[rows])
        else:
            whole[rows] = source.read(rows, slice(None))
    return whole


def _diagonal(strip: Strip) -> Arrays:
    if (factor := strip.source.factor()) is not None:
        tiles = Strip(factor, 0, strip.span).tiles()
        return {"diagonal": sum((np.einsum("ij,ij->i", tile, tile) for _, tile in tiles), np.zeros(1))}
    return {"diagonal": strip.read(strip.span).diagonal().copy()}


def require_count(name: str, count: int, most: int | None = None) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= (most or count):
        span = "up" if most is None else f"to {most:,}, the number of rows"
        raise InputError(f"The {name} must be a whole number from 1 {span}, not {count}.")


def require_tolerance(rtol: float) -> None:
    if not isinstance(rtol, Real) or not 0 < float(rtol) < 1:
        raise InputError(f"rtol must lie between 0 and 1, not {rtol}.")
