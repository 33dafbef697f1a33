import gzip
import io
import logging

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distmmf import InputError, open_matrix, open_table
from distmmf.sources.csv_output import write_csv
from tests.sources.reading import in_job, whole

VALUES = np.random.default_rng(0).standard_normal((9, 4)).round(4) * [1, 10, 100, 0.1]
FRAME = pd.DataFrame(VALUES, [f"s{n}" for n in range(9)], ["w", "x", "y", "z"])
COVARIANCE = FRAME.cov()
CLEAN = FRAME.to_csv()


def labels(source):
    return [None if side is None else side.tolist() for side in (source.row_labels, source.column_labels)]


SAVED_AS = {
    "pandas": lambda frame: frame.to_csv(),
    "R write.csv": lambda frame: frame.to_csv(quoting=2),
    "R write.table": lambda frame: frame.to_csv(sep=" ", quoting=2, index_label=False),
    "R write.csv2": lambda frame: frame.to_csv(sep=";", decimal=","),
    "short header": lambda frame: frame.to_csv(index_label=False),
    "named index": lambda frame: frame.to_csv(sep="\t", index_label="gene"),
    "Windows": lambda frame: "\ufeff" + frame.to_csv(lineterminator="\r\n"),
    "old Mac": lambda frame: frame.to_csv(lineterminator="\r"),
    "blank rows": lambda frame: frame.to_csv(lineterminator="\n\n") + ",,,,\n   \n",
    "title": lambda frame: "Results, May 2020\n\n" + frame.to_csv(),
    "padded title": lambda frame: "Results,,,,\n,,,,\n" + frame.to_csv(),
    "comments": lambda frame: '# 3" probe\n' + frame.to_csv() + "# end\n",
    "aligned": lambda frame: frame.to_string(float_format=lambda value: repr(float(value))),
    "spaces after commas": lambda frame: frame.to_csv().replace(",", ", "),
    "all quoted": lambda frame: frame.to_csv(quoting=1, decimal=","),
    "trailing commas": lambda frame: frame.to_csv(lineterminator=",\n"),
    "typographic minus": lambda frame: frame.to_csv().replace("-", "−"),
    "totals": lambda frame: pd.concat([frame, frame.sum().to_frame("Total").T]).to_csv(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(saved, form):
    for opener, frame in [(open_table, FRAME), (open_matrix, COVARIANCE)]:
        source = opener(saved(SAVED_AS[form](frame)))
        np.testing.assert_array_equal(whole(source), frame)
        assert labels(source) == [list(frame.index), list(frame.columns)]


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("index", [False, True])
def test_default_numbering_is_never_data(saved, header, index):
    source = open_matrix(saved(pd.DataFrame(COVARIANCE.to_numpy()).to_csv(header=header, index=index)))
    np.testing.assert_array_equal(whole(source), COVARIANCE)
    path = saved(pd.DataFrame(VALUES).to_csv(header=header, index=index))
    if index and not header:
        with pytest.raises(InputError, match="--index-column"):
            open_table(path)
        assert open_table(path, index_column=False).shape == (9, 5)
    np.testing.assert_array_equal(whole(open_table(path, index_column=0 if index > header else None)), VALUES)


@pytest.mark.parametrize("name", ["rownames", "id", "patient_id", "Unnamed: 0", "X", "year", "Field"])
def test_a_numeric_index_is_not_a_feature(saved, name):
    source = open_table(saved(FRAME.set_axis(range(1, 10)).to_csv(index_label=name)))
    np.testing.assert_array_equal(whole(source), VALUES)
    assert source.row_labels.tolist() == list(range(1, 10))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("5", [[5]]),
        ("1,2,3\n4,5,6\n7,8,9\n", [[1, 2, 3], [4, 5, 6], [7, 8, 9]]),
        ("index,b\n0.5,1\n0.25,3\n", [[0.5, 1], [0.25, 3]]),
        ("a,b,id\n0.5,1,7\n0.25,3,2\n", [[0.5, 1], [0.25, 3]]),
        ("# a,b\n0.5,1\n,NA\n2,\n", [[0.5, 1], [np.nan, np.nan], [2, np.nan]]),
        (",1.5,2.5\n0.5,1,3\n", [[np.nan, 1.5, 2.5], [0.5, 1, 3]]),
        ("#red,1,7\n#blue,3,5\n", [[1, 7], [3, 5]]),
        ('n,v\n"a,\nb",1\n"c ""d""",2\n', [[1], [2]]),
        ("a;b\n1.234,5;2\n1,234;3\n", [[1234.5, 2], [1.234, 3]]),
        ("Report\n1.5,2\n3,4\n", [[1.5, 2], [3, 4]]),
        ("a,b\n1,2\n#N/A,4\n# 5,6\n7,8\n", [[1, 2], [np.nan, 4], [7, 8]]),
        (",a,b\nx,1,2\n% growth,3,4\n# of staff,5,6\n# a note, no more, here\n", [[1, 2], [3, 4], [5, 6]]),
        ("NO,NO2\n12,30\n15,33\n", [[12, 30], [15, 33]]),
        ("gi|12|ref 1.5 2\ngi|34|ref 3 5.5\n", [[1.5, 2], [3, 5.5]]),
        ("a,b\n1.5,true\n2.5,false\n", [[1.5, 1], [2.5, 0]]),
        ("2\t3\nName\ta\tb\tc\nx\t1.5\t2\t7\ny\t3\t5\t1\n", [[1.5, 2, 7], [3, 5, 1]]),
        ("a,b\n1.5,TRUE\n2.5,False\n", [[1.5, 1], [2.5, 0]]),
        (",,a\n1,0,.5\n1,1,.7\n2,0,.2\n", [[0.5], [0.7], [0.2]]),
        ("Date,a\n20200103,1\n20200102,3\n", [[1], [3]]),
        ("a,b,kind\n1,2,x\n3,5,x\n", [[1, 2], [3, 5]]),
        ("a,b\n1,-9999\n2,-9000\n", [[1, -9999], [2, -9000]]),
    ],
)
def test_small_tables(saved, text, values):
    np.testing.assert_array_equal(whole(open_table(saved(text))), values)


