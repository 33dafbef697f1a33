"""Numbers and rotations come back from their bytes, and take few of them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy, special_ortho_group

from distmmf.compression.basis import Basis
from distmmf.compression.coding import decode, encode, unzigzag, zigzag
from distmmf.kernels.search.greedy import Levels

NUMBERS = st.lists(st.integers(0, 15) | st.integers(-(2**55), 2**55 - 1), max_size=300)


@given(st.lists(NUMBERS, max_size=3))
def test_lists_come_back(lists):
    coded = encode(*(zigzag(np.array(numbers, np.int64)) for numbers in lists))
    assert [unzigzag(numbers).tolist() for numbers in decode(coded)] == lists


@pytest.mark.parametrize("spread", [0.5, 2, 30, 1000])
def test_bytes_are_close_to_the_entropy(spread):
    numbers = zigzag(np.rint(np.random.default_rng(0).normal(0, spread, 200_000)))
    coded = encode(numbers)
    assert 8 * len(coded) / len(numbers) < entropy(np.bincount(numbers), base=2) + 0.12
    assert np.array_equal(decode(coded)[0], numbers)


def test_repeats_cost_next_to_nothing():
    assert len(encode(np.tile([1, 99_999, 7], 50_000))) < 4000


def test_bytes_that_are_cut_short_are_refused():
    coded = encode(np.arange(1000) ** 2)
    for length in range(1, len(coded), 97):
        with pytest.raises(ValueError, match=r"numbers|tokens"):
            decode(coded[:length])


def dense_basis(tuples, rotations, start):
    basis = start.copy()
    for members, rotation in zip(tuples, rotations, strict=True):
        members = members[members >= 0]
        basis[members] = rotation[: len(members), : len(members)] @ basis[members]
    return basis


@pytest.mark.parametrize("order", [2, 3, 8])
@pytest.mark.parametrize("angle_step", [0.1, 1e-8])
def test_a_rounded_basis_is_orthogonal_and_close(order, angle_step):
    random, size = np.random.default_rng(order), 20
    active, tuples, rotations = [*random.permutation(size)], np.full((size - 1, order), -1), []
    for members in tuples:
        count = min(order, len(active))
        members[:count] = active.pop(), *random.choice(active, count - 1, replace=False)
        rotations.append(np.eye(order))
        rotations[-1][:count, :count] = special_ortho_group.rvs(count, random_state=random)
        # As from the search, a wavelet leans towards its own row.
        rotations[-1][:2] *= np.sign(rotations[-1][0, 0])

    basis = Basis.rounded(
        Levels(tuples, np.array(rotations), *random.random((2, size - 1)) ** 4), size, angle_step
    )
    rounded = dense_basis(basis.tuples, basis.rotations, np.eye(size)[basis.rows])
    assert np.allclose(rounded @ rounded.T, np.eye(size), rtol=0, atol=1e-14)
    assert np.abs(rounded - dense_basis(tuples, rotations, np.eye(size))[basis.rows]).max() < 3 * angle_step
