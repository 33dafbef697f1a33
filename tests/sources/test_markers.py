import re

import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr

import distmmf
from distmmf import InputError, open_table
from distmmf.sources.protocol import spans
from tests.sources.reading import whole
from tests.sources.test_files import anndata_store

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RNG = np.random.default_rng(0)
SHAPE = (400, 6)
RETURNS = (9 * RNG.standard_t(4, SHAPE)).clip(-80).round(2)
MEASURES = RNG.random(SHAPE).round(3) * [25, 25, 360, 1, 1, 5000]


def marked(values, marker, columns=(0, 1)):
    values = values.copy()
    values[np.ix_(range(50, 60), columns)] = marker
    return values


@pytest.mark.parametrize(
    "values",
    [
        marked(RETURNS, -99.99),
        marked(RETURNS, -999, [3]).astype("f4"),
        marked(RETURNS, 9.96921e36).astype("f4"),
        marked(RETURNS, -1e30),
        marked(RNG.integers(0, 3, SHAPE), -127).astype("i1"),
        marked(RNG.integers(0, 101, SHAPE), -128).astype("i1"),
        marked(RNG.integers(0, 3, SHAPE), 255).astype("u1"),
        marked(RNG.integers(-100, 101, SHAPE), -127).astype("i1"),
        marked(RNG.integers(0, 3, SHAPE), -9),
        marked(RNG.integers(0, 3, SHAPE), 9),
        marked(RNG.integers(-900, 4000, SHAPE), -32768).astype("i2"),
        marked(MEASURES, 99),
        marked(RNG.uniform(-40, 100, SHAPE).round(1), -99),
        marked(MEASURES, 99.99, [3]),
        marked(MEASURES, 999, [2]),
        marked(MEASURES, -200),
        marked(MEASURES, -1234.5),
        marked(marked(MEASURES, -99.9), 999.9, [3]),
    ],
)
def test_following_the_advice_makes_gaps_of_the_markers(tmp_path, values):
    np.save(tmp_path / "t.npy", values)
    pd.DataFrame(values).add_prefix("x").to_csv(tmp_path / "t.csv", index=False)
    is_marked = np.zeros(SHAPE, bool)
    is_marked[50:60] = (values[50:60] == values[50]).all(axis=0)
    for data in (values, tmp_path / "t.npy", tmp_path / "t.csv"):
        with pytest.raises(InputError, match="may mark gaps") as refusal:
            open_table(data)
        markers = list(map(float, re.findall(r"--missing (-?\d\S*)", str(refusal.value))))
        np.testing.assert_array_equal(np.isnan(whole(open_table(data, missing=markers))), is_marked)
        assert not np.isnan(whole(open_table(data, missing=()))).any()


