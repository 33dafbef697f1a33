"""Where the commands that answer about the true matrix run, and where they keep their checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from distmmf.cli.options import ClusterOptions
from distmmf.cli.session import SMALL_INPUT_BYTES, cluster

if TYPE_CHECKING:
    from distmmf.sources import Source


@contextmanager
def answering(
    options: ClusterOptions, source: Source, out: str | None, settings: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yields the library's keyword arguments: the cluster's, and those settings that were given.

    A large job keeps its checkpoints beside `out`, so that the same command resumes it.
    """
    from distmmf.store.folder import open_folder

    # A product reads only the factor of a matrix that has one, and nothing of one that is an operator.
    read_bytes = 0 if source.operator is not None else min(source.nbytes, (source.factor() or source).nbytes)
    if read_bytes > SMALL_INPUT_BYTES and options.scratch is None and out is not None:
        beside = open_folder(out).url.replace("\\", "/").rpartition("/")[0]
        options = replace(options, scratch=beside or "/")
    with cluster(options, read_bytes) as job_options:
        yield job_options | {name: value for name, value in settings.items() if value is not None}
