import pickle

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import Shuffle
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

from distmmf import InputError
from distmmf.sources import check_absent_chunks, compare_marks, open_matrix, open_table

FORMATS = {
    "plain": {"compressors": None},
    "zstd": {},
    "checksummed": {"compressors": [BloscCodec(), Crc32cCodec()]},
    "gzip": {"compressors": GzipCodec()},
    "big-endian": {"compressors": None, "serializer": BytesCodec(endian="big")},
    "transposed": {"filters": [TransposeCodec(order=(1, 0))]},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "sharded": {"shards": (128, 160), "compressors": ZstdCodec(checksum=True)},
    "plain shards": {"shards": {"shape": (128, 80), "index_location": "start"}, "compressors": None},
    "v3 filter": {"filters": [{"name": "numcodecs.bitround", "configuration": {"keepbits": 10}}]},
    "v2": {"zarr_format": 2},
    "v2 plain": {"zarr_format": 2, "compressors": None},
    "v2 fortran": {"zarr_format": 2, "order": "F", "compressors": {"id": "blosc"}},
    "v2 filter": {"zarr_format": 2, "filters": [Shuffle(4)]},
}


def store(path, values, chunks, **options):
    array = zarr.create_array(path, shape=values.shape, dtype=values.dtype, chunks=chunks, **options)
    array[...] = values
    return array


def symmetric(size, dtype=np.float32):
    values = np.random.default_rng(0).integers(1, 50, (size, size))
    return (values + values.T).astype(dtype)


@pytest.mark.filterwarnings("ignore:Numcodecs")
@pytest.mark.parametrize("form", FORMATS)
def test_any_block_of_any_format_equals_the_array(tmp_path, form):
    values = np.random.default_rng(0).integers(1, 99, (200, 200)).astype(np.float32)
    values[:64, 80:160] = 0
    store(tmp_path / "a", values, (64, 80), **FORMATS[form])
    source = pickle.loads(pickle.dumps(open_matrix(tmp_path / "a")))
    np.testing.assert_array_equal(source.read(slice(None), slice(80, 160)), values[:, 80:160])
    assert check_absent_chunks(source.replace(allow_absent=True)) == 1

    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.integers(0, 200), min_size=4, max_size=4))
    def agrees(ends):
        block = slice(*sorted(ends[:2])), slice(*sorted(ends[2:]))
        np.testing.assert_array_equal(source.read(*block), values[block])

    agrees()


@pytest.mark.parametrize(
    ("stored", "read"), [("f2", "f4"), (">f8", "f8"), ("u1", "f8"), ("i8", "f8"), ("?", "f8")]
)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_real_types_read_as_native_floats(tmp_path, stored, read, zarr_format):
    values = symmetric(20, stored)
    array = store(tmp_path / "a", values, (8, 8), zarr_format=zarr_format, compressors=None)
    block = open_matrix(array).read(slice(None), slice(None))
    assert block.dtype == read
    np.testing.assert_array_equal(block, values)


def test_a_store_without_files_is_read_and_watched():
    array = store({}, symmetric(20), (8, 8))
    source = open_matrix(array)
    np.testing.assert_array_equal(source.read(slice(3, 17), slice(None)), symmetric(20)[3:17])
    before = source.fingerprint()
    array[:8, :8] = 0
    assert source.fingerprint() != before
    with pytest.raises(InputError, match="diagonal"):
        check_absent_chunks(source)


@pytest.mark.parametrize("form", ["plain", "zstd", "gzip", "checksummed", "sharded"])
def test_a_truncated_chunk_is_named(tmp_path, form):
    store(tmp_path / "a", symmetric(200), (64, 80), **FORMATS[form])
    chunk = tmp_path / "a/c/1/0"
    chunk.write_bytes(chunk.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"c/1/0 .* is damaged"):
        open_matrix(tmp_path / "a").read(slice(None), slice(None))


