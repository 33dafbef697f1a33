"""Products of a tile with a few float64 vectors. BLAS would first copy the tile, and convert a float32 one."""

import numpy as np

from distmmf.kernels.jit import kernel

_CACHED_NUMBERS = 2**15


@kernel
def tile_products(tile: np.ndarray, x: np.ndarray, left: int) -> np.ndarray:
    """`x[:, left : left + w] @ tile.T` in float64, for `tile` (h, w) and `x` (n, m).

    Four rows meet three vectors at a time, so that each number loaded is used several times. At the edges the
    last row or vector stands in for those that are missing.
    """
    height, width = tile.shape
    out = np.zeros((len(x), height))
    # The vectors' parts stay in cache while all the rows go by.
    run = max(1024, _CACHED_NUMBERS // max(1, len(x)))
    for start in range(0, width, run):
        columns, along = (
            slice(start, min(start + run, width)),
            slice(left + start, left + min(start + run, width)),
        )
        for top in range(0, height, 4):
            a, b = tile[top, columns], tile[min(top + 1, height - 1), columns]
            c, d = tile[min(top + 2, height - 1), columns], tile[min(top + 3, height - 1), columns]
            for first in range(0, len(x), 3):
                u, v = x[first, along], x[min(first + 1, len(x) - 1), along]
                w = x[min(first + 2, len(x) - 1), along]
                au = bu = cu = du = av = bv = cv = dv = aw = bw = cw = dw = 0.0
                for j in range(len(u)):
                    au, bu, cu, du = au + a[j] * u[j], bu + b[j] * u[j], cu + c[j] * u[j], du + d[j] * u[j]
                    av, bv, cv, dv = av + a[j] * v[j], bv + b[j] * v[j], cv + c[j] * v[j], dv + d[j] * v[j]
                    aw, bw, cw, dw = aw + a[j] * w[j], bw + b[j] * w[j], cw + c[j] * w[j], dw + d[j] * w[j]
                sums = ((au, bu, cu, du), (av, bv, cv, dv), (aw, bw, cw, dw))
                for vector in range(min(3, len(x) - first)):
                    for row in range(min(4, height - top)):
                        out[first + vector, top + row] += sums[vector][row]
    return out
