from collections import Counter

import dask.array
import numpy as np
import pytest
import scipy.sparse as sp
import zarr

from distmmf import InputError
from distmmf.sources import ensure_symmetric, open_matrix, open_panels, plan_panels
from distmmf.store.folder import LocalFolder
from tests.sources.reading import in_job

SIZE = 700
HALF = np.random.default_rng(0).standard_normal((SIZE, SIZE)).astype(np.float32)
MATRIX = HALF + HALF.T


def through_panels(data, symmetrize=None, panel_bytes=2**26, top=0):
    def body(job):
        source = open_matrix(data).prepare(job)
        if symmetrize is not None:
            source = ensure_symmetric(source, job, symmetrize)
        panels = open_panels(source, job, panel_bytes)
        parts = [np.empty((SIZE - top, stop - start), panels.dtype) for start, stop in panels.bounds]
        for index, part in enumerate(parts):
            panels.read(index, part, top)
        return np.hstack(parts)

    return in_job(body)


@pytest.mark.parametrize("chunks", [(100, 100), (7, SIZE), (SIZE, 9), (SIZE, SIZE), (400, 300), (33, 50)])
@pytest.mark.parametrize("panel_bytes", [2**26, 2**17])
def test_panels_make_up_the_matrix_and_decode_each_chunk_once(tmp_path, monkeypatch, chunks, panel_bytes):
    array = zarr.create_array(tmp_path / "a", data=MATRIX, chunks=chunks)
    monkeypatch.setattr("distmmf.sources.readers.zarr_array._SPOT_CHECKED_FILES", 0)
    opened, real_open = Counter(), LocalFolder.open
    monkeypatch.setattr(
        LocalFolder, "open", lambda files, key="": opened.update([key]) or real_open(files, key)
    )
    np.testing.assert_array_equal(through_panels(array, panel_bytes=panel_bytes), MATRIX)
    assert list(opened.values()) == [1] * array.nchunks
    np.testing.assert_array_equal(through_panels(array, panel_bytes=panel_bytes, top=333), MATRIX[333:])


@pytest.mark.parametrize(
    "wrap", [np.asfortranarray, sp.coo_array, lambda a: dask.array.from_array(a, (90, 333))]
)
def test_panels_of_objects(wrap):
    np.testing.assert_array_equal(through_panels(wrap(MATRIX)), MATRIX)


@pytest.mark.parametrize("size", [1, 511, 512, 2048, 5000, 10**6])
@pytest.mark.parametrize("chunks", [(1, 1), (1024, 1024), (3, 10**6), (10**6, 10**6)])
def test_plans_cover_the_matrix_within_their_memory(size, chunks):
    plan = plan_panels((size, size), chunks, "f4", 2**28)
    starts, stops = zip(*plan.bounds, strict=True)
    assert (0, *stops) == (*starts, size)
    assert size * plan.width * 4 <= 2**28
    assert size < 512 or len(plan.bounds) >= 4


@pytest.mark.parametrize("wrap", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("scale", [1, 1e170, 1e-170])
class TestSymmetry:
    def test_rounding_passes(self, wrap, scale):
        values = (MATRIX + 1e-12 * HALF.astype(float)) * scale
        np.testing.assert_array_equal(through_panels(wrap(values), symmetrize=False), values)

    def test_asymmetry_is_placed_or_averaged(self, wrap, scale):
        values = MATRIX.astype(float) * scale
        values[600, 3] += 5 * scale
        relative = np.linalg.norm((values - values.T) / scale) / np.linalg.norm(values / scale)
        with pytest.raises(InputError, match=f"{relative:.2g} of .* row 3, column 600 .*--symmetrize"):
            through_panels(wrap(values), symmetrize=False)
        np.testing.assert_array_equal(through_panels(wrap(values), symmetrize=True), (values + values.T) / 2)

    def test_one_triangle_is_mirrored(self, wrap, scale):
        values = MATRIX.astype(float) * scale
        with pytest.raises(InputError, match="only its upper triangle"):
            through_panels(wrap(np.triu(values)), symmetrize=False)
        np.testing.assert_array_equal(through_panels(wrap(np.tril(values)), symmetrize=True), values)