def test_a_valid_chunk_of_the_wrong_size_is_not_data(tmp_path):
    store(tmp_path / "a", symmetric(128), (128, 128))
    store(tmp_path / "b", symmetric(100), (100, 100))
    (tmp_path / "b/c/0/0").replace(tmp_path / "a/c/0/0")
    with pytest.raises(InputError, match="damaged"):
        open_matrix(tmp_path / "a").read(slice(None), slice(None))


@pytest.mark.parametrize(
    "options", [{"chunks": (10, 10)}, {"chunks": (7, 12)}, {"chunks": (10, 10), "shards": (20, 20)}]
)
def test_absent_chunks(tmp_path, options):
    full = symmetric(60)
    banded = np.triu(np.tril(full, 5), -5)
    array = store(tmp_path / "banded", banded, **options)
    height, width = options["chunks"]
    blocks = [
        banded[i : i + height, j : j + width] for i in range(0, 60, height) for j in range(0, 60, width)
    ]
    assert check_absent_chunks(open_matrix(array)) == sum(not block.any() for block in blocks)

    unfinished = open_matrix(store(tmp_path / "unfinished", np.r_[full[:40], 0 * full[40:]], **options))
    with pytest.raises(InputError, match=r"on the diagonal.*--allow-absent"):
        check_absent_chunks(unfinished)
    assert check_absent_chunks(unfinished.replace(allow_absent=True)) > 0

    holed = full.copy()
    holed[40:, :20] = 0
    with pytest.raises(InputError, match="mirror image"):
        check_absent_chunks(open_matrix(store(tmp_path / "holed", holed, **options)))
    assert check_absent_chunks(open_matrix(store(tmp_path / "triangle", np.tril(full), **options))) > 0


def test_absent_chunks_with_another_fill_are_refused(tmp_path):
    array = store(tmp_path / "a", np.eye(20) + 1, (10, 10), fill_value=1)
    with pytest.raises(InputError, match="would read as 1"):
        check_absent_chunks(open_matrix(array))


def test_a_half_written_table_passes_only_as_gaps(tmp_path):
    for name, fill in [("zero", 0), ("gap", np.nan)]:
        zarr.create_array(tmp_path / name, shape=(20, 3), chunks=(10, 3), dtype="f8", fill_value=fill)[
            :10
        ] = 1
    with pytest.raises(InputError, match="1 of the 2 chunks"):
        open_table(tmp_path / "zero")
    assert open_table(tmp_path / "zero", allow_absent=True).read(slice(None), slice(None)).sum() == 30
    assert np.isnan(open_table(tmp_path / "gap").read(slice(10, 20), slice(None))).all()


def test_a_rewritten_chunk_changes_the_fingerprint(tmp_path):
    array = store(tmp_path / "a", symmetric(20), (8, 8), compressors=None)
    source = open_matrix(array)
    before = source.fingerprint()
    assert open_matrix(tmp_path / "a").fingerprint() == before
    array[0, 0] = 7
    assert source.fingerprint() != before


def test_marks_tell_changed_chunks_from_extended_ones(tmp_path):
    grown = symmetric(30)
    array = store(tmp_path / "a", grown[:20, :20], (8, 8), compressors=None)
    old = open_matrix(array).marks()
    array.resize((30, 30))
    array[20:], array[:, 20:] = grown[20:], grown[:, 20:]
    changes = compare_marks(old, open_matrix(array).marks())
    assert len(changes.changed) == 0
    assert changes.extended.tolist() == [
        [0, 8, 16, 20],
        [8, 16, 16, 20],
        [16, 20, 0, 8],
        [16, 20, 8, 16],
        [16, 20, 16, 20],
    ]
    array[9, 1] = 0
    array[:8, :8] = 0
    assert compare_marks(old, open_matrix(array).marks()).changed.tolist() == [[0, 8, 0, 8], [8, 16, 0, 8]]
    assert compare_marks(old, open_matrix(store(tmp_path / "b", grown, (9, 9))).marks()) is None
