"""Lower an MMF's error with its tuples fixed: limited-memory BFGS over the angles of all levels at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from distmmf.linalg.streaming import Pass, pass_in_memory
from distmmf.mmf.refine.curvature import inverse_curvature
from distmmf.mmf.refine.residual import ScaledLevels, kept_part, missed_by_row, unit_scale
from distmmf.mmf.refine.turns import above_diagonal, turned

State = dict[str, np.ndarray]
"""Where a descent stands, as plain arrays that a checkpoint can hold."""
Objective = Callable[[np.ndarray, State | None], State]
"""A function of rotations and the state that they were reached from. It gives the squared "error", its "gradient" by
the angle between each two members of a level, and `H`: its "diagonal" by row, and its "core"."""

HISTORY = 12
STEPS_PER_CURVATURE = 40
STEPS_PER_TILE = 5
"""The curvature is estimated from one tile of probes for so many steps, as a longer descent repays a better one."""
LEAST_SINGLE_PRECISION_ERROR = 1e-3
"""Below this relative error, float32 cannot tell a good step from a bad one."""
LEAST_GAIN = 1e-7
"""Once steps promise less than this share of the squared error, the descent has ended."""


def descent_dtype(relative_error: float) -> type:
    """The fastest dtype that resolves changes in this error."""
    return np.float32 if relative_error >= LEAST_SINGLE_PRECISION_ERROR else np.float64


def exact_objective(levels: ScaledLevels, over_matrix: Pass) -> Objective:
    """The true squared error, from two passes over the matrix."""

    upper = (slice(None), *above_diagonal(levels.tuples.shape[1]))

    def evaluate(rotations: np.ndarray, _before: State | None) -> State:
        dtype = levels.rotations.dtype
        basis = replace(levels, rotations=rotations.astype(dtype))
        diagonal, core = over_matrix("Refining", kept_part, basis)
        kept = (part.astype(dtype) for part in (diagonal, core))
        squares, gradient = over_matrix("Refining", missed_by_row, basis, *kept, True)
        return {
            "diagonal": diagonal,
            "core": core,
            "error": squares.sum(keepdims=True),
            "gradient": 2 * gradient[upper],
        }

    return evaluate


class Descent:
    """Each step evaluates the objective once, and is taken only if it lowers the error."""

    def __init__(self, tuples: np.ndarray, size: int, objective: Objective) -> None:
        self._tuples, self._size, self._objective = tuples, size, objective

    def start(self, rotations: np.ndarray) -> State:
        state = self._evaluate(rotations, None)
        history = np.empty((0, *state["gradient"].shape), np.float32)
        # Each level's Newton step ignores those of the levels that share its rows, and together they overshoot.
        length = np.array([min(0.7, 2 / rotations.shape[1])])
        return state | {"steps": history, "changes": history, "length": length}

    def advance(self, state: State, steps: int) -> State:
        """The state after this many trial steps, or fewer if there is nothing left to gain."""
        for count in range(steps):
            if count % STEPS_PER_CURVATURE == 0:
                newton = self._newton(state, min(max(steps // STEPS_PER_TILE, 2), 8))
            step = _direction(state, newton)
            slope = _inner(state["gradient"], step) * state["unit"][0]
            if not -slope > LEAST_GAIN * state["error"][0]:
                break
            trial = self._evaluate(turned(state["rotations"], step), state)
            rise = trial["error"][0] - state["error"][0]
            if rise < 0:
                state = _remember(state | trial, step, trial["gradient"] - state["gradient"])
            else:
                # The next step goes to the minimum of the parabola with this slope and this rise.
                state = state | {"length": state["length"] * max(0.1, slope / (2 * (slope - rise)))}
        return state

    def _newton(self, state: State, tiles: int) -> Callable[[np.ndarray], np.ndarray]:
        levels = ScaledLevels(self._tuples, state["rotations"], self._size, 1.0)
        root = np.sqrt(state["unit"][0])
        return inverse_curvature(levels, state["diagonal"] / root, state["core"] / root, tiles)

    def _evaluate(self, rotations: np.ndarray, before: State | None) -> State:
        """The gradient is divided by the first error, its "unit", so that float32 holds it at any scale."""
        found = self._objective(rotations, before)
        unit = np.maximum(found["error"], 1e-300) if before is None else before["unit"]
        gradient = (found["gradient"] / unit).astype(np.float32, order="C")
        return found | {"rotations": rotations, "unit": unit, "gradient": gradient}


def _inner(a: np.ndarray, b: np.ndarray) -> float:
    # BLAS would split the sum by its threads, and the result would depend on the machine's cores.
    return float(np.einsum("ij,ij->", a, b))


def _direction(state: State, newton: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The two-loop recursion of limited-memory BFGS."""
    history = [(s, y, _inner(s, y)) for s, y in zip(state["steps"], state["changes"], strict=True)]
    direction, weights = -state["gradient"], []
    for step, change, product in reversed(history):
        weights.append(_inner(step, direction) / product)
        direction -= weights[-1] * change
    direction = newton(direction)
    if history:
        _, change, product = history[-1]
        direction *= product / _inner(change, newton(change))
    else:
        direction /= 2
    for (step, change, product), weight in zip(history, reversed(weights), strict=True):
        direction += (weight - _inner(change, direction) / product) * step
    return float(state["length"][0]) * direction


def _remember(state: State, step: np.ndarray, change: np.ndarray) -> State:
    if not _inner(step, change) > 0:
        return state | {"length": np.minimum(2 * state["length"], 1)}
    return state | {
        "steps": np.concatenate([state["steps"][1 - HISTORY :], step[None]]),
        "changes": np.concatenate([state["changes"][1 - HISTORY :], change[None]]),
        "length": np.ones(1),
    }


def refit_rotations(
    matrix: np.ndarray, tuples: np.ndarray, rotations: np.ndarray, steps: int, relative_error: float = 0.0
) -> np.ndarray:
    """Better rotations for a symmetric matrix in memory. Given about its present error, it may work in float32."""
    if not len(tuples) or not steps:
        return rotations
    scale = unit_scale(max(matrix.max(), -matrix.min()))
    levels = ScaledLevels(
        np.array(tuples), rotations.astype(descent_dtype(relative_error)), len(matrix), scale
    )
    descent = Descent(levels.tuples, len(matrix), exact_objective(levels, pass_in_memory(matrix)))
    return descent.advance(descent.start(rotations), steps)["rotations"]
