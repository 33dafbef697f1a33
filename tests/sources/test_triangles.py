import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from scipy.spatial.distance import pdist, squareform

from distmmf import InputError, open_matrix
from tests.sources.reading import in_job, whole

CONDENSED = pdist(np.random.default_rng(0).random((9, 2))).round(4)
DISTANCES = squareform(CONDENSED)
COVARIANCE = DISTANCES + np.diag(np.arange(2.5, 11))
NAMES = [f"taxon_{letter}" for letter in "abcdefghi"]
PARTS = {
    "lower": lambda row: slice(row),
    "lower and diagonal": lambda row: slice(row + 1),
    "upper": lambda row: slice(row + 1, None),
    "upper and diagonal": lambda row: slice(row, None),
    "square": lambda row: slice(None),
}


def rows_of(matrix, part, names=None, delimiter=" ", wrap=99):
    lines = []
    for row, values in enumerate(matrix):
        cells = [f"{names[row]:10}"] if names else []
        cells += [f"{value:.4f}" for value in values[PARTS[part](row)]]
        lines += [delimiter.join(cells[start : start + wrap]) for start in range(0, len(cells), wrap)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    ("names", "delimiter"),
    [
        (NAMES, " "),
        (NAMES, "\t"),
        ([f"E. coli {c}" for c in "ABCDEFGHI"], " "),
        ([f"Sample {n}" for n in range(1, 10)], " "),
    ],
)
def test_phylip(saved, part, names, delimiter):
    source = open_matrix(saved("    9\n" + rows_of(DISTANCES, part, names, delimiter), "tree.phy"))
    np.testing.assert_array_equal(whole(source), DISTANCES)
    assert source.row_labels.tolist() == source.column_labels.tolist() == names


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    "names",
    [
        [f"Homo_sapi{letter}" for letter in "abcdefghi"],
        [f"Sample {n}" for n in range(101, 110)],
        [f"isolate00{n}" for n in range(9)],
        [*NAMES[:7], "Sample 100", "Chimpanzee"],
    ],
)
def test_strict_phylip_names_run_into_the_first_value(saved, part, names):
    lines = rows_of(DISTANCES, part, names).splitlines(keepends=True)
    source = open_matrix(saved("    9\n" + "".join(line[:10] + line[10:].lstrip(" ") for line in lines)))
    np.testing.assert_array_equal(whole(source), DISTANCES)
    assert source.row_labels.tolist() == names


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", ["NZ_CP0123{}5.1", "sample_{}", "{}", "ab{}"])
def test_other_names_are_not_cut_at_ten_characters(saved, part, name):
    names, matrix = [name.format(n) for n in range(1, 10)], (DISTANCES + 10) * (DISTANCES > 0)
    lines = (" ".join(line.split()) for line in rows_of(matrix, part, names).splitlines())
    source = open_matrix(saved("\n".join(["9", *lines])))
    np.testing.assert_allclose(whole(source), matrix, rtol=1e-14)
    assert list(map(str, source.row_labels)) == names


@pytest.mark.parametrize("part", ["lower", "square"])
@pytest.mark.parametrize("names", [NAMES, [str(n) for n in range(11, 20)]])
def test_phylip_rows_that_take_several_lines(saved, part, names):
    source = open_matrix(saved("9\n" + rows_of(DISTANCES, part, names, wrap=7)))
    np.testing.assert_array_equal(whole(source), DISTANCES)
    assert list(map(str, source.row_labels)) == names


@pytest.mark.parametrize("part", ["lower and diagonal", "square"])
def test_plinks_relationships_with_their_ids(saved, part):
    saved("#FID\tIID\n" + "".join(f"family\t{name}\n" for name in NAMES), "a.rel.id")
    source = open_matrix(saved(gzip.compress(rows_of(COVARIANCE, part, delimiter="\t").encode()), "a.rel.gz"))
    np.testing.assert_array_equal(whole(source), COVARIANCE)
    assert source.row_labels.tolist() == NAMES


@pytest.mark.parametrize("part", list(PARTS)[:4])
@pytest.mark.parametrize("delimiter", [" ", ","])
def test_a_bare_triangle_may_lack_its_diagonal(saved, part, delimiter):
    path, has_diagonal = saved(rows_of(COVARIANCE, part, delimiter=delimiter)), "diagonal" in part
    with pytest.raises(InputError, match="--diagonal or --no-diagonal"):
        open_matrix(path)
    np.testing.assert_array_equal(
        whole(open_matrix(path, diagonal=has_diagonal)), COVARIANCE if has_diagonal else DISTANCES
    )


def test_a_count_above_a_bare_triangle_is_held_to(saved):
    rows = rows_of(DISTANCES, "lower and diagonal")
    np.testing.assert_array_equal(whole(open_matrix(saved("9\n" + rows))), DISTANCES)
    with pytest.raises(InputError, match="9 rows of up to 9 values, for 12 samples"):
        open_matrix(saved("12\n" + rows))


def test_plinks_distances_begin_with_no_count(saved):
    saved("a\ta\nb\tb\nc\tc\nd\td\n", "a.dist.id")
    source = open_matrix(saved("85\n84\t82\n89\t80\t86\n", "a.dist"))
    assert (whole(source)[:, 0].tolist(), source.row_labels.tolist()) == ([0, 85, 84, 89], list("abcd"))


