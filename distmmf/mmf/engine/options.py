"""What the user chooses, and what follows from that alone."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING

from distmmf.errors import InputError

if TYPE_CHECKING:
    from distmmf.sources.symmetry import Symmetrize

DEFAULT_ORDER = 4
DEFAULT_CORE_SIZE = 64
LARGEST_ORDER = 32
LARGEST_INITIAL_SIZE = 4096
BRANCH_SIZE = 256
MEASURED_SIZE = 1024
"""The sketch is searched until so many rows are left. Their exact matrix comes from the measuring pass."""
STEPS_PER_SWEEP = 12
"""A sweep of refinement is so many steps of descent."""


@dataclass(frozen=True)
class Options:
    """Everything besides the matrix on which a graph depends. See `factorize`."""

    order: int = DEFAULT_ORDER
    core_size: int | None = None
    tolerance: float | None = None
    initial_size: int | None = None
    refine: int = 0
    seed: int = 0
    symmetrize: Symmetrize = False

    def __post_init__(self) -> None:
        if self.core_size is not None and self.tolerance is not None:
            raise InputError("Give a core size or a tolerance, not both.")
        self._require_whole("order", 2, LARGEST_ORDER)
        self._require_whole("refine", 0)
        self._require_whole("seed", 0)
        if self.core_size is not None:
            self._require_whole("core_size", 1)
        if self.initial_size is not None:
            self._require_whole("initial_size", 1, LARGEST_INITIAL_SIZE)
        if self.tolerance is not None:
            if not isinstance(self.tolerance, Real) or not 0 <= float(self.tolerance) < 1:
                raise InputError(f"tolerance is a relative error from 0 to below 1, not {self.tolerance!r}.")
            vars(self)["tolerance"] = float(self.tolerance)

    def _require_whole(self, name: str, least: int, most: int | None = None) -> None:
        value = getattr(self, name)
        if (
            isinstance(value, bool)
            or not isinstance(value, Integral)
            or not least <= int(value) <= (most or int(value))
        ):
            span = f"from {least} to {most}" if most else f"of at least {least}"
            raise InputError(f"{name} must be a whole number {span}, not {value!r}.")
        vars(self)[name] = int(value)

    def least_core(self, size: int) -> int:
        """Where the levels end, unless the tolerance ends them sooner."""
        if self.tolerance is not None:
            return 1
        return min(self.core_size or min(DEFAULT_CORE_SIZE, max(size // 4, 1)), size)

    def trunk_size(self, size: int) -> int:
        """The rows of the trunk. Its levels carry most of the error, so they are searched in one piece, and stored."""
        core = self.least_core(size)
        return min(size, max(512, min(2 * core, 1024), core))

    def block_size(self, size: int) -> int:
        """The random block has a tenth of the rows, as in the paper, but no more than a branch."""
        return min(size, self.initial_size or min(BRANCH_SIZE, max(32, size // 10)))