@pytest.mark.parametrize(
    ("text", "message", "options", "shape"),
    [
        ("900,902,904,906\n.1,.5,.2,.3\n.4,.1,.9,.2\n", "--header or --no-header", {"header": True}, (2, 4)),
        (
            "land,1990,1991,1992\na,.1,.5,.2\nb,.3,.1,.9\n",
            "--header or --no-header",
            {"header": False},
            (3, 3),
        ),
        ("0,1\n5,3\n2,8\n", "--header or --no-header", {"header": True}, (2, 2)),
        ("0,1\n0.3,0.9\n0.1,0.7\n", "--header or --no-header", {"header": False}, (3, 2)),
        ("0\n0.3\n0.1\n", "--header or --no-header", {"header": True}, (2, 1)),
        ("1,2,3\n7,3,9\n4,8,1\n", "--header or --no-header", {"header": True}, (2, 3)),
        ("land,2000,2001\nx,1,2\ny,3,5\n", "--header or --no-header", {"header": True}, (2, 2)),
        ("7157,672,1956\n1.5,2.5,.1\n", "--header or --no-header", {"header": True}, (1, 3)),
        ("?,1.5\n2.5,3\n1.5,4\n", "--header or --no-header", {"header": False, "missing": "?"}, (3, 2)),
        ("a,b\n1,-9999\n2,5\n", "--missing -9999 or --missing none", {"missing": ()}, (2, 2)),
        ("a,b\n1,2\n3,4\n5,-\n7,8\n", "--missing", {"missing": "-"}, (4, 2)),
        ("a,b\n1,5\n4,2\n2,2\n7,1\n3,9\n17,19\n", "--totals", {"totals": True}, (5, 2)),
        (",a,b\nBP,1,5\nShell,2,7\nEni,3,1\nTotal,6,2\n", "--no-totals", {"totals": False}, (4, 2)),
        (",a,b\nx,1,5\ny,3,7\nMean,2,6\n", "--totals", {"totals": True}, (2, 2)),
        ("0,13,19\n1,9,19\n2,4,7\n", "--index-column", {"index_column": 0}, (3, 2)),
        ("index,a\n3,.5\n3,.7\n", "--index-column", {"index_column": False}, (2, 2)),
        ("a,ward_id,b\n.1,3,.5\n.4,3,.7\n", "--drop 'ward_id'", {"drop": "ward_id"}, (2, 2)),
        ("x,y\n0,5\n1,3\n2,8\n3,1\n4,1\n5,7\n", "--index-column", {"index_column": False}, (6, 2)),
        ("a,w\n1.5,?\n2.5,?\n3.5,7.5\n", "column 'w'", {"missing": "?"}, (3, 2)),
        ("a,w\n1.5,5 kg\n2.5,6 kg\n", "column 'w'", {"drop": "w"}, (2, 1)),
        ("a\n12,5\n7,25\n", "--delimiter", {"delimiter": ";"}, (2, 1)),
        ("a;b\n1,234;2,500\n3,100;4\n", "--decimal", {"decimal": ","}, (2, 2)),
        ("id,a,part\n1,64,Soprano 1\n2,62,Alto 2\n", "--drop 'part'", {"drop": "part"}, (2, 1)),
        ("id\ta\tpart\n1\t64\tSoprano 1\n2\t62\tAlto 2\n", "--drop 'part'", {"drop": "part"}, (2, 1)),
        ("k,v,note\na,1,x\nb,2,y\n", "--drop 'note'", {"drop": "note"}, (2, 1)),
        ("3,7,9\n1.5,2\n3,4\n6,1\n", "line 1 .* 3 fields where 2", {"skip_rows": 1}, (3, 2)),
        ("é,b\n1,2\n".encode("cp1252"), "--encoding", {"encoding": "cp1252"}, (1, 2)),
        ("a,b\n5%,2\n6%,3\n", r"line 2, column 0 \('a'\).*'5%'", {"drop": [0]}, (2, 1)),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(saved, text, message, options, shape):
    with pytest.raises(InputError, match=message):
        whole(open_table(saved(text)))
    assert open_table(saved(text), **options).shape == shape


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        (CLEAN + "s9,1,2\n", "line 11 .* 3 fields where 5"),
        (CLEAN + "\ns9,1,2,3,4,5\n" + CLEAN.partition("\n")[2], "line 12 .* 6 fields where 5"),
        (CLEAN + "s9,1,1_0,3,4\n", r"line 11, column 2 \('x'\)"),
    ],
)
def test_a_fault_is_placed(saved, text, message):
    with pytest.raises(InputError, match=message):
        whole(open_table(saved(text)))


