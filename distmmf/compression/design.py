"""Choose the rank and the order, from forecasts of a few designs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from distmmf.compression.basis import CORE_SIZE
from distmmf.compression.deflation import eigenpairs_of_block
from distmmf.compression.forecast import Design, Sample, forecast, rotation_bytes
from distmmf.compression.goal import Goal
from distmmf.runtime import Runner

LOW_ORDER, USUAL_ORDER, HIGH_ORDER = 2, 4, 8
HIGH_ORDER_GAIN = 4 / 3
"""The high order doubles the time of the job and of a product, so it must save a quarter."""
RANK_GAIN = 1.02
"""Each higher rank, too, must be worth its time."""
RANKS = 0, 1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048
LEAST_GAP = 5
"""A spectrum has a gap where it falls faster than this power of the rank."""
TELLING_COUPLINGS = 4
"""With fewer than this many a row, the block has too few close rows to show what rotations can gain."""


@dataclass(frozen=True)
class Designer:
    sample: Sample
    goal: Goal
    memory: int
    runner: Runner

    def shortlist(self) -> list[Design]:
        """The best design with rotations and the best without, the more promising first."""
        sample, plain = self.sample, self._best_plain()
        if (rotated := self._best_rotated(plain)) is None:
            return [plain]
        for_rotations = sample.size * rotation_bytes(USUAL_ORDER, rotated.angle_step)
        if rotated.coupling_bytes < for_rotations / 2:
            rotated = min(rotated, self._best([rotated.rank], LOW_ORDER), key=self._cost)
        elif rotated.coupling_bytes > 2 * for_rotations and HIGH_ORDER_GAIN * self._cost(
            rotated
        ) < self._cost(plain):
            higher = self._best([rotated.rank], HIGH_ORDER)
            rotated = higher if HIGH_ORDER_GAIN * self._cost(higher) < self._cost(rotated) else rotated
        is_blind = sample.ratio > 1 and plain.couplings / (sample.size * sample.ratio) < TELLING_COUPLINGS
        if is_blind and plain.coupling_bytes > 2 * for_rotations:
            return [rotated, plain]
        return sorted([plain, rotated], key=self._cost)

    def might_want_low_rank(self) -> bool:
        """Half the block's own eigenvectors flatter low rank. If even they lose, the matrix's are not worth finding."""
        half = self.sample.block[::2, ::2]
        own = replace(self.sample, block=half, low_rank=eigenpairs_of_block(half, self.sample.size))
        designer = replace(self, sample=own)
        plain = designer._best_plain()
        return plain.rank > 0 and min(plain, designer._best_rotated(plain) or plain, key=self._cost).rank > 0

    def _best_plain(self) -> Design:
        most = len(self.sample.low_rank.values)
        return self._best({min(rank, most) for rank in (*RANKS, most, self._rank_before_gap())}, 0)

    def _rank_before_gap(self) -> int:
        """Where the spectrum falls most steeply, within a quarter of the block's rows; 0 if it falls smoothly."""
        sizes = np.abs(self.sample.low_rank.values[: len(self.sample.block) // 4])
        # Eigenvalues that decay as a power fall faster at first.
        falls = np.log(sizes[:-1] / sizes[1:]) * np.arange(1, len(sizes))
        return 1 + int(falls.argmax()) if falls.max(initial=0) > LEAST_GAP else 0

    def _best_rotated(self, plain: Design) -> Design | None:
        """Rotations take over part of the eigenvectors' work. None where they alone would cost more than it all."""
        size = self.sample.size
        if size <= 2 * CORE_SIZE or plain.nbytes < size * rotation_bytes(LOW_ORDER, 1):
            return None
        return self._best({0, plain.rank // 8, plain.rank // 3, self._rank_before_gap()}, USUAL_ORDER)

    def _best(self, ranks: Iterable[int], order: int) -> Design:
        def with_rank(rank: int) -> Design:
            return forecast(self.sample, self.goal, self.memory, rank, order)

        with self.runner.on_driver():
            designs = self.runner.map("Trying designs", with_rank, sorted(ranks))
        return min(enumerate(designs), key=lambda pair: self._cost(pair[1]) * RANK_GAIN ** pair[0])[1]

    def _cost(self, design: Design) -> float:
        return self.goal.cost(design.error, design.nbytes)