HONEST = {
    "clipped at a floor": (40 * RNG.standard_normal(SHAPE) - 60).clip(-99.99),
    "saturated pixels": (
        RNG.normal(200, 80, SHAPE).clip(0, 255) * (RNG.random(SHAPE) < [0.02, 1, 1, 1, 1, 1])
    ).astype("u1"),
    "a few strokes": RNG.choice([0, 4, 250, 253, 254], (12, 2000), p=[0.6, 0.1, 0.02, 0.26, 0.02]),
    "black or white": 255 * RNG.integers(0, 2, SHAPE).astype("u1"),
    "three levels": 127 * RNG.integers(-1, 2, SHAPE).astype("i1"),
    "all bytes": RNG.integers(-128, 128, SHAPE).astype("i1"),
    "loud audio": (3e4 * RNG.standard_normal(SHAPE)).clip(-32768, 32767).astype("i2"),
    "rain": RNG.gamma(2, 5, SHAPE) * (RNG.random(SHAPE) < 0.2),
    "zeros beside large values": RNG.normal(1000, 5, SHAPE) * (RNG.random(SHAPE) < 0.7),
    "frost": RNG.integers(-9, 25, SHAPE),
    "percentiles": RNG.integers(1, 100, SHAPE),
    "heavy-tailed counts": RNG.zipf(1.7, (300, 3000)).clip(max=10**6),
    "heavy-tailed changes": (20 * RNG.standard_t(2, (300, 3000))).round(),
    "masses of stars": 10 ** RNG.uniform(28, 32, SHAPE),
    "a constant": np.full(SHAPE, -999.0),
    "a constant column": np.c_[MEASURES, np.full(400, 999)],
    "scaled to ±1": np.where(RNG.random(SHAPE) < 0.5, -1, RNG.uniform(0.9, 1, SHAPE)),
    "logs of counts": np.log(RNG.poisson(2, SHAPE) + 1e-12),
    "rare round amounts": RNG.choice([0, 1, 2, 100], SHAPE, p=[0.9, 0.04, 0.03, 0.03]),
    "white on a dark ground": marked(RNG.integers(0, 40, SHAPE), 255).astype("u1"),
    "silence in decibels": marked(RNG.normal(-30, 4, SHAPE), -100),
    "air in a scan": marked(RNG.normal(40, 30, SHAPE).round(), -1000),
    "one round outlier": np.r_[RETURNS, [[-1e4, 0, 0, 0, 0, 1e4]]],
    "eight levels": 32 * RNG.integers(-4, 4, SHAPE),
    "a few rows of small integers": RNG.integers(-10, 10, (8, 50_000)),
    "a dear article": marked(RNG.uniform(2, 30, SHAPE).round(2), 99.99, [2]),
    "longitudes": np.c_[MEASURES, RNG.choice([-99, -74.01, -71.06, -0.13, 2.35], 400)],
    "one station's longitude": np.c_[MEASURES, np.full(400, -99)],
    "near the largest half": RNG.uniform(-6e4, 6e4, SHAPE).astype("f2"),
    "near the largest double": RNG.uniform(-1, 1, SHAPE) * 1.7e308,
    "all gaps": np.full(SHAPE, np.nan),
}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_extremes_are_values(kind):
    np.testing.assert_array_equal(whole(open_table(HONEST[kind])), HONEST[kind])


def test_a_marker_behind_another_is_named_too():
    values = marked(RETURNS, -99.99)
    values[70:75, :2] = -999
    with pytest.raises(InputError, match=r"--missing -999 --missing -99\.99 "):
        open_table(values)
    with pytest.raises(InputError, match=r"pass --missing -99\.99 "):
        open_table(values, missing=-999)
    assert np.isnan(whole(open_table(values, missing=[-999, "none"]))).sum() == 10


def test_a_marker_far_down_a_large_table_stops_the_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("distmmf.sources.markers._ENTRIES_AT_ONCE", 400)
    monkeypatch.setattr("distmmf.sources.markers._MOST_ENTRIES_UP_FRONT", 400)
    values = RETURNS.copy()
    values[391, 4] = -9999
    zarr.create_array(tmp_path / "t.zarr", data=values, chunks=(100, 6))
    for data in (values, tmp_path / "t.zarr", dask.array.from_array(values, 100), sp.csr_array(values)):
        with pytest.raises(InputError, match="--missing -9999 "):
            distmmf.PPCA(1).fit(data)
    gaps = np.isnan(whole(open_table(tmp_path / "t.zarr", missing=-9999)))
    assert np.argwhere(gaps).tolist() == [[391, 4]]


@pytest.mark.parametrize("marker", [-99.99, -9, 99, 1e20])
def test_a_marker_in_a_matrix_is_found_wherever_it_is_stored(tmp_path, monkeypatch, marker):
    matrix = np.corrcoef(RETURNS[:30]).astype("f4")
    matrix[27, 3:6] = matrix[3:6, 27] = marker
    np.save(tmp_path / "m.npy", matrix)
    zarr.create_array(tmp_path / "m.zarr", data=matrix, chunks=(8, 8))
    anndata_store(tmp_path / "sparse.zarr", sp.csr_array(matrix))
    monkeypatch.setattr("distmmf.sources.readers.compressed_rows.IN_MEMORY_BYTES", 0)
    for data in (matrix, sp.csr_array(matrix), dask.array.from_array(matrix, 8), *tmp_path.iterdir()):
        with pytest.raises(InputError, match=r"lies far .* at row (3|27)\b.* --missing none"):
            distmmf.eigenpairs(data, 2)
        np.testing.assert_array_equal(whole(distmmf.open_matrix(data, missing=())), matrix)


