"""NetCDF and the CF conventions, by every way in which a variable can be given."""

import gzip
import json
from contextlib import ExitStack

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

from distmmf import InputError, open_table
from tests.sources.reading import whole

pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning", "ignore:Consolidated metadata")

NAN = np.nan
F4 = np.float32
# The stored type, four stored values, the attributes, and what the values mean.
CASES = {
    "range": ("f4", [1, 50, 51, -60], {"valid_range": F4([-50, 50])}, [1, 50, NAN, NAN]),
    "least": ("i2", [1, 0, -1, 7], {"valid_min": np.int16(0)}, [1, 0, NAN, 7]),
    "greatest in double": ("f4", [0.1, 0.2, 0, 0], {"valid_max": 0.1}, [0.1, NAN, 0, 0]),
    "default integer fill": ("i4", [1, 2, -2147483647, 4], {}, [1, 2, NAN, 4]),
    "default float fill": ("f4", [1, 2, 9.969209968386869e36, 4], {}, [1, 2, NAN, 4]),
    "default packed fill": ("i2", [1, 2, -32767, 4], {"scale_factor": 0.5}, [0.5, 1, NAN, 2]),
    "own fill": ("i2", [1, -9, -32767, 4], {"_FillValue": np.int16(-9)}, [1, NAN, -32767, 4]),
    "bytes have no default": ("i1", [-127, 2, 3, 4], {}, [-127, 2, 3, 4]),
    "marker in double": ("f4", [1, 1e20, 3, 4], {"missing_value": 1e20}, [1, NAN, 3, 4]),
    "unsigned": ("i1", [1, -2, -1, 4], {"_Unsigned": "true", "_FillValue": np.int8(-1)}, [1, 254, NAN, 4]),
    "Unsigned": (
        "i2",
        [2, -4, -2, -1],
        {
            "_Unsigned": "True",
            "_FillValue": np.int16(-1),
            "scale_factor": 0.5,
            "valid_range": np.int16([0, -3]),
        },
        [1, 32766, NAN, NAN],
    ),
    "packed range": (
        "i2",
        [-300, 4500, 4501, -301],
        {"scale_factor": F4(0.01), "add_offset": F4(273.15), "valid_range": np.int16([-300, 4500])},
        [270.15, 318.15, NAN, NAN],
    ),
    "unpacked range": (
        "i2",
        [-500, 4000, 4001, 2000],
        {"scale_factor": F4(0.01), "valid_range": F4([-5, 40])},
        [-5, 40, NAN, 20],
    ),
    "packed range in floats": (
        "i2",
        [7500, 7499, 30000, 30001],
        {"scale_factor": 0.02, "valid_range": F4([7500, 30000])},
        [150, NAN, 600, NAN],
    ),
    "falling scale": (
        "i2",
        [1, 2, 3, 4],
        {"scale_factor": -1.0, "valid_min": np.int16(2)},
        [NAN, -2, -3, -4],
    ),
}


def write_variable(path, dtype, values, attrs, form="NETCDF4"):
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.createDimension("time", None)
        file.createDimension("x", 2)
        variable = file.createVariable("v", dtype, ("time", "x"), fill_value=attrs.get("_FillValue"))
        variable.set_auto_maskandscale(False)
        variable.setncatts({key: attrs[key] for key in attrs.keys() - {"_FillValue"}})
        variable[:] = np.array(values, dtype).reshape(2, 2)
    return path


