import gzip
from functools import partial

import h5py
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp
import xarray as xr

from distmmf.jobs.job import run_job

TABLE = np.random.default_rng(0).standard_normal((30, 12))


def whole(source):
    return source.read(slice(None), slice(None))


def in_job(body, **options):
    return run_job(body, input_bytes=0, **options)


def hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("deep/table", data=TABLE, **options)
        file["vector"] = np.arange(3)


def gzipped_npy(path):
    with gzip.open(path, "wb") as file:
        np.save(file, TABLE)


WRITERS = {
    "c.npy": lambda path: np.save(path, TABLE),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(TABLE.astype(">f8"))),
    "a.npy.gz": gzipped_npy,
    "a.npz": lambda path: np.savez_compressed(path, table=np.asfortranarray(TABLE), other=np.arange(3)),
    "sparse.npz": lambda path: sp.save_npz(path, sp.csc_array(TABLE)),
    "dense.mtx": lambda path: scipy.io.mmwrite(path, TABLE),
    "plain.h5": hdf5,
    "chunked.bin": partial(hdf5, chunks=(7, 5), compression="gzip"),
    "a.parquet": lambda path: pd.DataFrame(TABLE).rename(columns=str).to_parquet(path, row_group_size=7),
    "classic.nc": lambda path: xr.DataArray(TABLE, name="t").to_netcdf(path, engine="scipy"),
}
