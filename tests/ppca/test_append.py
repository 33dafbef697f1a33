import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import distmmf
from distmmf import PPCA, InputError
from distmmf.ppca import fit, plan
from distmmf.ppca.append import append
from distmmf.ppca.held.digests import digest_rows
from distmmf.ppca.held.ledger import Ledger, alike
from distmmf.ppca.held.matching import UnclearRowsError, match_rows
from distmmf.sources import open_table, passes
from tests.ppca.truth import assert_is_the_svd_fit, table, with_gaps


@pytest.fixture
def add(out):
    def add(rows, new_rows=None, **options):
        append(open_table(rows), out, {"n_components": 3} | options, new_rows)
        return distmmf.load(out)

    return add


def dated(values, first=0):
    return pd.DataFrame(values, pd.date_range("2000", periods=first + len(values))[first:])


def ratings(count, seed=0):
    return np.random.default_rng(seed).integers(1, 4, (count, 5)).astype(float)


def test_a_rows_digest_is_the_same_in_every_form_and_in_every_release():
    values = with_gaps(ratings(50) - 2)
    digests = digest_rows(values)
    for compiled in (False, True):
        np.testing.assert_array_equal(digest_rows(-(-values).astype(np.float32), compiled=compiled), digests)
    np.testing.assert_array_equal(digest_rows(scipy.sparse.csr_array(values)), digests)
    np.testing.assert_array_equal(digest_rows(values[:, :2]) + digest_rows(values[:, 2:], (0, 2)), digests)
    assert len(set(digests)) == len(np.unique(np.nan_to_num(values, nan=9), axis=0))
    assert digest_rows(np.array([[1.5, np.nan, -2]])).tolist() == [10206623394127579700]


def test_labels_decide_whatever_the_values(add):
    values = ratings(700)
    values[600:] = values[:100]
    frame = dated(values)
    for rows in (frame[100:300], frame[250:600], frame[::-1][50:], frame.sample(frac=1, random_state=0)):
        model = add(rows)
    assert_is_the_svd_fit(model, values)


def test_a_label_is_the_same_however_it_was_written():
    dates = np.array(["2000-01-10", "2000-01-10T10:00", "2000-01-10T00:10:00.5"], "M8[ns]")
    text = np.array(["2000-01-10 00:00:00", "2000-01-10 10:00", "2000-01-10 00:10:00.500"])
    for first, second in (alike(dates, text), alike(np.array([10, 7]), np.array([10.0, 7.0]))):
        assert first.tolist() == second.tolist()
        assert len(set(first)) == len(first)


def test_labels_that_only_count_the_rows_of_each_file_decide_nothing(add):
    days = [pd.DataFrame(table(50, seed=seed), np.arange(1, 51)) for seed in range(3)]
    for day in (*days, days[1]):
        model = add(day)
    assert_is_the_svd_fit(model, np.vstack(days))


def test_the_dates_of_a_panel_may_repeat(add):
    panel = pd.DataFrame(ratings(400), pd.date_range("2000", periods=40).repeat(10))
    for rows in (panel[:100], panel[100:200], panel[155:300], panel):
        model = add(rows)
    assert_is_the_svd_fit(model, panel)


def test_other_values_under_held_labels_are_refitted_only_if_nothing_is_lost(add):
    frame = dated(table())
    add(frame[:200])
    frame.iloc[150] += 9
    with pytest.raises(InputError, match=r"labels of 1 rows .*2000-05-30.*--new-rows unmatched"):
        add(frame[100:])
    with pytest.raises(InputError, match="--overwrite"):
        add(2 * frame)
    assert_is_the_svd_fit(add(frame[:250]), frame[:250])
    assert_is_the_svd_fit(add(pd.concat([2 * frame[:250], frame[250:]]), "unmatched"), frame)


def test_no_sample_is_added_twice(add):
    values = table(400)
    for rows in (values[:100], values[200:300], values[:100], values[:200], values[200:], values[20:80]):
        model = add(rows)
    assert_is_the_svd_fit(model, values)
    assert add(values[:200], n_components=5).n_components_ == 5