@pytest.mark.parametrize("case", CASES)
def test_a_variable_decodes_alike_by_every_way(tmp_path, monkeypatch, case):
    *stored, meant = CASES[case]
    path = write_variable(tmp_path / "4.nc", *stored)
    # These two cases look like undeclared markers.
    missing = () if case in ("own fill", "bytes have no default") else None
    expected = whole(open_table(path, missing=missing))
    np.testing.assert_allclose(expected.ravel(), meant, rtol=2e-7)
    with ExitStack() as stack:
        ways = {
            "classic": lambda: write_variable(tmp_path / "5.nc", *stored, "NETCDF3_64BIT_DATA"),
            "h5py": lambda: stack.enter_context(h5py.File(path))["v"],
            "netCDF4": lambda: stack.enter_context(netCDF4.Dataset(path))["v"],
            "xarray": lambda: stack.enter_context(xr.open_dataset(path)),
            "undecoded xarray": lambda: stack.enter_context(xr.open_dataset(path, decode_cf=False)),
        }
        for size in ("small", "large"):
            for way, data in ways.items():
                np.testing.assert_array_equal(
                    whole(open_table(data(), missing=missing)), expected, f"{size} {way}"
                )
            for module in ("objects", "boxes", "readers.hdf5"):
                monkeypatch.setattr(f"distmmf.sources.{module}.IN_MEMORY_BYTES", 0)


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("packing", [{}, {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}])
def test_a_valid_range_holds_for_an_object_while_it_has_its_files_values(tmp_path, chunks, packing):
    attrs = {"valid_range": np.int16([0, 20]) if packing else [0.0, 10]}
    rain = xr.DataArray([[1.5, 5], [3.5, 15], [8, 4]], {"time": [10, 20, 30]}, ("time", "x"), "v", attrs)
    rain.to_netcdf(tmp_path / "a.nc", encoding={"v": dict(packing)})
    with xr.open_dataarray(tmp_path / "a.nc", chunks=chunks) as read:
        for same in (read, read.compute(), read.chunk(1), read.astype("f4"), read.where(read != 1.5)):
            np.testing.assert_array_equal(whole(open_table(same[1:])), [[3.5, NAN], [8, 4]])
        in_place = read.copy()
        in_place -= 4
        for changed in (in_place, read.copy(data=read.data - 4), (read - 4).assign_attrs(attrs)):
            np.testing.assert_array_equal(whole(open_table(changed)), rain - 4)
            assert np.isnan(whole(open_table(changed, missing="invalid"))).sum() == 3
        assert read.attrs.keys() == {"valid_range"}
        if packing:
            with pytest.raises(InputError, match="packed units"):
                open_table(orphan := read.astype("f4").drop_vars("time"))
            np.testing.assert_array_equal(whole(open_table(orphan, missing=())), rain)
            orphan.encoding = read.encoding
            assert np.argwhere(np.isnan(whole(open_table(orphan)))).tolist() == [[1, 1]]


@pytest.mark.parametrize("least", [0.0, -2.3])
def test_values_like_the_rest_outside_a_range_are_refused_by_every_way(tmp_path, least):
    anomalies = np.random.default_rng(0).standard_normal((10, 4))
    xr.DataArray(anomalies, name="v", attrs={"valid_min": least}).to_netcdf(path := tmp_path / "a.nc")
    with h5py.File(path) as hdf5, netCDF4.Dataset(path) as netcdf, xr.open_dataarray(path) as read:
        by_cf = netcdf["v"][:].filled(NAN)
        assert np.isnan(by_cf).any()
        for data in (path, hdf5["v"], netcdf["v"], read, read.astype("f8"), read.where(read < 9)):
            with pytest.raises(InputError, match=r"--missing none .* --missing invalid"):
                open_table(data)
            np.testing.assert_array_equal(whole(open_table(data, missing=())), anomalies)
            np.testing.assert_array_equal(whole(open_table(data, missing="invalid")), by_cf)


def test_a_tail_of_packed_values_is_refused_but_not_their_flags(tmp_path):
    def saved(tail):
        with h5py.File(path := tmp_path / "a.h5", "w") as file:
            file["v"] = np.r_[np.arange(990) % 251, tail].astype("i2").reshape(-1, 4)
            file["v"].attrs.update(scale_factor=F4(0.004), add_offset=F4(3), valid_range=np.int16([0, 250]))
        return path

    assert np.isnan(whole(open_table(saved([251, 252, 253, 254, 254] * 2)))).sum() == 10
    with pytest.raises(InputError, match="outside its valid range"):
        open_table(saved(np.arange(251, 261)))


def test_wide_integers_keep_their_digits_and_plain_hdf5_has_no_default_fill(tmp_path):
    path = write_variable(tmp_path / "a.nc", "i4", 2**30 + np.arange(4), {"scale_factor": F4(0.5)})
    assert np.diff(whole(open_table(path)).ravel()).tolist() == [0.5] * 3
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(image=np.uint16([[65535, 1], [2, 3]]), y=[0, 1])
        file["image"].dims[0].attach_scale(file["y"])
    assert whole(open_table(tmp_path / "a.h5", missing=()))[0, 0] == 65535


