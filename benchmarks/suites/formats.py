"""Matrices straight from their fields' files, on two 1 GB workers; and our own readers beside the libraries."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

import bed_reader
import cooler
import netCDF4
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from nibabel import Nifti2Header, cifti2

import distmmf
from benchmarks.harness import Row, run_command, timed
from benchmarks.inputs import COMMAND, write_kernel
from distmmf.gallery import spatial_kernel
from distmmf.jobs.job import run_job
from distmmf.sources.protocol import spans
from distmmf.sources.staging import read_reused

Strips = Callable[[], Iterator[tuple[slice, np.ndarray]]]
Reader = Callable[[slice], object]

WORKERS = ["--workers=2", "--memory-limit=1GB", "--overwrite", "--json"]
LAYOUTS = {
    "uncompressed": {},
    "Zstandard": {"compressors": zarr.codecs.ZstdCodec()},
    "Blosc": {"compressors": zarr.codecs.BloscCodec(cname="lz4")},
    "Zstandard, 128² in shards": {"compressors": "auto", "chunks": (128, 128), "shards": (2048, 2048)},
}


def run(folder: Path, large: bool) -> Iterator[Row]:
    size = 60_000 if large else 12_000
    for name, write, strips in (
        ("cohort.grm.bin", write_relationships, partial(relationships, size)),
        ("brain.dconn.nii", write_connectome, partial(connectome, size)),
    ):
        if 1.2 * 4 * size**2 > shutil.disk_usage(folder).free:
            yield Row(name, float("nan"), note="skipped: too little disk")
            continue
        write(folder / name, size, strips)
        yield from _commands(folder / name, size, strips)
        (folder / name).unlink()
    yield from _local_chunks(folder, 8192 if large else 4096)
    yield _remote_shard(folder)
    yield from _libraries(folder)
    yield _marker_search(folder, 16_384 if large else 4096)


def relationships(size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Strips of a cohort with twelve axes of ancestry, and families of four in random order."""
    rng = np.random.default_rng(0)
    ancestry = (rng.standard_normal((size, 12)) * 0.15 * 0.85 ** np.arange(12)).astype(np.float32)
    family = rng.permutation(size) // 4
    for rows in spans(size, 512):
        strip = ancestry[rows] @ ancestry.T
        strip[family[rows, None] == family] += 0.5
        strip[:, rows] += 0.5 * np.eye(len(strip), dtype=np.float32)
        yield rows, strip


