"""Iterative methods for a symmetric matrix known only by its products. Each product serves a whole block."""

import logging
from collections.abc import Callable

import numpy as np

from distmmf.errors import NotAccurateEnoughError

logger = logging.getLogger("distmmf")

Product = Callable[[np.ndarray], np.ndarray]

EIGENVECTOR_TOLERANCE = 1e-9
MOST_EIGENVECTOR_PASSES = 1000
_BLOCKS_KEPT, _MOST_BLOCKS = 4, 8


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


def leading_eigenpairs(multiply: Product, size: int, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of largest magnitude and their vectors, by a block Krylov method with thick restarts.

    An estimate of the next eigenvalue follows the others, unless there is none.
    """
    width = eigenvector_block(count)
    basis, images = np.empty((size, 0)), np.empty((size, 0))
    fresh = np.random.default_rng(seed).normal(size=(size, width))
    scale = 0.0
    for _ in range(MOST_EIGENVECTOR_PASSES):
        fresh = _orthonormal_to(basis, fresh)
        image = multiply(fresh)
        scale = scale or np.abs(image).max() or 1.0
        basis, images = np.hstack([basis, fresh]), np.hstack([images, image / scale])
        values, mixes = np.linalg.eigh(basis.T @ images)
        ranking = np.argsort(-np.abs(values), kind="stable")
        values, mixes = values[ranking], mixes[:, ranking]
        vectors = basis @ mixes[:, :width]
        fresh = images @ mixes[:, :width] - vectors * values[:width]
        # What lies within the basis is the matrix's own asymmetry, which no further pass would remove.
        fresh -= basis @ (basis.T @ fresh)
        misfit = np.linalg.norm(fresh[:, :count], axis=0).max()
        if misfit <= EIGENVECTOR_TOLERANCE * abs(values[0]) or basis.shape[1] == size:
            return values[: count + 1] * scale, vectors[:, :count]
        if basis.shape[1] >= _MOST_BLOCKS * width:
            kept = mixes[:, : _BLOCKS_KEPT * width]
            basis, images = basis @ kept, images @ kept
    raise NotAccurateEnoughError(
        f"The {count} leading eigenvectors did not settle in {MOST_EIGENVECTOR_PASSES} passes, as their "
        "eigenvalues are nearly equal to the next ones; choose another rank."
    )


def eigenvector_block(count: int) -> int:
    """How many vectors each pass multiplies."""
    return count + max(6, count // 4)


def eigenvector_bytes(size: int, count: int) -> int:
    """The memory that `leading_eigenpairs` takes: the basis and its images, and a copy of each as they grow."""
    return 4 * 8 * size * min(size, _MOST_BLOCKS * eigenvector_block(count))


def _orthonormal_to(basis: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Dependent vectors come out as arbitrary directions, which the later rounds also clear of the basis."""
    vectors = vectors[:, : len(basis) - basis.shape[1]]
    for _ in range(2):
        vectors = np.linalg.qr(vectors - basis @ (basis.T @ vectors))[0]
    if basis.size and np.abs(basis.T @ vectors).max() > 1e-12:
        return np.linalg.qr(np.hstack([basis, vectors]))[0][:, basis.shape[1] :]
    return vectors
