"""How well a model with so many components fills entries that were hidden from it.

A quarter of the rows each lose the entries that another row really lacks. Scattered entries would be too easy to
fill from their neighbours, so the rows of a complete table lose a run of a quarter of the features.
"""

from __future__ import annotations

import numpy as np

from distmmf.ppca.gaussian import Gaussian
from distmmf.ppca.model import select_active
from distmmf.ppca.solvers.methods import Solver
from distmmf.ppca.solvers.patterns import PATTERNS, draw_for_rows
from distmmf.sources import Source
from distmmf.sources.moments import tiles
from distmmf.sources.views import View

_SHARE = 0.25
_LEAST_HIDDEN_ENTRIES = 100


class HeldOut:
    """`solver` fits the table without the hidden entries."""

    def __init__(self, whole: Solver) -> None:
        self._whole, self._rows = whole, whole.rows()
        if not whole.seen.has_gaps:
            # Rows that are all mean leave the components as they are, and the exact methods still apply.
            self._hide(_runs(whole.width), whole.seen.mean)
            return
        self._hide(~whole.patterns if len(whole.patterns) else _runs(whole.width))
        if (whole.seen.observed - self.solver.seen.observed)[
            self.solver.active
        ].sum() < _LEAST_HIDDEN_ENTRIES:
            self._hide(_runs(whole.width))

    def error(self, count: int) -> float:
        """The root mean square error of the hidden entries, on the scale on which the features are fitted.

        It is infinite if some of several components vanished, as that model is no other than a smaller one.
        """
        solution, active = self.solver.fit(count), self.solver.active
        if count > max(solution.supported, 1):
            return np.inf
        scale = self._whole.scaling.factors[active[self._whole.active]]
        sums = self._rows.map("Testing", _errors, self._masks[:, active], active, solution.gaussian, scale)
        squares, entries = np.sum(sums, axis=0)
        return float(np.sqrt(squares / max(entries, 1)))

    def _hide(self, masks: np.ndarray, mean: np.ndarray | None = None) -> None:
        whole = self._whole
        self._masks = np.zeros((len(masks), len(whole.active)), bool)
        self._masks[:, whole.active] = masks
        if mean is None:
            table = _Hidden(self._rows.source, self._masks, np.full(len(whole.active), np.nan))
        else:
            table = _Hidden(self._rows.source, whole.active[None], mean)
        self.solver = Solver.survey(self._rows.job, table, whole.request, whole.weights)


class _Hidden(View):
    """A table with `fill` wherever a held-out row's mask is set."""

    def __init__(self, base: Source, masks: np.ndarray, fill: np.ndarray) -> None:
        super().__init__(base, masks, fill)
        self._masks, self._fill = masks, fill

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        out = self.base.read(rows, columns, out)
        held, masks = _held_rows(rows.start, len(out), self._masks[:, columns])
        out[held] = np.where(masks, self._fill[columns], out[held])
        return out


def _runs(width: int) -> np.ndarray:
    starts = np.linspace(0, width, min(width, PATTERNS), endpoint=False).astype(int)
    return (np.arange(width) - starts[:, None]) % width < max(1, int(_SHARE * width))


def _held_rows(first: int, count: int, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of these rows are held out, and the mask of each."""
    # The rows of the lowest draws lend their gaps, so those of the highest take them.
    draws = (1 - draw_for_rows(first, count)) / _SHARE
    held = np.flatnonzero(draws < 1)
    return held, masks[(draws[held] * len(masks)).astype(int)]


def _errors(
    block: np.ndarray,
    origin: tuple[int, int],
    masks: np.ndarray,
    active: np.ndarray,
    model: Gaussian,
    scale: np.ndarray,
) -> tuple[float, int]:
    held, hidden = _held_rows(origin[0], len(block), masks)
    squares, entries = 0.0, 0
    for part in tiles((len(held), max(block.shape[1], model.loadings.shape[1] ** 2)), least=16):
        rows = select_active(block[held[part]], active)
        filled = model.predict(model.infer(np.where(hidden[part], np.nan, rows)).means.T)
        errors = ((filled - rows) * scale)[hidden[part] & ~np.isnan(rows)]
        squares, entries = squares + errors @ errors, entries + len(errors)
    return squares, entries
