"""Rotations that make each component large on a few features, and small on the rest."""

from __future__ import annotations

import numpy as np

from distmmf.ppca.gaussian import leading_signs

ROTATIONS = ("varimax", "promax")
_MOST_STEPS = 5000
_TOLERANCE = 1e-13
# Shorter loadings are those of a constant feature or one without weight, which has no say in the rotation.
_LEAST_LENGTH = 1e-7


def find_rotation(loadings: np.ndarray, method: str, power: float) -> np.ndarray:
    """The (q, q) matrix that multiplies the loadings (d, q). The columns come out longest first, and oriented.

    Each feature's loadings are first brought to unit length (Kaiser), so that weak features count as well.
    """
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    counted = lengths[:, 0] > _LEAST_LENGTH * lengths.max()
    directions = loadings[counted] / lengths[counted]
    turn = _varimax(directions)
    if method == "promax":
        turn = turn @ _promax(directions @ turn, power)
    rotated = loadings @ turn
    order = np.argsort(-np.linalg.norm(rotated, axis=0), kind="stable")
    return (turn * leading_signs(rotated.T))[:, order]


def _varimax(loadings: np.ndarray) -> np.ndarray:
    """The orthogonal matrix that maximizes the variance of the squared loadings in each column."""
    turn, reached = np.eye(loadings.shape[1]), 0.0
    for _ in range(_MOST_STEPS):
        rotated = loadings @ turn
        squares = rotated**2
        left, gains, right = np.linalg.svd(loadings.T @ (rotated * (squares - squares.mean(axis=0))))
        if gains.sum() <= reached * (1 + _TOLERANCE) + _TOLERANCE:
            break
        turn, reached = left @ right, gains.sum()
    return turn


def _promax(loadings: np.ndarray, power: float) -> np.ndarray:
    """The oblique matrix that takes varimax loadings nearest to their own power, keeping unit latent variances."""
    sizes = np.abs(loadings)
    target = np.sign(loadings) * (sizes / sizes.max(axis=0)) ** power
    fitted = np.linalg.lstsq(loadings, target, rcond=None)[0]
    return fitted * np.linalg.norm(np.linalg.inv(fitted), axis=1)