@pytest.mark.parametrize(("cell", "marker"), [("-9999.99", -9999.99), ("?", "?")])
def test_a_named_marker_reads_as_a_gap(saved, cell, marker):
    expected = VALUES.copy()
    expected[[0, 7], 1] = np.nan
    path = saved(pd.DataFrame(expected, FRAME.index, FRAME.columns).to_csv(na_rep=cell))
    np.testing.assert_array_equal(whole(open_table(path, missing=marker)), expected)


@pytest.mark.parametrize("options", [{"sheet": "x"}, {"variable": "w"}, {"sample_dim": "time"}])
def test_an_option_is_never_ignored(saved, options):
    for data in (saved(CLEAN), VALUES, FRAME):
        with pytest.raises(InputError, match=r"does not apply|has no dimension"):
            open_table(data, **options)
    with pytest.raises(InputError, match=r"--index-column .* does not apply"):
        open_table(VALUES, index_column=0)


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    "frame",
    [
        FRAME.assign(id=range(9)),
        FRAME.assign(id=3).reset_index(drop=True),
        FRAME.reset_index(drop=True).assign(id=["1.5", "?", "2"] * 3),
    ],
)
def test_a_frames_column_is_not_guessed_away(tmp_path, frame, as_file):
    frame.to_parquet(tmp_path / "frame.parquet")
    data = tmp_path / "frame.parquet" if as_file else frame
    with pytest.raises(InputError, match=r"column 'id' .* may be an index or a feature"):
        open_table(data)
    np.testing.assert_array_equal(whole(open_table(data, drop="id")), VALUES)


def test_parquet_parts_are_matched_by_name_and_keep_every_index_level(tmp_path):
    frame = FRAME.set_axis(pd.MultiIndex.from_product([list("abc"), range(3)]))
    frame[:4].to_parquet(tmp_path / "0.parquet")
    frame[4:].iloc[:, ::-1].to_parquet(tmp_path / "1.parquet")
    np.testing.assert_array_equal(whole(open_table(tmp_path)), VALUES)
    assert labels(open_table(tmp_path)) == labels(open_table(frame))


def test_pandas_indexes_in_parquet_stay_labels(tmp_path):
    monthly = FRAME.set_axis(pd.period_range("2020-01", periods=9, freq="M"))
    monthly.to_parquet(tmp_path / "months.parquet")
    assert open_table(tmp_path / "months.parquet").row_labels[1] == "2020-02"
    # Other tools keep the column of pandas' index, but not its description.
    table = pa.Table.from_pandas(FRAME.set_axis([5, 3, 8, 1, 9, 0, 2, 7, 4]))
    pq.write_table(table.replace_schema_metadata(), tmp_path / "bare.parquet")
    np.testing.assert_array_equal(whole(open_table(tmp_path / "bare.parquet")), VALUES)