@pytest.mark.parametrize("make", [table, ratings])
@pytest.mark.parametrize("step", [1, 60, 92])
def test_a_sliding_window_adds_only_its_new_rows(add, make, step):
    values = make(100 + 3 * step)
    for start in (0, step, 2 * step, step, 3 * step, step // 2 + 1):
        model = add(values[start : start + 100])
    assert_is_the_svd_fit(model, values)


@given(st.sampled_from([2, 3, 20, 10**6]), st.integers(0, 10**6), st.data())
@settings(max_examples=150)
def test_a_table_without_labels_is_matched_rightly_or_refused(levels, seed, data):
    values = np.random.default_rng(seed).integers(0, levels, (300, 3)).astype(float)
    held, first = data.draw(st.integers(1, 200)), data.draw(st.integers(0, 200))
    first = min(first, held)
    places = np.arange(first, data.draw(st.integers(first + 1, 300)))
    ledger = Ledger().extended(
        open_table(values[:held]), digest_rows(values[:held]), np.ones(held, bool), None
    )
    try:
        new = match_rows(ledger, open_table(values[places]), digest_rows(values[places]), False).new
    except UnclearRowsError:
        assert levels < 10**6 or (places < held).sum() < 8
    else:
        np.testing.assert_array_equal(new, places >= held)


def test_rows_that_may_be_held_are_refused_until_the_user_says(add):
    values = table(300)
    add(values[100:200])
    shuffled = np.random.default_rng(0).permutation(values)
    for rows in (values, values[:101], shuffled, values[150:] + (np.arange(150) == 45)[:, None]):
        with pytest.raises(InputError, match="--new-rows unmatched"):
            add(rows)
    assert_is_the_svd_fit(add(shuffled, "unmatched"), values)
    assert_is_the_svd_fit(add(values[:7], "all"), np.vstack([values, values[:7]]))
    with pytest.raises(InputError, match="up to the table's 7 rows"):
        add(values[:7], 8)


@pytest.mark.parametrize(
    "revise", [np.float32, lambda rows: rows.round(3), lambda rows: rows * np.arange(1, 13)]
)
def test_a_table_whose_every_row_was_revised_is_not_taken_for_new(add, revise):
    values = table()
    add(values[:200])
    with pytest.raises(InputError, match="with other values"):
        add(revise(values[50:]))


def test_a_revised_table_is_fitted_afresh_unless_that_would_lose_samples(add, caplog):
    values, other = table(), table(50, seed=1)
    add(values[:200])
    values[50] += 9
    assert_is_the_svd_fit(add(values), values)
    assert "Fitting afresh" in caplog.text
    add(other)
    with pytest.raises(InputError, match="--new-rows"):
        add(np.where(np.arange(300)[:, None] == 60, 0, values))
    assert_is_the_svd_fit(add(other), np.vstack([values, other]))


def test_a_grown_table_does_not_take_the_place_of_another_ones_rows(add):
    values, other = table(), table(20, seed=1)
    add(values[:200])
    add(other)
    values[50] += 9
    with pytest.raises(InputError, match="--new-rows"):
        add(values)


def test_a_revised_table_is_known_without_the_labels_that_it_had(add):
    add(dated(table()))
    with pytest.raises(InputError, match="with other values"):
        add(table().round(2))


def test_only_the_chunks_of_a_store_that_were_written_are_read(add, tmp_path, monkeypatch):
    values = table(1000)
    array = zarr.create_array(tmp_path / "table", data=values[:930], chunks=(100, 12))
    add(tmp_path / "table")
    array.append(values[930:])
    read, original = [], passes.read_reused
    monkeypatch.setattr(
        passes, "read_reused", lambda source, rows, *rest: read.append(rows) or original(source, rows, *rest)
    )
    assert_is_the_svd_fit(add(tmp_path / "table"), values)
    assert read == [slice(900, 1000), slice(930, 1000)]
    array[3] = values[3] = 0
    assert_is_the_svd_fit(add(tmp_path / "table"), values)


def test_with_gaps_a_grown_table_is_fitted_afresh_and_new_samples_are_refused(add):
    rows = with_gaps(table())
    add(rows[:200])
    assert add(rows).log_likelihood_ == pytest.approx(PPCA(3).fit(rows).log_likelihood_)
    with pytest.raises(InputError, match="table with gaps"):
        add(table(seed=1))


def test_a_table_fitted_by_columns_is_known_again(add, out, monkeypatch):
    monkeypatch.setattr(plan, "_LARGEST_WIDE_ROOT_BYTES", 0)
    monkeypatch.setattr(passes, "BLOCK_BYTES", 4096)
    values = table(30, 900)
    PPCA(3).fit(values[:20], out=out)
    assert_is_the_svd_fit(add(values), values)


def test_a_fit_too_long_to_record_guesses_nothing(add, out, monkeypatch):
    monkeypatch.setattr(fit, "MOST_ROWS_UNASKED", 100)
    PPCA(3).fit(table()[:200], out=out)
    with pytest.raises(InputError, match="no record of 200"):
        add(table()[100:])
    assert_is_the_svd_fit(add(table()), table())