def test_a_netcdf4_object_keeps_its_settings(tmp_path):
    with netCDF4.Dataset(write_variable(tmp_path / "a.nc", *CASES["packed range"][:3])) as file:
        open_table(file)
        assert file["v"][:].mask.sum() == 2


def test_zero_is_a_gap_only_in_a_packed_zarr_array(tmp_path):
    for attrs, meant in [({"scale_factor": 0.5}, [[NAN, 1], [2, 3]]), ({}, [[0, 2], [4, 6]])]:
        array = zarr.create_array(
            {},
            data=np.uint16([[0, 2], [4, 6]]),
            zarr_format=2,
            attributes={"_ARRAY_DIMENSIONS": ["t", "x"], **attrs},
        )
        np.testing.assert_array_equal(whole(open_table(array)), meant)


@pytest.mark.parametrize(
    ("calendar", "units", "second"),
    [
        ("noleap", "days since 2000-01-01", "2000-03-01"),
        ("360_day", "days since 2000-01-01", "2000-02-30"),
        ("standard", "days since 2000-01-01", "2000-02-29"),
        ("standard", "days since 0850-01-01", "0850-03-01"),
    ],
)
def test_dates_names_and_attributes_come_out_as_they_went_in(tmp_path, calendar, units, second):
    times = ("time", [0, 59, 59.5], {"units": units, "calendar": calendar, "axis": "T", "bounds": "edges"})
    attrs = {"units": "K", "levels": np.int32([1, 2]), "valid_min": 0.0, "grid_mapping": "crs"}
    dataset = xr.Dataset(
        {"tas": (("time", "lat"), np.ones((3, 2)), attrs), "edges": (("time", "two"), np.ones((3, 2)))},
        {
            "time": times,
            "lat": ("lat", [5.0, 6.0], {"units": "degrees_north"}),
            "crs": ((), 0, {"code": 4326}),
        },
    )
    dataset.to_netcdf(tmp_path / "a.nc")
    dataset.to_netcdf(tmp_path / "classic.nc", format="NETCDF3_CLASSIC")
    dataset.to_zarr(tmp_path / "a.zarr")
    truth = xr.load_dataset(tmp_path / "a.nc")
    for data in (*tmp_path.iterdir(), truth):
        source = open_table(data)
        layout, coords = source.layout, source.layout.coordinates()
        assert str(source.row_labels[1]).startswith(second)
        assert (layout.name, layout.attrs) == ("tas", {"units": "K", "levels": [1, 2], "grid_mapping": "crs"})
        assert json.loads(json.dumps(layout.coord_attrs)) == layout.coord_attrs
        assert coords["time"].values.tolist() == truth.time.values.tolist()
        assert (coords["time"].attrs, coords["time"].encoding["units"]) == ({"axis": "T"}, units)
        assert coords["lat"].attrs == {"units": "degrees_north"}
        assert coords["crs"].attrs == {"code": 4326}


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("others", [(), ("i1", "f8")])
@pytest.mark.parametrize("unlimited", [True, False])
def test_classic_files_read_as_netcdf4_wrote_them(tmp_path, form, others, unlimited):
    values = np.arange(7 * 3 * 5, dtype="i2").reshape(7, 3, 5)
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=form) as file:
        file.title = "odd length"
        for dim, size in {"t": None if unlimited else 7, "y": 3, "x": 5, "letters": 2}.items():
            file.createDimension(dim, size)
        file.createVariable("y", "S1", ("y", "letters"))[:] = np.array(
            [[b"a", b""], [b"b", b"c"], [b"d", b""]]
        )
        for dtype in others:
            file.createVariable(dtype, dtype, ("t",))[:] = np.arange(7)
        file.createVariable("v", "i2", ("t", "y", "x"))[:] = values
    (tmp_path / "a.nc.gz").write_bytes(gzip.compress(path.read_bytes()))
    for name in ("a.nc", "a.nc.gz"):
        source = open_table(tmp_path / name)
        np.testing.assert_array_equal(
            source.read(slice(2, 6), slice(4, 12)), values.reshape(7, 15)[2:6, 4:12]
        )
        assert source.column_labels[5] == "y=bc x=0"
    by_x = open_table(path, "x").read(slice(1, 4), slice(4, 17))
    np.testing.assert_array_equal(by_x, np.moveaxis(values, 2, 0).reshape(5, 21)[1:4, 4:17])
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="cut short"):
        open_table(path)
