"""A model that format 1 holds, fitted by maximum likelihood, beside the values that its release gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import distmmf
from distmmf.ppca.append import append
from tests.operations.test_released_formats import STORES, table
from tests.ppca.truth import assert_is_the_svd_fit

WITH_GAPS = Path(__file__).parent / "stores/gaps-format-1.zarr"
GIVEN = json.loads(WITH_GAPS.with_suffix(".json").read_text())
ROWS = xr.DataArray(np.array(GIVEN["table"], float), {"scale": np.arange(5.0)}, ("time", "scale"))


def test_it_gives_the_values_that_it_gave(out):
    distmmf.load(WITH_GAPS).save(out)
    for model in map(distmmf.load, (WITH_GAPS, out)):
        filled, variance = model.impute(ROWS[:3], return_variance=True)
        found = (
            filled,
            variance,
            model.transform(ROWS[:3]),
            model.score_samples(ROWS[:3]),
            model.explained_variance_ratio_,
        )
        for name, values in zip(("filled", "variance", "latent", "scores", "explained"), found, strict=True):
            np.testing.assert_allclose(values, GIVEN[name], rtol=1e-12)


def test_a_grown_table_is_known_by_its_moments(out):
    shutil.copytree(WITH_GAPS, out)
    assert append(distmmf.open_table(xr.concat([ROWS, ROWS[:4] + 1], "time")), out, {}).seen.samples == 34


def test_any_other_table_needs_the_users_word(out):
    shutil.copytree(STORES / "format-1/ppca.zarr", out)
    window = np.vstack([table()[10:], table()[:9] + 1])
    for rows in (window, np.vstack([window, table()])):
        with pytest.raises(distmmf.InputError, match=r"no record of 30 .*--new-rows"):
            append(distmmf.open_table(rows), out, {})
    append(distmmf.open_table(window), out, {}, new_rows=9)
    append(distmmf.open_table(table()[:12] + 1), out, {}, new_rows="unmatched")
    assert_is_the_svd_fit(distmmf.load(out), np.vstack([table(), table()[:12] + 1]))