def test_columns_are_aligned_with_rows(saved):
    shuffled = COVARIANCE[["y", "w", "z", "x"]]
    for data in (shuffled, saved(shuffled.to_csv()), saved(",X2,X1.b\n1 b,7,5\n2,9,7\n", "r.csv")):
        source = open_matrix(data)
        np.testing.assert_array_equal(whole(source), COVARIANCE if source.shape[0] == 4 else [[5, 7], [7, 9]])
        assert labels(source)[0] == labels(source)[1]
    with pytest.raises(InputError, match="row 'x' has no column"):
        open_matrix(shuffled.rename(columns={"x": "q"}))


def test_a_blank_triangle_reads_as_zeros(saved):
    lower = COVARIANCE.where(np.tri(4, dtype=bool))
    np.testing.assert_array_equal(whole(open_matrix(saved(lower.to_csv()))), np.tril(COVARIANCE))


def read_on_workers(source, client):
    (copy,) = in_job(lambda job: job.runner.map("read", whole, [source.prepare(job)]), client=client)
    return copy


def test_a_compressed_table_streams_through_a_file(tmp_path, monkeypatch, client):
    monkeypatch.setattr("distmmf.sources.spill.IN_MEMORY_BYTES", 100)
    (tmp_path / "data.csv.gz").write_bytes(gzip.compress(SAVED_AS["totals"](FRAME).encode()))
    source = open_table(tmp_path / "data.csv.gz")
    assert not hasattr(source, "array")
    np.testing.assert_array_equal(source.read(slice(2, 7), slice(1, 3)), VALUES[2:7, 1:3])
    np.testing.assert_array_equal(read_on_workers(source, client), VALUES)


def test_a_run_says_what_it_read(saved, caplog):
    with caplog.at_level(logging.INFO, "distmmf"):
        open_table(saved(CLEAN), labels=saved("\n".join("abcdefghi"), "names.txt"))
    assert "9 samples (labelled 'a', 'b', …, 'i') × 4 features (labelled 'w', 'x', …, 'z')" in caplog.text


def test_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "one.xlsx") as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="about", index=False)
        COVARIANCE.to_excel(book, sheet_name="cov", startrow=2, startcol=1)
    np.testing.assert_allclose(whole(open_matrix(tmp_path / "one.xlsx")), COVARIANCE, rtol=1e-15)
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        COVARIANCE.to_excel(book, sheet_name="cov")
        FRAME.to_excel(book, sheet_name="raw")
    with pytest.raises(InputError, match="'cov', 'raw'; choose with --sheet"):
        open_table(tmp_path / "two.xlsx")
    for sheet in ("raw", 1):
        assert labels(open_table(tmp_path / "two.xlsx", sheet=sheet)) == [list(FRAME.index), list(FRAME)]


def test_a_stray_cell_far_from_a_sheets_table(tmp_path):
    for cell, options in (("XFD1048576", {"rows": 4}), ("A900", {"rows": 4}), ("ZZ3", None)):
        with pd.ExcelWriter(tmp_path / "far.xlsx") as book:
            COVARIANCE.to_excel(book, sheet_name="cov")
            book.sheets["cov"][cell] = 1
        with pytest.raises(InputError, match=f"cell {cell} .* far from"):
            open_matrix(tmp_path / "far.xlsx")
        if options:
            np.testing.assert_allclose(whole(open_matrix(tmp_path / "far.xlsx", **options)), COVARIANCE)


DATED = FRAME.set_axis([f"{month}/1/2001" for month in range(1, 10)])


@pytest.mark.parametrize(
    ("frame", "line", "row"),
    [
        (DATED, 2, "Codes:,5,2,5,1"),
        (DATED, 6, "2001,5,2,5,1"),
        (DATED, 2, ",5,2,5,1"),
        (DATED, 2, "unit,m,kg,s,K"),
        (FRAME.set_axis([f"Jan {day}, 2001" for day in range(1, 10)]), 11, "weights,1,1,2,1"),
        (FRAME.set_axis(range(1990, 1999)), 2, "base,5,2,5,1"),
    ],
)
def test_a_row_of_another_kind_can_be_left_out(saved, frame, line, row):
    lines = frame.to_csv().splitlines()
    path = saved("\n".join([*lines[: line - 1], row, *lines[line - 1 :]]))
    with pytest.raises(InputError, match=f"--skip-line {line} "):
        whole(open_table(path))
    source = open_table(path, skip_lines=line)
    np.testing.assert_array_equal(whole(source), VALUES)
    assert source.row_labels.tolist() == list(frame.index)


