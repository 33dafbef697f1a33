"""The files of MATLAB, CIFTI, Cooler, Cell Ranger and AnnData, laid out as their specifications say."""

import lzma
import pickle
import sys
from types import SimpleNamespace

import cooler
import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from nibabel import cifti2

from distmmf import InputError, factorize, open_matrix, open_table
from tests.sources.reading import TABLE, in_job, whole

RNG = np.random.default_rng(0)
COUNTS = sp.csr_array(RNG.poisson(0.6, TABLE.shape))
CELLS, GENES = [f"cell {n}" for n in range(30)], [f"gene {n}" for n in range(12)]
CUBE = TABLE.reshape(30, 3, 4)


def save_matlab_73(path, variables):
    def put(group, name, values):
        if isinstance(values, dict):
            group.create_group(name).attrs["MATLAB_class"] = np.bytes_("struct")
            for field in values:
                put(group[name], field, values[field])
            return
        if sp.issparse(values):
            columns = sp.csc_array(values, dtype=float)
            group.create_group(name).update(
                data=columns.data, ir=columns.indices.astype("u8"), jc=columns.indptr
            )
            group[name].attrs["MATLAB_sparse"] = np.uint64(values.shape[0])
        else:
            group[name] = (
                np.uint16([[*values.encode()]] * 2).T if isinstance(values, str) else np.atleast_2d(values).T
            )
        group[name].attrs["MATLAB_class"] = np.bytes_("char" if isinstance(values, str) else "double")

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in variables.items():
            put(file, name, values)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.mark.parametrize("save", [scipy.io.savemat, save_matlab_73])
def test_matlab_arrays_keep_their_orientation(tmp_path, save):
    save(path := tmp_path / "a.mat", {"X": TABLE, "n": 3.0, "y": np.arange(5.0), "title": "words"})
    np.testing.assert_array_equal(whole(open_table(path)), TABLE)
    save(path, {"cube": CUBE, "Problem": {"A": COUNTS, "name": "words"}})
    with pytest.raises(InputError, match=r"'Problem.A' \(30, 12\), 'cube' \(30, 3, 4\)"):
        open_table(path)
    np.testing.assert_array_equal(
        open_table(path, variable="cube").read(slice(3, 9), slice(2, 7)), TABLE[3:9, 2:7]
    )
    sparse = open_table(path, variable="Problem.A")
    assert sparse.is_sparse
    np.testing.assert_array_equal(whole(sparse), COUNTS.toarray())


def test_npy_in_fortran_order_and_highly_compressed(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(CUBE))
    np.testing.assert_array_equal(whole(open_table(tmp_path / "a.npy")), TABLE)
    with lzma.open(tmp_path / "a.npy.xz", "wb", preset=1) as file:
        np.save(file, np.ones((700, 700)))
    assert (tmp_path / "a.npy.xz").stat().st_size < 700 * 700 * 8 / 4000
    assert whole(open_matrix(tmp_path / "a.npy.xz")).sum() == 700**2


def test_cifti_connectomes_and_series(tmp_path):
    surface = cifti2.BrainModelAxis.from_surface(np.arange(1, 21, 2), 40, "cortex_left")
    volume = cifti2.BrainModelAxis.from_mask(np.eye(2)[None], "thalamus_right", np.eye(4))
    places, connectome = surface + volume, np.corrcoef(TABLE.T).astype("f4")
    nibabel.Cifti2Image(connectome, (places, places)).to_filename(tmp_path / "a.dconn.nii")
    source = open_matrix(tmp_path / "a.dconn.nii")
    np.testing.assert_array_equal(source.read(slice(2, 9), slice(5, 12)), connectome[2:9, 5:])
    assert source.row_labels[[1, -1]].tolist() == ["CORTEX_LEFT 3", "THALAMUS_RIGHT 0 1 1"]

    series = nibabel.Cifti2Image(TABLE, (cifti2.SeriesAxis(0, 0.5, 30), places), dtype="i2")
    series.to_filename(tmp_path / "a.dtseries.nii")
    source = open_table(tmp_path / "a.dtseries.nii")
    np.testing.assert_allclose(
        whole(source), nibabel.load(tmp_path / "a.dtseries.nii").get_fdata(), rtol=1e-12
    )
    assert (source.row_labels[3], source.column_labels[0]) == (1.5, "CORTEX_LEFT 1")

    nibabel.Nifti1Image(CUBE, np.eye(4)).to_filename(tmp_path / "volume.nii")
    with pytest.raises(InputError, match="no CIFTI"):
        open_table(tmp_path / "volume.nii")


CONTACTS = np.triu(RNG.poisson(0.7, (30, 30)))
CONTACTS += np.triu(CONTACTS, 1).T
WEIGHTS = np.r_[np.nan, RNG.random(29)]


def write_cooler(uri, matrix=CONTACTS, is_symmetric=True):
    pixels, starts = sp.coo_array(np.triu(matrix) if is_symmetric else matrix), 10 * np.r_[0:20, 0:10]
    bins = {
        "chrom": np.repeat(["chr1", "chrX"], [20, 10]),
        "start": starts,
        "end": starts + 10,
        "weight": WEIGHTS,
    }
    pairs = pd.DataFrame({"bin1_id": pixels.row, "bin2_id": pixels.col, "count": pixels.data})
    cooler.create_cooler(
        str(uri), pd.DataFrame(bins), pairs, mode="a", symmetric_upper=is_symmetric, triucheck=False
    )


