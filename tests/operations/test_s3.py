import json
import sys

import numpy as np
import pytest
import xarray as xr
import zarr

import distmmf
from tests.operations import toy_job
from tests.operations.matrices import assert_same_factorization, write_kernel
from tests.operations.s3_server import SECRET, needs_s3, s3_server
from tests.ppca.truth import assert_is_the_svd_fit, table

pytestmark = needs_s3


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def test_source_scratch_and_output_on_s3(s3, run_cli, tmp_path):
    matrix = write_kernel(tmp_path / "matrix.zarr", 2200)
    s3.upload(matrix, "bucket/matrix.zarr")
    source, out = "s3://bucket/matrix.zarr", "s3://bucket/result.zarr"
    options = ["--scratch", "s3://bucket/scratch", "--workers", 2, "--json", "--log-level", "debug"]
    done = run_cli("factorize", source, out, *options, env=s3.env)
    assert not [name for name in s3.files.find("bucket") if "scratch/" in name or ".distmmf/" in name]
    assert json.loads(run_cli("verify", out, source, "--json", env=s3.env).stdout)["recomputed_error"] > 0

    s3.files.get(out, str(tmp_path / "copy"), recursive=True)
    assert_same_factorization(distmmf.load(tmp_path / "copy"), distmmf.factorize(matrix))
    stored = b"".join(s3.files.cat(s3.files.find(out)).values())
    assert SECRET.encode() not in stored + done.stderr.encode() + done.stdout.encode()


def test_ppca_appends_and_replaces_its_outputs_on_s3(s3, run_cli, tmp_path):
    values = table(600)
    outputs = ["s3://bucket/model", "-q", 3, "--append", "--latent", "s3://bucket/latent"]
    # Each window has its own keys: in its first seconds, SeaweedFS can undo the overwriting of an object.
    for name, window, workers in [("monday", values[:400], []), ("tuesday", values[200:], ["--workers", 2])]:
        zarr.create_array(tmp_path / name, data=window, chunks=(100, 12))
        s3.upload(tmp_path / name, f"bucket/{name}")
        assert "WARNING" not in run_cli("ppca", f"s3://bucket/{name}", *outputs, *workers, env=s3.env).stderr
    assert not [
        name for name in s3.files.find("bucket/latent") + s3.files.find("bucket/model") if "/.distmmf" in name
    ]
    for name in ("model", "latent"):
        s3.files.get(f"bucket/{name}", str(tmp_path / name), recursive=True)
    model = distmmf.load(tmp_path / "model")
    assert_is_the_svd_fit(model, values)
    written = xr.open_zarr(tmp_path / "latent", consolidated=False).latent
    np.testing.assert_allclose(written, model.transform(values[200:]), atol=1e-9)


def test_a_killed_job_resumes_from_s3(s3, toy, held_toy):
    out = "s3://bucket/resumed"
    killed = held_toy(out, env=s3.env)
    assert "in use" in toy(out, env=s3.env).finish(75).log
    killed.close()
    summary = toy(out, env=s3.env).summary()
    assert summary["values"] == toy_job.expected()
    assert summary["provenance"]["resumed_tasks"] > toy_job.TASKS
    assert "already holds the result" in toy(out, env=s3.env).finish().log


def test_generations_and_damage_on_s3(s3, toy, run_cli):
    out = "s3://bucket/replaced"
    for seed in range(3):
        toy(out, "--seed", seed, "--overwrite", env=s3.env).finish()
    generations = sorted(name.removesuffix("/values/c.0") for name in s3.files.glob(f"{out}/*/values/c.0"))
    assert len(generations) == 2
    s3.files.rm(f"{generations[-1]}/values/c.0")
    assert "values/c.0 is missing" in run_cli("info", out, env=s3.env, code=4).stderr


def test_a_large_scratch_file_is_written_whole_or_not_at_all(s3, start):
    script = """
import numpy as np
from distmmf.jobs.scratch import Scratch
scratch, values = Scratch("s3://bucket/parts"), np.arange(5_000_000)
scratch.write("big", {"small": np.arange(3), "values": values})
try:
    scratch.write("big", ((str(index), values // index.real) for index in (1, None)))
except AttributeError:
    print(np.array_equal(scratch.read("big", "values"), values))"""
    assert start([sys.executable, "-c", script], s3.env).finish().output == "True\n"


def test_no_secret_travels_in_a_task(s3, start, tmp_path):
    # A smaller matrix would be read by the driver, and by no task.
    s3.upload(write_kernel(tmp_path / "small.zarr", 2100), "bucket/small.zarr")
    script = """
import cloudpickle, distmmf
from distmmf.runtime.threads import Threads
run = Threads.map
def show(self, label, work, items, advance):
    print(cloudpickle.dumps((work, items)))
    return run(self, label, work, items, advance)
Threads.map = show
distmmf.factorize("s3://bucket/small.zarr", "s3://bucket/small-result.zarr")"""
    tasks = start([sys.executable, "-c", script], s3.env).finish().output
    assert "s3://bucket/small.zarr" in tasks
    assert SECRET not in tasks


def test_foreign_objects_are_never_overwritten(s3, toy):
    s3.files.pipe("bucket/foreign/thesis.tex", b"years of work")
    for out in ("s3://bucket/foreign", "s3://bucket/foreign/thesis.tex"):
        assert "not a distmmf store" in toy(out, "--overwrite", env=s3.env).finish(2).log
    assert s3.files.find("bucket/foreign") == ["bucket/foreign/thesis.tex"]


def test_a_wrong_secret_is_bad_input_and_is_not_shown(s3, toy):
    log = toy("s3://bucket/denied", env=s3.env | {"AWS_SECRET_ACCESS_KEY": "hunter2"}).finish(2).log
    assert "check the credentials" in log
    assert "hunter2" not in log


def test_conversions_are_replaced_and_checked_on_s3(s3, start):
    script = """
import numpy as np, distmmf
from distmmf.store.folder import open_folder
from distmmf.store.publishing import verify_publication
for url in ("s3://bucket/converted.zarr", "s3://bucket/converted.npy"):
    for rows in (9, 5):
        distmmf.convert(np.full((rows, 3), rows / 2), url, overwrite=True)
    verify_publication(open_folder(url))
    print(distmmf.open_table(url).read(slice(None), slice(None)).sum())
open_folder("s3://bucket/converted.zarr").remove("matrix/c/0/0")
verify_publication(open_folder("s3://bucket/converted.zarr"))"""
    done = start([sys.executable, "-c", script], s3.env).finish(1)
    assert done.output.split() == ["37.5", "37.5"]
    assert "matrix/c/0/0 is missing" in done.log
    assert not [name for name in s3.files.find("bucket") if "converted" in name and "draft" in name]
