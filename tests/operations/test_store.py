import json

import numpy as np
import pytest
import xarray
import zarr
from xxhash import xxh3_128_hexdigest

from distmmf.errors import DamagedStoreError, InputError
from distmmf.store import Contents, read_store, redact, write_store
from distmmf.store.generations import json_checksum

ARRAYS = {
    "matrix": (("row", "column"), np.arange(6.0).reshape(2, 3)),
    "zeros": (("row",), np.zeros(2, np.int64)),
    "labels": (("row",), np.array(["=α", ""])),
    "times": (("row",), np.array(["2020-01-01", "2021-06-01"], "M8[ns]")),
    "nothing": (("level", "column"), np.zeros((0, 3))),
    "scalar": ((), np.array(np.inf)),
}
CONTENTS = Contents(ARRAYS, {"kind": "test", "nested": {"a": [1, None]}})


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def version(number):
    return Contents({"x": (("i",), np.full(3, number))}, {"number": number})


def forge(store, change):
    """Edit the pointer as one who knows the format would."""
    root = json.loads((store / "zarr.json").read_text())
    del root["attributes"]["checksum"]
    change(root["attributes"])
    root["attributes"]["checksum"] = json_checksum(root["attributes"])
    (store / "zarr.json").write_text(json.dumps(root))


def test_contents_come_back(out):
    write_store(out, CONTENTS)
    result = read_store(out)
    assert result.attrs == CONTENTS.attrs
    assert list(result.arrays) == list(ARRAYS)
    for name, (dimensions, values) in ARRAYS.items():
        assert result.arrays[name][0] == dimensions
        np.testing.assert_array_equal(result.arrays[name][1], values, strict=True)


def test_an_array_of_several_chunks(out):
    values = np.random.default_rng(0).random((4099, 1100))
    write_store(out, Contents({"x": (("i", "j"), values)}, {}))
    assert len(list(out.glob("*/x/c.*"))) > 1
    assert np.array_equal(read_store(out).arrays["x"][1], values)


def test_plain_xarray_reads_the_current_group(out):
    write_store(out, version(1))
    write_store(out, CONTENTS, overwrite=True)
    dataset = xarray.open_zarr(out, group=zarr.open_group(out, mode="r").attrs["current"], consolidated=False)
    assert dataset.attrs == CONTENTS.attrs
    for name, (dimensions, values) in ARRAYS.items():
        assert (dataset[name].dims, dataset[name].values.tolist()) == (dimensions, values.tolist())


def test_a_result_is_replaced_only_on_request_and_its_predecessor_stays(out):
    write_store(out, version(1))
    (out / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        write_store(out, version(2))
    assert read_store(out).attrs["number"] == 1
    for number in (2, 3):
        write_store(out, version(number), overwrite=True)
    assert read_store(out).attrs["number"] == 3
    assert [path.name[:17] for path in sorted(out.iterdir())] == [
        "generation-000002",
        "generation-000003",
        "notes.txt",
        "zarr.json",
    ]


@pytest.mark.parametrize("kind", ["folder", "file", "array", "group"])
def test_what_is_not_a_store_is_never_overwritten(tmp_path, out, kind):
    if kind == "folder":
        out.mkdir()
        (out / "thesis.tex").write_text("years of work")
    elif kind == "file":
        out.write_text("years of work")
    elif kind == "array":
        zarr.create_array(out, data=np.eye(3))
    else:
        zarr.create_group(out, attributes={"current": "mine"})
    before = files(tmp_path)
    with pytest.raises(InputError, match="not a distmmf store"):
        write_store(out, CONTENTS, overwrite=True)
    with pytest.raises(InputError, match="not a distmmf store"):
        read_store(out)
    assert files(tmp_path) == before


def test_reading_a_mistyped_path_creates_nothing(out):
    with pytest.raises(InputError, match="no store at"):
        read_store(out)
    assert not out.exists()


def test_damage_to_any_file_is_detected_and_named(out):
    write_store(out, Contents({name: ARRAYS[name] for name in ("zeros", "labels")}, {}))
    for path, sound in files(out).items():
        flipped = bytearray(sound)
        flipped[len(sound) // 2] ^= 4
        for damaged in (flipped, sound[:-1], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(DamagedStoreError, match=str(path.relative_to(out))):
                read_store(out)
        path.write_bytes(sound)


def test_no_flipped_bit_in_the_pointer_goes_unnoticed(out):
    write_store(out, version(1))
    sound = (out / "zarr.json").read_bytes()
    for position in range(len(sound)):
        flipped = bytearray(sound)
        flipped[position] ^= 1 << position % 8
        (out / "zarr.json").write_bytes(flipped)
        with pytest.raises(DamagedStoreError):
            read_store(out)
    with pytest.raises(InputError, match="--overwrite"):
        write_store(out, version(2))
    write_store(out, version(2), overwrite=True)
    assert read_store(out).attrs["number"] == 2


def test_a_store_cannot_choose_a_codec(out):
    write_store(out, version(1))
    (path,) = out.glob("*/x/zarr.json")
    path.write_text(path.read_text().replace("crc32c", "numcodecs.pickle"))
    forge(
        out, lambda pointer: pointer["files"].update({"x/zarr.json": xxh3_128_hexdigest(path.read_bytes())})
    )
    with pytest.raises(DamagedStoreError, match="codec"):
        read_store(out)


def test_a_store_cannot_name_files_outside_itself(out):
    write_store(out, version(1))
    forge(out, lambda pointer: pointer["files"].update({"../../other": ""}))
    with pytest.raises(DamagedStoreError, match=r"zarr\.json"):
        read_store(out)


def test_a_later_format_is_neither_read_nor_overwritten(out):
    write_store(out, version(1))
    forge(out, lambda pointer: pointer.update(distmmf_format=3))
    with pytest.raises(InputError, match="upgrade"):
        read_store(out)
    with pytest.raises(InputError, match="upgrade"):
        write_store(out, version(2), overwrite=True)


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("at s3://key:se/cr+et@bucket/a failed", "at s3://bucket/a failed"),
        ("'https://host/a.csv?X-Amz-Signature=abc&b=1' is gone", "'https://host/a.csv' is gone"),
        ("https://token@host/a", "https://host/a"),
        (
            "s3://bucket/a@b, tcp://127.0.0.1:8786, me@host?",
            "s3://bucket/a@b, tcp://127.0.0.1:8786, me@host?",
        ),
    ],
)
def test_redact(text, safe):
    assert redact(text) == safe


def test_an_output_url_with_credentials_is_refused_without_showing_them():
    with pytest.raises(InputError, match="credentials") as refusal:
        write_store("memory://key:hunter2@bucket/out", CONTENTS)
    assert "hunter2" not in str(refusal.value)