def test_hi_c_resolutions_chromosomes_and_balancing(tmp_path):
    path = tmp_path / "a.mcool"
    write_cooler(f"{path}::resolutions/10")
    write_cooler(f"{path}::resolutions/5", np.tril(CONTACTS), is_symmetric=False)
    with pytest.raises(InputError, match=r"--variable .* among 5, 10"):
        open_matrix(path)
    np.testing.assert_array_equal(whole(open_matrix(f"{path}::/resolutions/10")), CONTACTS)
    np.testing.assert_array_equal(whole(open_matrix(path, variable="5")), np.tril(CONTACTS))
    balanced = np.nan_to_num(CONTACTS * WEIGHTS * WEIGHTS[:, None])
    np.testing.assert_allclose(whole(open_matrix(path, variable="10/balanced")), balanced)
    one = open_matrix(path, variable="10/chrX/balanced")
    np.testing.assert_allclose(whole(one), balanced[20:, 20:])
    assert one.row_labels[1] == "chrX:10-20"
    np.testing.assert_array_equal(whole(open_matrix(path, variable="10/chr1:30-90")), CONTACTS[3:9, 3:9])
    with pytest.raises(InputError, match="chromosomes are chr1, chrX"):
        open_matrix(path, variable="10/X")
    with h5py.File(path, "a") as file:
        del file["resolutions/10/bins"], file["resolutions/10/chroms"], file["resolutions/10/indexes"]
    np.testing.assert_array_equal(whole(open_matrix(path, variable="10")), CONTACTS)


def test_the_workers_mirror_large_contacts(tmp_path, monkeypatch, client):
    monkeypatch.setattr("distmmf.sources.readers.hic.IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("distmmf.sources.sparse._PIECE_ENTRIES", 40)
    monkeypatch.setattr("distmmf.sources.sparse._PIECES_IN_A_STRIP", 4)
    write_cooler(path := tmp_path / "a.cool")
    source = open_matrix(path)
    assert not hasattr(source, "matrix")
    np.testing.assert_array_equal(source.read(slice(11, 23), slice(None)), CONTACTS[11:23])
    np.testing.assert_array_equal(in_job(lambda job: whole(source.prepare(job)), client=client), CONTACTS)
    np.testing.assert_allclose(factorize(path, core_size=30).to_dense(), CONTACTS, atol=1e-12)


@pytest.mark.parametrize(("group", "genes"), [("matrix", "features/name"), ("GRCh38", "gene_names")])
@pytest.mark.parametrize("in_memory", [0, 2**20])
def test_cell_rangers_counts_are_cells_by_genes(tmp_path, monkeypatch, group, genes, in_memory):
    monkeypatch.setattr("distmmf.sources.readers.compressed_rows.IN_MEMORY_BYTES", in_memory)
    by_genes = sp.csc_array(COUNTS.T)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        arrays = {part: getattr(by_genes, part) for part in ("data", "indices", "indptr", "shape")}
        file.create_group(group).update({**arrays, "barcodes": np.bytes_(CELLS), genes: np.bytes_(GENES)})
    source = open_table(tmp_path / "a.h5")
    assert (source.row_labels.tolist(), source.column_labels.tolist()) == (CELLS, GENES)
    assert (pickle.loads(pickle.dumps(source)).read_sparse(slice(4, 20)) != COUNTS[4:20]).nnz == 0


def test_anndata_labels_each_member_by_its_own_frames(tmp_path):
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        file.update({"X": TABLE[:, :5], "raw/X": TABLE, "obsm/pca": TABLE[:, :5], "uns/other": TABLE[:, :5]})
        for frame, names in {"obs": CELLS, "var": GENES[:5], "raw/var": GENES[::-1]}.items():
            file[f"{frame}/names"] = names
            file[frame].attrs["_index"] = "names"
    expected = {None: GENES[:5], "raw/X": GENES[::-1], "obsm/pca": None}
    for variable, columns in expected.items():
        source = open_table(path, variable=variable)
        assert source.row_labels.tolist() == CELLS
        assert np.array(source.column_labels).tolist() == columns
    assert open_table(path, variable="uns/other").row_labels is None


def test_members_that_are_not_needed_may_be_unreadable(tmp_path):
    root = zarr.create_group(tmp_path / "a")
    root.create_array("X", data=TABLE)
    for member in ("uns/odd", "odd"):
        root.create_array(member, data=TABLE)
        (metadata := tmp_path / "a" / member / "zarr.json").write_text(
            metadata.read_text().replace("float64", "odd")
        )
        np.testing.assert_array_equal(whole(open_table(tmp_path / "a", variable="X")), TABLE)
        if member == "uns/odd":
            np.testing.assert_array_equal(whole(open_table(tmp_path / "a")), TABLE)
    with pytest.raises(InputError, match=r"'odd' \(unreadable\)"):
        open_table(tmp_path / "a")


def test_anndata_objects(monkeypatch):
    # anndata itself would hold back the version of pandas that the other tests run on.
    monkeypatch.setitem(sys.modules, "anndata", SimpleNamespace(AnnData=SimpleNamespace))
    data = SimpleNamespace(
        X=TABLE[:, :5],
        raw=SimpleNamespace(X=COUNTS, var_names=pd.Index(GENES[::-1])),
        obs_names=pd.Index(CELLS),
        var_names=pd.Index(GENES[:5]),
        obsp={"links": sp.csr_array(CONTACTS)},
        **{slot: {} for slot in ("layers", "obsm", "varm", "varp")},
    )
    assert open_table(data).column_labels.tolist() == GENES[:5]
    raw = open_table(data, variable="raw/X", drop=["gene 11"])
    np.testing.assert_array_equal(whole(raw), COUNTS.toarray()[:, 1:])
    assert open_matrix(data, variable="obsp/links").column_labels.tolist() == CELLS


def test_an_unknown_object_is_refused_without_being_taken_apart():
    class Endless:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            pytest.fail("it was taken apart")

    with pytest.raises(InputError, match="is a Endless"):
        open_table(Endless())
