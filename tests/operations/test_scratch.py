import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from distmmf.errors import DamagedStoreError
from distmmf.jobs.scratch import Scratch


@pytest.fixture(params=["memory", "folder"])
def scratch(request, tmp_path):
    return Scratch(tmp_path if request.param == "folder" else None)


@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_any_array_comes_back(tmp_path_factory, array):
    scratch = Scratch(tmp_path_factory.getbasetemp() / "any-array")
    scratch.write("a/b", {"x": array.T})
    result = scratch.read("a/b", "x")
    assert (result.dtype, result.shape, result.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())


def test_a_read_fills_out_and_a_write_keeps_no_reference(scratch):
    values = np.random.default_rng(0).random((700, 500))
    written = values.copy()
    scratch.write("file", {"first": np.arange(3), "values": written})
    written[:] = 0
    for out in (np.empty((700, 500)), np.empty((700, 600))[:, :500]):
        assert scratch.read("file", "values", out) is out
        assert np.array_equal(out, values)
    with pytest.raises(ValueError, match="does not fill"):
        scratch.read("file", "first", np.empty((2, 3)))


def test_a_long_index(scratch):
    scratch.write("file", {str(key): np.array(key) for key in range(2000)})
    assert pickle.loads(pickle.dumps(scratch)).read_all("file") == {str(key): key for key in range(2000)}


def test_remove_takes_a_prefix(scratch):
    names = ["s1/a", "s1/b/c", "s10/a", "s2/x-1", "s2/x-2", "s2/y"]
    for name in names:
        scratch.write(name, {})
    scratch.remove("s1/")
    scratch.remove("s2/x-")
    assert [name for name in names if scratch.exists(name)] == ["s10/a", "s2/y"]


def test_every_flipped_byte_and_truncation_is_detected(tmp_path):
    scratch = Scratch(tmp_path)
    scratch.write("file", {"a": np.arange(4.0), "b": np.array([True])})
    sound = (tmp_path / "file").read_bytes()
    for position in range(len(sound)):
        flipped = bytearray(sound)
        flipped[position] ^= 1 << position % 8
        for damaged in (flipped, sound[:position]):
            (tmp_path / "file").write_bytes(damaged)
            with pytest.raises(DamagedStoreError, match="checksum"):
                scratch.read_all("file")


def test_a_missing_or_misplaced_file_is_detected(tmp_path):
    scratch = Scratch(tmp_path)
    scratch.write("one", {"a": np.arange(4)})
    (tmp_path / "one").rename(tmp_path / "two")
    for name in ("one", "two"):
        with pytest.raises(DamagedStoreError):
            scratch.read(name, "a")


def test_a_straggler_does_not_bring_removed_scratch_back(tmp_path):
    scratch = Scratch(tmp_path / "scratch")
    shutil.rmtree(tmp_path / "scratch")
    with pytest.raises(DamagedStoreError):
        scratch.write("late/file", {})
    assert not any(tmp_path.iterdir())
