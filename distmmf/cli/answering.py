"""Where the commands that answer about the true matrix run, and where they keep their checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distmmf.cli.options import ClusterOptions
from distmmf.cli.session import SMALL_INPUT_BYTES, cluster

if TYPE_CHECKING:
    from distmmf.sources import Source


@contextmanager
def answering(
    options: ClusterOptions,
    source: Source,
    out: str | None,
    settings: dict[str, Any],
    reads_entries: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yields the library's keyword arguments: the cluster's, and those settings that were given.

    A large job keeps its checkpoints beside `out`, or else in the current folder, so that the same command resumes it.
    """
    read_bytes = source.nbytes
    if not reads_entries:
        # A product reads only the factor of a matrix that has one, and nothing of one that is an operator.
        read_bytes = 0 if source.operator is not None else min(read_bytes, (source.factor() or source).nbytes)
    if read_bytes > SMALL_INPUT_BYTES and options.scratch is None:
        options = replace(options, scratch=_default_scratch(source, out))
    with cluster(options, read_bytes) as job_options:
        yield job_options | {name: value for name, value in settings.items() if value is not None}


def _default_scratch(source: Source, out: str | None) -> str | None:
    from distmmf.store.folder import open_folder

    if out is not None:
        return open_folder(out).url.replace("\\", "/").rpartition("/")[0] or "/"
    here = Path.cwd()
    is_in_the_input = source.origin is not None and here.is_relative_to(source.origin)
    return None if is_in_the_input or not os.access(here, os.W_OK) else str(here)