def test_a_lone_marker_far_down_a_large_matrix_stops_the_workers(tmp_path, client):
    matrix = np.eye(1100, dtype="f4") + 0.01
    matrix[1090, 1050] = matrix[1050, 1090] = -999
    zarr.create_array(tmp_path / "m.zarr", data=matrix, chunks=(256, 256))
    with pytest.raises(InputError, match=r"-999 lies far below .* row 10[59]0"):
        distmmf.factorize(tmp_path / "m.zarr", client=client)


def test_large_entries_of_a_matrix_are_no_markers():
    weights = np.ones((6, 6))
    weights[1, 4] = weights[4, 1] = 999
    scales = np.r_[np.ones(4), 1e3, 1e25]
    for honest in (
        weights,
        999 * (1 - np.eye(6)),
        np.diag(weights.sum(axis=0)) - weights,
        np.ones((100, 100)) - 100 * np.eye(100),
        np.cov(RETURNS.T) * scales * scales[:, None],
        1e30 * np.abs(RETURNS[:6] + RETURNS[:6].T) * (1 - np.eye(6)),
        np.float16(weights * 60),
    ):
        np.testing.assert_array_equal(whole(distmmf.open_matrix(honest)), honest)


def test_the_weights_of_graphs_and_stencils_are_no_markers():
    beside = np.eye(9, k=1) + np.eye(9, k=-1)
    signs = np.triu(RNG.integers(-1, 2, (9, 9)), 1)
    weights = np.ones((9, 9)) + 254 * beside
    for honest in (
        64 * np.eye(9) - 128 * beside,
        255 * beside + np.eye(9),
        127 * (signs + signs.T) + (signs + signs.T == 0),
        weights - np.diag(weights.sum(axis=0)),
    ):
        for data in (honest, sp.csr_array(honest)):
            np.testing.assert_array_equal(whole(distmmf.open_matrix(data)), honest)


@pytest.mark.parametrize("side", [4, 8, 16])
def test_a_matrix_is_judged_alike_in_any_blocks(tmp_path, side):
    def read_in_blocks(name, matrix):
        zarr.create_array(tmp_path / name, data=matrix, chunks=(side, side))
        source, parts = distmmf.open_matrix(tmp_path / name), spans(16, side)
        return np.block([[source.read(rows, columns) for columns in parts] for rows in parts])

    distances = np.abs(np.arange(16.0) - np.arange(16)[:, None])
    capped = (60 * distances).clip(1, 255)
    np.testing.assert_array_equal(read_in_blocks("capped", capped), capped)
    distances[:4, 12:] = distances[12:, :4] = -999
    with pytest.raises(InputError, match="-999 lies far below"):
        read_in_blocks("marked", distances)


def test_a_table_is_judged_alike_in_any_blocks(tmp_path, monkeypatch):
    values = RNG.uniform(-120, 20, SHAPE).round()
    values[:20, 0] = [-99] * 10 + [0, 1, 2, 3, 4] * 2
    np.testing.assert_array_equal(whole(open_table(dask.array.from_array(values, 20))), values)
    monkeypatch.setattr("distmmf.sources.markers._ENTRIES_AT_ONCE", 400)
    zarr.create_array(tmp_path / "t.zarr", data=values, chunks=(20, 6))
    np.testing.assert_array_equal(open_table(tmp_path / "t.zarr").read(slice(20), slice(6)), values[:20])
    with pytest.raises(InputError, match="--missing -99 "):
        open_table(values[:20])
