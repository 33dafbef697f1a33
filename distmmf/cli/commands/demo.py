"""`distmmf demo`."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click

import distmmf
from distmmf.cli.options import ClusterOptions, cluster_options, json_option
from distmmf.cli.session import cluster, report


@click.command()
@click.option(
    "--size", type=click.IntRange(min=1), default=8192, show_default=True, help="The matrix's rows."
)
@json_option
@cluster_options
def demo(size: int, options: ClusterOptions, as_json: bool) -> None:
    """Make a Zarr matrix, factorize it on a local cluster, and check the result against it."""
    import numpy as np

    from distmmf.gallery import spatial_kernel
    from distmmf.mmf.engine.compiling import compile_search_ahead
    from distmmf.sources.protocol import spans

    compile_search_ahead()
    kernel = spatial_kernel(size)
    options = options if options.scheduler else replace(options, workers=options.workers or 2)
    with TemporaryDirectory(dir=options.scratch) as folder, cluster(options, kernel.nbytes) as running:
        source = Path(folder, "kernel.zarr")
        distmmf.convert(kernel, source, **running)
        result = distmmf.factorize(source, Path(folder, "kernel.mmf"), core_size=min(256, size), **running)

    probes = np.random.default_rng(0).standard_normal((size, 32), np.float32)
    truth = np.concatenate([kernel.read(rows, slice(None)) @ probes for rows in spans(size, 512)])
    probed = float(np.linalg.norm(truth - result @ probes) / np.sqrt(probes.shape[1]) / result.norm)
    text = (
        f"The kernel exp(−distance / 0.1) of {size:,} random points, stored in Zarr:\n{result}\n"
        f"  by random probes {probed:.3g}\n\nNext: distmmf factorize YOUR_MATRIX result.mmf"
    )
    report({**result.info, **result.summary(), "probed_error": probed}, text, as_json)
