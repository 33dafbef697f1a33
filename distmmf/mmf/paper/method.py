"""The choices that the paper offers, and what they cost."""

from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import Literal

import numpy as np

from distmmf.errors import InputError, TooLargeError
from distmmf.kernels.search.candidates import DICTIONARY, EIGENVECTORS, OPTIMAL
from distmmf.mmf.engine.options import Options

TupleChoice = Literal["exhaustive", "correlation"]
RotationChoice = Literal["dictionary", "eigenvectors", "optimal"]

RULES = {"dictionary": DICTIONARY, "eigenvectors": EIGENVECTORS, "optimal": OPTIMAL}
LARGEST_DICTIONARY = 1000
# A rough rate for one core. It only has to tell minutes from hours.
STEPS_PER_SECOND = 10**9
LIMIT_SECONDS = 3600


@dataclass(frozen=True)
class Method:
    """How tuples and rotations are chosen."""

    order: int
    search: TupleChoice
    rotations: RotationChoice
    dictionary_size: int
    seed: int

    def __post_init__(self) -> None:
        checked = Options(order=self.order, seed=self.seed)
        if self.dictionary_size not in range(1, LARGEST_DICTIONARY + 1):
            raise InputError(
                f"dictionary_size must be from 1 to {LARGEST_DICTIONARY:,}, not {self.dictionary_size!r}."
            )
        vars(self).update(order=checked.order, seed=checked.seed, dictionary_size=int(self.dictionary_size))
        if self.search not in ("exhaustive", "correlation"):
            raise InputError(f"search must be 'exhaustive' or 'correlation', not {self.search!r}.")
        if self.rotations not in RULES:
            raise InputError(
                f"rotations must be one of {', '.join(map(repr, RULES))}, not {self.rotations!r}."
            )

    @property
    def rule(self) -> int:
        return RULES[self.rotations]

    @cached_property
    def dictionary(self) -> np.ndarray:
        """Random orthogonal matrices of each size up to the order: the Q factors of Gaussian matrices."""
        count = self.dictionary_size if self.rule == DICTIONARY else 0
        random = np.random.default_rng(self.seed)
        entries = np.zeros((self.order + 1, count, self.order, self.order))
        for size in range(2, self.order + 1):
            entries[size, :, :size, :size] = np.linalg.qr(random.standard_normal((count, size, size))).Q
        return entries

    @property
    def fit_steps(self) -> int:
        """The cost of fitting a rotation to one candidate."""
        passes = {DICTIONARY: 2 * self.dictionary_size, EIGENVECTORS: 30, OPTIMAL: 100}
        return int(passes[self.rule] * self.order**3)

    def batch_steps(self, size: int, core_size: int) -> int:
        """The cost of batch levels from `size` active rows down to `core_size`."""
        if self.search == "correlation":
            return (size - core_size) * (size**2 + self.fit_steps)
        candidates = comb(size + 1, self.order + 1) - comb(core_size + 1, self.order + 1)
        return candidates * self.fit_steps

    def insert_steps(self, start: int, stop: int, core_size: int) -> int:
        """The cost of growing from `start` rows to `stop`, a row at a time."""
        replays = (stop**3 - start**3) * self.order**2
        fits = (stop**2 - start**2) // 2 * (self.order + 1)
        last_levels = (stop - start) * self.batch_steps(core_size + 1, core_size)
        return replays + fits * self.fit_steps + last_levels


def require_feasible(steps: int, size: int, order: int) -> None:
    hours = steps // (STEPS_PER_SECOND * 3600)
    if steps > LIMIT_SECONDS * STEPS_PER_SECOND:
        estimate = "years" if hours > 20_000 else f"about {hours + 1:,} hours"
        raise TooLargeError(
            f"The paper's algorithm would take {estimate} on {size:,} rows at order {order}; "
            "use distmmf.factorize, which is made for this size."
        )
