import pickle

import bed_reader
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import squareform

from distmmf import InputError, factorize, open_matrix, open_table
from tests.sources.reading import whole

RNG = np.random.default_rng(0)


def write_bed(path, counts, families="F"):
    samples, variants = counts.shape
    names = {"fid": [families] * samples, "iid": [f"s{i}" for i in range(samples)]}
    names |= {"sid": [".", *(f"rs{j}" for j in range(1, variants))], "bp_position": 10 + np.arange(variants)}
    names |= {"chromosome": ["7"] * variants, "allele_1": ["A"] * variants, "allele_2": ["G"] * variants}
    bed_reader.to_bed(path, counts, names)


def write_relationships(path, matrix, shape="triangle"):
    forms = {"triangle": matrix[np.tril_indices(len(matrix))], "square": matrix, "square0": np.tril(matrix)}
    forms[shape].tofile(path)
    path.with_suffix(".id").write_text("".join(f"F{i}\ts{i}\n" for i in range(len(matrix))))


def symmetric(size, dtype):
    values = RNG.standard_normal((size, size)).astype(dtype)
    return values + values.T


def assert_any_block_equals(source, truth):
    source = pickle.loads(pickle.dumps(source))
    np.testing.assert_array_equal(whole(source), truth)

    @settings(max_examples=40)
    @given(*(st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted) for size in truth.shape))
    def agrees(rows, columns):
        block = slice(*rows), slice(*columns)
        np.testing.assert_array_equal(source.read(*block), truth[block])

    agrees()


@pytest.mark.parametrize("samples", [1, 8, 23])
def test_genotypes_count_the_first_allele(tmp_path, samples):
    counts = RNG.choice([0, 1, 2, np.nan], (samples, 150))
    write_bed(tmp_path / "a.b.bed", counts)
    source = open_table(tmp_path / "a.b.bed")
    assert_any_block_equals(source, counts)
    assert (source.row_labels[0], *source.column_labels[:2]) == ("s0", "7:10:A:G", "rs1")


@pytest.mark.parametrize(
    ("shape", "dtype"), [("triangle", "f4"), ("triangle", "f8"), ("square", "f8"), ("square0", "f4")]
)
def test_relationships_of_every_shape(tmp_path, shape, dtype):
    write_relationships(tmp_path / "a.rel.bin", matrix := symmetric(300, dtype), shape)
    source = open_matrix(tmp_path / "a.rel.bin")
    assert source.dtype == dtype
    assert_any_block_equals(source, matrix)


def test_other_binary_matrices_of_plink_are_read_or_explained(tmp_path):
    write_relationships(tmp_path / "a.king.bin", matrix := symmetric(9, "f4"), "square")
    np.testing.assert_array_equal(whole(open_matrix(tmp_path / "a.king.bin")), matrix)
    for name, advice in [
        ("a.king.bin", "as a square"),
        ("a.grm.N.bin", "give the .grm.bin"),
        ("a.grm.bin.1", "cat"),
    ]:
        matrix[np.tril_indices(9, -1)].tofile(tmp_path / name)
        with pytest.raises(InputError, match=advice):
            open_matrix(tmp_path / name)


def test_large_triangles_stay_in_their_files(tmp_path, monkeypatch):
    monkeypatch.setattr("distmmf.sources.spill.IN_MEMORY_BYTES", 0)
    write_relationships(tmp_path / "a.grm.bin", matrix := symmetric(600, "f4"))
    assert_any_block_equals(open_matrix(tmp_path / "a.grm.bin"), matrix)
    np.fill_diagonal(matrix, 0)
    np.save(tmp_path / "a.npy", squareform(matrix))
    assert_any_block_equals(open_matrix(tmp_path / "a.npy", format="condensed"), matrix)


def test_narrow_blocks_of_long_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("distmmf.sources.spill.IN_MEMORY_BYTES", 0)
    write_relationships(tmp_path / "a.grm.bin", matrix := symmetric(2400, "f8"))
    source = open_matrix(tmp_path / "a.grm.bin")
    for block in (np.s_[2200:2400, 5:25], np.s_[5:25, 2200:2400], np.s_[2300:2330, 2290:2340]):
        np.testing.assert_array_equal(source.read(*block), matrix[block])


def test_a_relationship_matrix_is_factorized_with_its_labels(tmp_path):
    write_relationships(tmp_path / "a.grm.bin", matrix := symmetric(40, "f4"))
    result = factorize(tmp_path / "a.grm.bin", core_size=40)
    np.testing.assert_allclose(result.to_dense(), matrix, atol=1e-5)
    assert list(result.labels) == [f"s{i}" for i in range(40)]


@pytest.mark.parametrize(
    ("ids", "labels"),
    [
        ("#FID\tIID\nF\ta\nF\tb\n", ["a", "b"]),
        ("#IID\tSID\na\t1\nb\t1\n", ["a", "b"]),
        ("\ufeffF 1\r\nG 1\r\n\r\n", ["F 1", "G 1"]),
    ],
)
def test_sample_ids(tmp_path, ids, labels):
    write_relationships(tmp_path / "a.rel.bin", np.eye(2))
    (tmp_path / "a.rel.id").write_bytes(ids.encode())
    assert open_matrix(tmp_path / "a.rel.bin").row_labels.tolist() == labels


@pytest.mark.parametrize(("name", "companion"), [("a.bed", "a.bim"), ("a.grm.bin", "a.grm.id")])
def test_files_that_do_not_belong_together(tmp_path, name, companion):
    (write_bed if name == "a.bed" else write_relationships)(tmp_path / name, np.eye(9))
    lines = (tmp_path / companion).read_text().splitlines(keepends=True)
    (tmp_path / companion).write_text("".join(lines[1:]))
    with pytest.raises(InputError, match="cut short, or they belong to another file"):
        open_table(tmp_path / name)
    (tmp_path / companion).unlink()
    with pytest.raises(InputError, match=f"{companion} does not exist"):
        open_table(tmp_path / name)
