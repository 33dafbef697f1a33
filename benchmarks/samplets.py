"""Samplets at their best, for the `compress` suite. It runs under SAMPLETS_PYTHON, which must have the package fmca.

    python samplets.py POINTS.npy LENGTH FOLDER TOLERANCE...

The kernel exp(−distance / LENGTH) is transformed exactly, with each number of vanishing moments in turn, and keeps
its largest entries. For each tolerance this prints the fewest entries of one triangle that reach it, and writes to
FOLDER the entries that reach half of it.
"""

import json
import sys

import FMCA
import numpy as np
from scipy.sparse import csr_array, save_npz
from scipy.spatial.distance import cdist

MOMENTS = 2, 3, 4, 5, 6


def transformed(points: np.ndarray, length: float, moments: int) -> np.ndarray:
    tree = FMCA.SampletTree(points.T, moments)
    ordered = points[np.ravel(tree.indices())]
    once = FMCA.sampletTransform(tree, np.exp(-cdist(ordered, ordered) / length))
    return FMCA.sampletTransform(tree, once.T)


def main(points_file: str, length: str, folder: str, *tolerances: str) -> None:
    points, fewest = np.load(points_file), dict.fromkeys(tolerances, sys.maxsize)
    is_upper = ~np.tri(len(points), dtype=bool)
    for moments in MOMENTS:
        matrix = transformed(points, float(length), moments)
        sizes, norm = np.sort(np.abs(matrix[is_upper]).astype(np.float32)), np.linalg.norm(matrix)
        errors = np.sqrt(2 * np.cumsum(np.square(sizes, dtype=float))) / norm
        for tolerance in tolerances:
            count = len(points) + len(sizes) - int(np.searchsorted(errors, float(tolerance)))
            if count < fewest[tolerance]:
                fewest[tolerance], floor = count, sizes[np.searchsorted(errors, float(tolerance) / 2)]
                kept = csr_array(np.where(np.abs(matrix) >= floor, matrix, 0))
                save_npz(f"{folder}/{tolerance}.npz", kept, compressed=False)
    print(json.dumps(fewest))


if __name__ == "__main__":
    main(*sys.argv[1:])
