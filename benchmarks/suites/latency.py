"""The main job with its input, scratch and output on S3, behind a proxy that adds 20 ms to each request."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import click

import distmmf
from benchmarks.delaying_proxy import delaying_proxy
from benchmarks.harness import Row, timed
from benchmarks.inputs import write_kernel
from distmmf.mmf.engine.options import Options
from distmmf.mmf.factorize import plan_factorization
from distmmf.runtime.cluster import local_cluster
from distmmf.sources import open_matrix
from tests.operations.s3_server import s3_server

DELAY = 0.02


def run(folder: Path, large: bool) -> Iterator[Row]:
    if not shutil.which("weed"):
        click.echo("Skipped: SeaweedFS's `weed` is not on the PATH.", err=True)
        return
    size = 16384 if large else 8192
    matrix = write_kernel(folder / "matrix", size)
    plan = plan_factorization(open_matrix(matrix), Options(core_size=256), 10**9)
    (folder / "s3").mkdir()
    with (
        s3_server(folder / "s3") as s3,
        delaying_proxy(urlsplit(s3.env["AWS_ENDPOINT_URL"]).port or 0) as proxy,
    ):
        s3.upload(matrix, "bucket/matrix")
        endpoints = dict.fromkeys(
            ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), f"http://127.0.0.1:{proxy.port}"
        )
        with patch.dict(os.environ, s3.env | endpoints), local_cluster(2, None) as client:
            factorize = partial(distmmf.factorize, "s3://bucket/matrix", core_size=256, client=client)
            factorize("s3://bucket/warm-up")
            near, _ = timed(partial(factorize, "s3://bucket/near"))
            proxy.delay.value, proxy.requests.value = DELAY, 0
            far, _ = timed(partial(factorize, "s3://bucket/far"))
        planned = f"{plan.chunk_reads:,} of chunks and {plan.scratch_requests:,} of scratch"
        note = f"{proxy.requests.value:,} requests; planned were {planned}"
    yield Row(f"{size:,} rows, two workers, {1000 * DELAY:g} ms a request", far, "no delay", near, note)