def test_a_header_with_one_name_more_than_the_rows(saved):
    path = saved("a,b,c,d\nb,3\nc,5,4\nd,7,6,2\n")
    with pytest.raises(InputError, match="--diagonal or --no-diagonal"):
        open_matrix(path)
    assert whole(open_matrix(path, diagonal=True))[-1].tolist() == [7, 6, 2]
    source = open_matrix(path, diagonal=False)
    assert (whole(source)[-1].tolist(), source.row_labels.tolist()) == ([7, 6, 2, 0], list("abcd"))


def test_labels_tell_whether_the_diagonal_is_there(saved):
    lower = rows_of(DISTANCES, "lower", NAMES)
    for text, matrix in [
        (lower, DISTANCES),
        (" ".join(NAMES[:-1]) + "\n" + lower.partition("\n")[2], DISTANCES),
        ("," + ",".join(NAMES) + "\n" + rows_of(COVARIANCE, "lower and diagonal", NAMES, ","), COVARIANCE),
    ]:
        source = open_matrix(saved(text))
        np.testing.assert_array_equal(whole(source), matrix)
        assert source.row_labels.tolist() == NAMES


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("cut", [7, 30, 90])
def test_a_triangle_that_is_cut_short_is_refused(saved, part, cut):
    with pytest.raises(InputError):
        open_matrix(saved(("9\n" + rows_of(DISTANCES, part, NAMES))[: -cut - 5]))


def test_condensed_distances(saved, tmp_path):
    np.save(tmp_path / "d.npy", CONDENSED)
    np.savetxt(tmp_path / "column.txt", CONDENSED)
    np.savetxt(tmp_path / "row.txt", CONDENSED[None])
    for data in (CONDENSED, *tmp_path.iterdir()):
        with pytest.raises(InputError, match="--format condensed"):
            open_matrix(data)
        np.testing.assert_array_equal(whole(open_matrix(data, format="condensed")), DISTANCES)
    with pytest.raises(InputError, match="35 × 1"):
        open_matrix(CONDENSED[1:], format="condensed")


def test_large_triangles_reach_the_workers(tmp_path, monkeypatch, client):
    monkeypatch.setattr("distmmf.sources.spill.IN_MEMORY_BYTES", 100)
    np.save(tmp_path / "d.npy", CONDENSED)
    (tmp_path / "d.phy").write_text("9\n" + rows_of(DISTANCES, "lower", NAMES))
    for source in (open_matrix(tmp_path / "d.npy", format="condensed"), open_matrix(tmp_path / "d.phy")):
        np.testing.assert_array_equal(source.read(slice(2, 7), slice(4, 9)), DISTANCES[2:7, 4:9])
        (copy,) = in_job(lambda job, s=source: job.runner.map("read", whole, [s.prepare(job)]), client=client)
        np.testing.assert_array_equal(copy, DISTANCES)


@pytest.mark.parametrize("form", [np.asarray, sp.coo_array])
@pytest.mark.parametrize(
    ("symmetry", "matrix"),
    [
        ("symmetric", COVARIANCE),
        ("general", np.triu(COVARIANCE)),
        ("skew-symmetric", DISTANCES - 2 * np.triu(DISTANCES)),
    ],
)
def test_matrix_market_whole_and_cut_short(tmp_path, form, symmetry, matrix):
    scipy.io.mmwrite(path := tmp_path / "m.mtx", form(matrix), symmetry=symmetry)
    np.testing.assert_array_equal(whole(open_matrix(path)), matrix)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-3]))
    with pytest.raises(InputError, match="cut short"):
        open_matrix(path)


@pytest.mark.parametrize("name", ["m.mtx", "m.txt"])
@pytest.mark.parametrize(
    "banner",
    ["%%MatrixMarket matrix coordinate integer symmetric", "%matrixmarket MATRIX  coordinate Real symmetric"],
)
def test_matrix_market_numbers_are_read_whole(saved, name, banner):
    path = saved(f'{banner}\n%a "note\n\n 2 2 3\n1 1 1.5D+02\n2\t1   0.5\n%one more note\n2 2 1e+05', name)
    assert whole(open_matrix(path)).tolist() == [[150, 0.5], [0.5, 1e5]]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("pattern symmetric\n% 3 3 2\n2 1\n3 2\n", "lacks its size line"),
        ("real general\n2 2 5\n1 2 3\n", "size line"),
        ("real general\n2 2 1\n1 1 1\0\0\0", "NUL"),
        ("real general\n2 2 1\n1 1 1,5\n", "line 3.*'1,5' is not a number"),
        ("real general\n2 2 1\n1 1.5 1\n", "index 1.5"),
        ("real general\n2 2 1\n0 1 1\n", "index 0"),
        ("real general\n2 2 1\n1 1 1\n2 2 1\n", "has 2 entries"),
        ("pattern general\n2 2 1\n1 1 7\n", "change that word to real"),
        ("real lower\n2 2 1\n1 1 7\n", "banner"),
    ],
)
def test_matrix_market_faults_are_named(saved, rest, message):
    with pytest.raises(InputError, match=message):
        open_matrix(saved("%%MatrixMarket matrix coordinate " + rest, "m.mtx"))


@pytest.mark.parametrize("text", ["3\n1 0 0\n0 1 0\n0 0 1\n", "3\na\nb 4\nc 2 7 5\n"])
def test_a_value_is_never_taken_for_part_of_a_name(saved, text):
    with pytest.raises(InputError, match=r"line|no numbers"):
        open_matrix(saved(text))
