"""What a command does before its work and after it."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from distmmf.cli.options import ClusterOptions

_STARTED = time.perf_counter()
SMALL_INPUT_BYTES = 512 << 20


@contextmanager
def cluster(options: ClusterOptions, input_bytes: int) -> Iterator[dict[str, Any]]:
    """Start or join a cluster, unless the input is small. Yields keyword arguments for the library."""
    from distmmf.runtime import parse_bytes
    from distmmf.runtime.progress import log

    limit = None if options.memory_limit is None else parse_bytes(options.memory_limit)
    if options.scheduler and options.workers:
        log.warning("--workers has no effect with --scheduler, whose own workers do the work")
    with ExitStack() as stack:
        client = None
        if options.scheduler or options.workers or input_bytes > SMALL_INPUT_BYTES:
            import dask.config

            from distmmf.runtime.cluster import joined_cluster, local_cluster

            if options.timeout:
                stack.enter_context(dask.config.set({"distmmf.timeout": options.timeout}))
            client = stack.enter_context(
                joined_cluster(options.scheduler)
                if options.scheduler
                else local_cluster(options.workers, limit)
            )
        yield {"client": client, "memory_limit": limit, "scratch": options.scratch}


def report(summary: dict[str, Any], text: object, as_json: bool) -> None:
    """Print the outcome on standard output: `text` (a string or a rich renderable), or `summary` as JSON."""
    if as_json:
        from distmmf.cli.display import timings
        from distmmf.runtime.provenance import provenance
        from distmmf.store.contents import to_json

        run = {"timings": {**timings, "total": time.perf_counter() - _STARTED}, "provenance": provenance()}
        # JSON has no NaN or infinity.
        strict = json.loads(
            to_json(summary | {key: run[key] for key in run if key not in summary}),
            parse_constant=lambda _: None,
        )
        click.echo(json.dumps(strict))
    elif isinstance(text, str):
        click.echo(text)
    else:
        from rich.console import Console

        Console(markup=False, highlight=False, emoji=False).print(text)
