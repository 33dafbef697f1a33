"""A job resumes, or returns a stored result, only if all that it was given is the same."""

import os
from dataclasses import dataclass
from functools import partial

import dask.array
import numpy as np
import pandas as pd
import pytest

import distmmf
from distmmf import InputError, open_matrix
from distmmf.jobs.identity import Identity, digest_of

MATRIX = np.exp(-abs(np.arange(12) - np.arange(12)[:, None]) / 3)


@dataclass
class Settings:
    shift: float


def capturing(value):
    return lambda job: value


def test_different_values_have_different_digests():
    values = [
        *(
            None,
            0,
            0.0,
            False,
            "0",
            "",
            [],
            [[]],
            [0],
            [0, 0],
            [[0], 0],
            ["a", "b"],
            ["ab"],
            {"a": 1},
            {"a": 2},
        ),
        *(np.zeros(2), np.zeros((1, 2)), np.zeros(2, int), np.array(["a"], object), np.array(["b"], object)),
        *(
            Settings(1),
            Settings(2),
            capturing(1),
            capturing(2),
            partial(round, ndigits=1),
            partial(round, ndigits=2),
        ),
        *(pd.Series([1], ["a"]), pd.Series([1], ["b"]), slice(0, 1), slice(0, 2)),
        *(open_matrix(MATRIX), open_matrix(2 * MATRIX), open_matrix(MATRIX, labels=range(1, 13))),
    ]
    assert len(set(map(digest_of, values))) == len(values)


def test_the_form_of_a_value_does_not_matter():
    assert digest_of({"a": np.int64(1), "b": MATRIX}) == digest_of({"b": np.asfortranarray(MATRIX), "a": 1})


def test_what_cannot_be_compared_counts_as_different():
    generator = (number for number in range(3))
    assert digest_of(generator) != digest_of(generator)


def test_inputs_are_found_however_deep_they_lie(tmp_path):
    np.save(tmp_path / "m.npy", MATRIX)
    body = capturing(partial(print, {"nested": [capturing(open_matrix(tmp_path / "m.npy"))]}))
    assert Identity(body).origins == [str(tmp_path / "m.npy")]


def test_other_labels_are_another_job(out):
    distmmf.factorize(MATRIX, out, labels=list("abcdefghijkl"))
    with pytest.raises(InputError, match="--overwrite"):
        distmmf.factorize(MATRIX, out, labels=list("mnopqrstuvwx"))


def test_a_rewrite_that_keeps_the_size_and_the_time_is_another_job(tmp_path, out):
    np.save(path := tmp_path / "m.npy", MATRIX)
    distmmf.factorize(path, out)
    before = path.stat()
    np.save(path, 2 * MATRIX)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="--overwrite"):
        distmmf.factorize(path, out)


def test_a_lazy_input_is_known_by_its_values(out):
    def lazy(values):
        return dask.array.from_array(values, name="one name for all")

    distmmf.factorize(lazy(MATRIX), out)
    distmmf.factorize(lazy(MATRIX), out)
    assert len(list(out.glob("generation-*"))) == 1
    with pytest.raises(InputError, match="--overwrite"):
        distmmf.factorize(lazy(2 * MATRIX), out)
    assert not list(out.glob(".*"))
