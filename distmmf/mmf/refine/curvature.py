"""How steeply the error grows as each level turns. Scaling steps by it makes descent several times as fast.

With `uᵢ` the share of final row i in a level's tuple and `λᵢ` its eigenvalue in `H`, a skew turn `W` moves
`Σ (uᵢᵀ W uⱼ)² (λᵢ − λⱼ)²` of energy out of `H`, summed over pairs that are not both in the core. That needs only
the moments `Σ λᵢᵖ uᵢ uᵢᵀ` for p = 0, 1, 2, which a few random probes give without the matrix.
"""

from collections.abc import Callable

import numpy as np

from distmmf.kernels.apply.pairs import add_level_products
from distmmf.linalg.operands import TILE_WIDTH
from distmmf.mmf.refine.residual import ScaledLevels
from distmmf.mmf.refine.turns import above_diagonal, levels_last, skew, times

DAMPING = 2e-3
"""A floor under each curvature, as a share of its level's mean and of the median level's."""


def inverse_curvature(
    levels: ScaledLevels, diagonal: np.ndarray, core: np.ndarray, tiles: int
) -> Callable[[np.ndarray], np.ndarray]:
    """The map from gradients to Newton steps, each level on its own, both as (levels, angles) arrays.

    It is estimated from so many `tiles` of 64 probes.
    """
    rng, in_core = np.random.default_rng(0), np.zeros(levels.size, bool)
    in_core[levels.core_indices] = True
    # A pair of wavelets comes up twice in the sum, but a wavelet with a core row only once.
    wavelets = _moments(levels, diagonal, core, np.where(in_core, 0.0, 1.0), tiles, rng)
    partners = _moments(levels, diagonal, core, np.where(in_core, np.sqrt(2), 1.0), tiles, rng)

    # In this basis the quadratic form is nearly diagonal.
    basis = np.linalg.eigh(partners[2])[1]
    s0, s1, s2, t0, t1, t2 = (np.matmul(basis.mT @ each, basis, out=each) for each in (*wavelets, *partners))
    curvature = np.maximum(_paired(s0, t2) + _paired(s2, t0) - 2 * _paired(s1, t1), 0)
    means = curvature.mean(axis=(1, 2), keepdims=True)
    typical = np.median(means[means > 0]) if means.any() else 1.0
    curvature += DAMPING * (means + typical)

    order, is_member = levels.tuples.shape[1], levels.tuples >= 0
    basis = levels_last(basis * is_member[:, :, None], np.float32)
    transposed, scales = basis.swapaxes(0, 1), levels_last(typical / curvature, np.float32)

    def apply(gradient: np.ndarray) -> np.ndarray:
        turns = times(times(transposed, skew(gradient / typical, order, np.float32)), basis) * scales
        return np.ascontiguousarray(times(times(basis, turns), transposed)[above_diagonal(order)].T)

    return apply


def _paired(s: np.ndarray, t: np.ndarray) -> np.ndarray:
    """`tr(Wᵀ s W tᵀ)` for each unit turn `W = e_a e_bᵀ − e_b e_aᵀ`."""
    half = np.einsum("laa,lbb->lab", s, t) - s * t.mT
    return half + half.mT


def _moments(
    levels: ScaledLevels,
    diagonal: np.ndarray,
    core: np.ndarray,
    weights: np.ndarray,
    tiles: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """The three moments of the weighted rows. Each falls into one probe, and the widest into different ones."""
    moments = np.zeros((3, *levels.rotations.shape))
    ranks = np.argsort(np.r_[levels.tuples[:, 0], levels.core_indices])
    probe_numbers = ranks[:, None] % (tiles * TILE_WIDTH)
    entries = (weights * rng.choice([-1.0, 1.0], levels.size))[:, None]
    for tile in np.arange(tiles * TILE_WIDTH).reshape(tiles, -1):
        probes = entries * (probe_numbers == tile)
        images = diagonal[:, None] * probes
        images[levels.core_indices] = core @ probes[levels.core_indices]
        for moment, pair in zip(moments, [(probes, probes), (probes, images), (images, images)], strict=True):
            add_level_products(np.hstack(pair), levels.tuples, levels.rotations, moment)
    return moments