def test_statistics_below_named_rows(saved):
    path = saved(CLEAN + "Mean,1,2,3,4\nSD,4,3,2,2\n")
    with pytest.raises(InputError, match="--skip-line 11 --skip-line 12 "):
        open_table(path)
    np.testing.assert_array_equal(whole(open_table(path, skip_lines=[11, 12])), VALUES)
    assert open_table(path, skip_lines=()).shape == (11, 4)


@pytest.mark.parametrize(
    "below",
    [
        "\nYearly sums\n,w,x,y,z\nall,1,2,3,4\n",
        ",,,,\nYearly sums,,,,\n,w,x,y,z\nall,1,2,3,4\n",
        "Source: made up\n",
        "\nk,v\na,1\nb,5\n",
    ],
)
def test_a_table_with_more_below_it(saved, below):
    path = saved("Returns, 2001\n\n" + CLEAN + below)
    with pytest.raises(InputError, match="--rows 9 "):
        whole(open_table(path))
    source = open_table(path, rows=9)
    np.testing.assert_array_equal(whole(source), VALUES)
    assert labels(source) == [list(FRAME.index), list(FRAME)]


def test_rows_ends_the_first_table_before_a_longer_one(saved):
    np.testing.assert_array_equal(whole(open_table(saved(CLEAN + "\nk,v\n" + "a,1\n" * 40), rows=9)), VALUES)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('n,v\n"a\n\n#b\nc",1\nc,2\n', [[1], [2]]),
        ("a,b\n1,2,\n3,5\n4,9,,\n7,1\n6,3\n", [[1, 2], [3, 5], [4, 9], [7, 1], [6, 3]]),
        ("a b\n1.5D+02 2\n3 -2.5d-1\n", [[150, 2], [3, -0.25]]),
        ('n, v\n"a, b", 1\n "c, d", "2"\n', [[1], [2]]),
    ],
)
def test_untidy_rows(saved, text, values):
    np.testing.assert_array_equal(whole(open_table(saved(text))), values)


def test_an_open_quote_does_not_swallow_rows(saved):
    text = "v,w,n\n" + "".join(f"{n % 7}.5,{n % 3},s{n}\n" for n in range(300)) + '1,2,"x\n3,4,y\n5,6,z\n'
    with pytest.raises(InputError, match=r"line 302 .* never closed"):
        open_table(saved(text))


@pytest.mark.parametrize("respell", [str.upper, " {} ".format])
def test_labels_that_differ_in_case_are_aligned_and_not_averaged(respell):
    source = open_matrix(COVARIANCE[["y", "w", "z", "x"]].rename(columns=respell))
    np.testing.assert_array_equal(whole(source), COVARIANCE)
    with pytest.raises(InputError, match="row 'x' has no column"):
        open_matrix(COVARIANCE[["y", "w", "z", "x"]].rename(columns={"x": "q"}).rename(columns=respell))


def test_written_text_is_never_a_formula():
    frame = pd.DataFrame(
        {"=head": ["=1+1", " @x", "-a", "ok\r=2"], "n": [-1.5, 0, 1, 2]}, index=["+i", "j", "k", "l"]
    )
    write_csv(frame, written := io.StringIO(), index=True)
    back = pd.read_csv(io.StringIO(written.getvalue(), newline=""))
    assert list(back) == ["index", "'=head", "n"]
    assert back.to_numpy().tolist() == [
        ["'+i", "'=1+1", -1.5],
        ["j", "' @x", 0],
        ["k", "'-a", 1],
        ["l", "ok\r=2", 2],
    ]
    assert frame.iloc[0, 0] == "=1+1"


def test_a_note_below_named_rows_is_no_sample(tmp_path):
    table = "country,a,b\nChad,1.5,2.5\nPeru,3.5,0.5\nFiji,2.5,1.5\nLaos,,\n"
    (path := tmp_path / "notes.csv").write_text(table)
    assert open_table(path).shape == (4, 2)
    path.write_text(table.replace("Laos,,", "Laos,1.25,") + ",,\nSource: World Bank,,\n")
    with pytest.raises(InputError, match="--skip-line 7"):
        open_table(path)
    assert open_table(path, skip_lines=[7]).row_labels.tolist() == ["Chad", "Peru", "Fiji", "Laos"]


def test_a_formula_without_a_value_is_no_gap(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1.5, 2.5], [3.5, None], [0.5, 1.25]):
        book.active.append(row)
    book.active["B3"].number_format = "0.00"
    book.save(path := tmp_path / "book.xlsx")
    assert np.isnan(open_table(path).read(slice(1, 2), slice(1, 2)))
    book.active["B3"] = "=A3*2"
    book.save(path)
    with pytest.raises(InputError, match=r"B3 .* never computed"):
        open_table(path)
