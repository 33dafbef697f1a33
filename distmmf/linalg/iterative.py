"""Iterative methods for a symmetric matrix known only by its products. Each product serves a whole block."""

import logging
from collections.abc import Callable

import numpy as np

logger = logging.getLogger("distmmf")

Product = Callable[[np.ndarray], np.ndarray]


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a / b`, but zero for a column whose iteration has ended exactly."""
    return a * np.divide(1, b, out=np.zeros_like(b), where=b != 0)


def minimal_residual(
    multiply: Product, precondition: Product, b: np.ndarray, goals: np.ndarray, most_steps: int
) -> tuple[np.ndarray, int]:
    """Preconditioned MINRES on each column of `b`, until the residuals' norms seem to be within `goals`.

    It takes about as many steps as conjugate gradients, and needs only the preconditioner to be definite.
    """
    x, residual = np.zeros_like(b), b.copy()
    lanczos, previous, preconditioned = b, np.zeros_like(b), precondition(b)
    beta = np.sqrt(_dots(lanczos, preconditioned))
    remaining, cosine, sine = beta, -np.ones_like(beta), np.zeros_like(beta)
    above = far_above = np.zeros_like(beta)
    direction = last_direction = np.zeros_like(b)
    lanczos = _ratio(lanczos, beta)
    for step in range(1, most_steps + 1):
        v = _ratio(preconditioned, beta)
        image = multiply(v) - beta * previous
        alpha = _dots(v, image)
        image -= alpha * lanczos
        preconditioned = precondition(image)
        beta = np.sqrt(np.maximum(_dots(image, preconditioned), 0))
        previous, lanczos = lanczos, _ratio(image, beta)

        # One more Givens rotation extends the QR factors of the Lanczos matrix.
        delta, pivot = cosine * above + sine * alpha, sine * above - cosine * alpha
        update = v - far_above * last_direction - delta * direction
        far_above, above = sine * beta, -cosine * beta
        gamma = np.hypot(pivot, beta)
        cosine, sine = _ratio(pivot, gamma), _ratio(beta, gamma)
        last_direction, direction = direction, _ratio(update, gamma)
        x += cosine * remaining * direction
        remaining = sine * remaining
        residual = sine**2 * residual - remaining * cosine * lanczos

        norms = np.sqrt(_dots(residual, residual))
        if step >= 16 and step.bit_count() == 1:
            logger.info("Step %d: the residual is %.2g times its goal", step, (norms / goals).max())
        unfinished = norms > goals
        if not unfinished.any():
            return x, step
        remaining = remaining * unfinished
    return x, most_steps