def connectome(size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Strips of correlations that fall with distance, on top of those of seventeen networks."""
    rng = np.random.default_rng(0)
    loadings = rng.dirichlet(np.linspace(0.05, 0.3, 17), size).astype(np.float32)
    loadings /= np.linalg.norm(loadings, axis=1, keepdims=True)
    nearness = spatial_kernel(size, length_scale=0.02)
    for rows in spans(size, 512):
        yield rows, 0.7 * nearness.read(rows, slice(None)) + (0.3 * loadings[rows]) @ loadings.T


def write_relationships(path: Path, size: int, strips: Strips) -> None:
    with path.open("wb") as file:
        for rows, strip in strips():
            file.writelines(row[: index + 1] for index, row in enumerate(strip, rows.start))
    path.with_suffix(".id").write_text("".join(f"F{index}\tI{index}\n" for index in range(size)))


def write_connectome(path: Path, size: int, strips: Strips) -> None:
    """NiBabel writes the header. It would want all the values in memory."""
    cortex = cifti2.BrainModelAxis.from_surface(np.arange(size), size, "cortex_left")
    header = Nifti2Header()
    header.set_data_shape((1, 1, 1, 1, size, size))
    header.set_intent("ConnDense")
    header.extensions.append(cifti2.Cifti2Extension(32, cifti2.Cifti2Header.from_axes([cortex] * 2).to_xml()))
    with path.open("wb") as file:
        header.write_to(file)
        file.seek(header.get_data_offset())
        file.writelines(strip for _, strip in strips())


def _commands(path: Path, size: int, strips: Strips) -> Iterator[Row]:
    case = f"{path.name}, {size:,} rows ({path.stat().st_size / 1e9:.1f} GB)"
    baseline = "one plain read of the file", timed(partial(_read_file, path), repeats=2)[0]
    vectors = path.with_name("vectors.npy")
    seconds, peak, _ = run_command([*COMMAND, "eigenpairs", path, vectors, "--count=10", *WORKERS])
    note = f"peak {peak:.2f} GB; largest relative residual {_residual(np.load(vectors), strips):.0e}"
    yield Row(f"{case}: ten eigenvectors", seconds, *baseline, note)
    seconds, peak, output = run_command([*COMMAND, "compress", path, path.with_name("out"), *WORKERS])
    result = json.loads(output)
    note = f"peak {peak:.2f} GB; error {result['relative_error']:.4f} in {result['nbytes'] / 1e6:.1f} MB"
    yield Row(f"{case}: compress", seconds, *baseline, note)


def _read_file(path: Path) -> None:
    room = bytearray(2**23)
    with path.open("rb", buffering=0) as file:
        while file.readinto(room):
            pass


def _residual(vectors: np.ndarray, strips: Strips) -> float:
    """Against the entries as they were made, and not as they were read."""
    images = np.vstack([strip @ vectors for _, strip in strips()])
    values = (vectors * images).sum(axis=0)
    return float((np.linalg.norm(images - vectors * values, axis=0) / values).max())


def _local_chunks(folder: Path, size: int) -> Iterator[Row]:
    tiles = list(product(spans(size, 1024), spans(size, 2048)))
    for name, layout in LAYOUTS.items():
        path = write_kernel(folder / "kernel", size, **layout)
        ours = _read_tiles(partial(read_reused, distmmf.open_matrix(path, missing=())), tiles)
        theirs = _read_tiles(partial(_through_zarr, zarr.open_array(path)), tiles)
        yield Row(f"Local chunks, {name}", ours, "Zarr's own pipeline", theirs)


def _marker_search(folder: Path, size: int) -> Row:
    factorize = partial(distmmf.factorize, write_kernel(folder / "kernel", size))
    turns = [[timed(partial(factorize, missing=missing))[0] for missing in (None, ())] for _ in range(4)]
    searched, plain = np.min(turns, axis=0)
    return Row("factorize, with the search for gap markers", searched, "missing=()", plain)


def _libraries(folder: Path) -> Iterator[Row]:
    """One pass in the blocks of a job, where we read the values although a library could."""
    rng = np.random.default_rng(0)
    for case, peer, blocks, (ours, theirs) in (
        ("Genotypes, in strips of samples", "bed-reader", spans(4000, 256), _genotypes(folder, rng)),
        ("Hi-C contacts, in strips of rows", "cooler", [slice(None)], _contacts(folder, rng)),
        ("Classic NetCDF, in strips of times", "netCDF4", spans(2000, 200), _classic(folder, rng)),
    ):
        seconds = [timed(partial(_one_pass, read, blocks), repeats=3)[0] for read in (ours, theirs)]
        yield Row(case, seconds[0], peer, seconds[1])


def _one_pass(read: Reader, blocks: list[slice]) -> None:
    for rows in blocks:
        read(rows)


def _genotypes(folder: Path, rng: np.random.Generator) -> tuple[Reader, Reader]:
    bed_reader.to_bed(path := folder / "cohort.bed", rng.integers(0, 3, (4000, 16_000), dtype=np.int8))
    source, file = distmmf.open_table(path, missing=()), bed_reader.open_bed(path, num_threads=1)
    return lambda rows: source.read(rows, slice(None)), lambda rows: file.read(np.s_[rows, :], "float64", "C")


def _contacts(folder: Path, rng: np.random.Generator) -> tuple[Reader, Reader]:
    """Both give whole rows, in eight strips. A job mirrors the triangle through scratch first, which is timed."""
    size, starts = 60_000, 1000 * np.arange(60_000)
    first = rng.integers(0, size, 10**7)
    second = np.minimum(size - 1, first + 40 * rng.pareto(0.7, len(first))).astype(int)
    first, second = np.divmod(np.unique(first * size + second), size)
    bins = pd.DataFrame({"chrom": "chr1", "start": starts, "end": starts + 1000})
    pixels = pd.DataFrame({"bin1_id": first, "bin2_id": second, "count": rng.integers(1, 9, len(first))})
    cooler.create_cooler(path := str(folder / "contacts.cool"), bins, pixels, ordered=True)
    source, strips = distmmf.open_matrix(path, missing=()), spans(size, size // 8)
    matrix = cooler.Cooler(path).matrix(balance=False, sparse=True)
    return (
        lambda _: run_job(lambda job: _one_pass(source.prepare(job).read_sparse, strips), input_bytes=0),
        lambda _: _one_pass(lambda rows: matrix[rows, :].tocsr(), strips),
    )


def _classic(folder: Path, rng: np.random.Generator) -> tuple[Reader, Reader]:
    cube = xr.DataArray(rng.random((2000, 100, 100), np.float32), {"t": range(2000)}, ("t", "y", "x"), "v")
    cube.to_netcdf(path := folder / "cube.nc", format="NETCDF3_64BIT", unlimited_dims=["t"])
    source, variable = distmmf.open_table(path, missing=()), netCDF4.Dataset(path)["v"]
    return lambda rows: source.read(rows, slice(None)), variable.__getitem__


def _through_zarr(array: zarr.Array, rows: slice, columns: slice) -> np.ndarray:
    return array[rows, columns]


def _read_tiles(read: Callable[[slice, slice], np.ndarray], tiles: list[tuple[slice, slice]]) -> float:
    with ThreadPoolExecutor(2) as pool:
        return timed(lambda: list(pool.map(lambda tile: read(*tile).size, tiles)), repeats=3)[0]


class _SlowHandler(SimpleHTTPRequestHandler):
    """Serves files and their ranges, each after 20 ms."""

    def do_GET(self) -> None:
        time.sleep(0.02)
        if not (wanted := self.headers["Range"]):
            super().do_GET()
            return
        first, last = wanted.removeprefix("bytes=").split("-")
        content = Path(self.translate_path(self.path)).read_bytes()
        part = content[int(first) : int(last) + 1] if first else content[-int(last) :]
        self.send_response(206)
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        self.wfile.write(part)

    def log_message(self, *arguments: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


def _remote_shard(folder: Path) -> Row:
    write_kernel(folder / "shard.zarr", 1024, compressors="auto", chunks=(64, 64), shards=(1024, 1024))
    tile = slice(0, 1024), slice(0, 256)
    with (
        _Server(("127.0.0.1", 0), partial(_SlowHandler, directory=folder)) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(server.serve_forever)
        try:
            url = f"http://127.0.0.1:{server.server_port}/shard.zarr"
            source, array = distmmf.open_matrix(url), zarr.open_array(url, mode="r")
            ours, theirs = timed(lambda: source.read(*tile), 2)[0], timed(lambda: array[tile], 2)[0]
        finally:
            server.shutdown()
    return Row("64 chunks of a shard, 20 ms away", ours, "Zarr's own pipeline", theirs)
