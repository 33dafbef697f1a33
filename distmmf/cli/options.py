"""Options that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any

import click


@dataclass(frozen=True)
class ClusterOptions:
    """Where a command's tasks run."""

    workers: int | None = None
    memory_limit: str | None = None
    scheduler: str | None = None
    scratch: str | None = None
    timeout: int | None = None


def cluster_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the cluster's options, and hand them to the command as `options: ClusterOptions`."""

    @click.option(
        "--workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Worker processes to start here.  [default: one a core; none for a small input]",
    )
    @click.option("--memory-limit", metavar="SIZE", help="Memory for each worker, such as 4GB.")
    @click.option(
        "--scheduler", metavar="ADDRESS", help="Join this Dask scheduler instead of starting workers."
    )
    @click.option(
        "--scratch",
        metavar="FOLDER",
        help="A folder or URL that all workers see.  [default: inside the output]",
    )
    @click.option(
        "--timeout",
        type=click.IntRange(min=1),
        metavar="SECONDS",
        help="Give up after this long without a working worker.  [default: 600]",
    )
    @wraps(command)
    def with_options(**arguments: Any) -> Any:
        options = ClusterOptions(
            **{field.name: arguments.pop(field.name) for field in fields(ClusterOptions)}
        )
        return command(options=options, **arguments)

    return with_options


def symmetrize_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --symmetrize and --symmetrize-by, and hand the command their joint meaning as `symmetrize`."""

    @click.option(
        "--symmetrize", is_flag=True, help="Mirror the one filled triangle, or else average the two."
    )
    @click.option(
        "--symmetrize-by",
        type=click.Choice(["lower", "upper", "average"]),
        help="Mirror this triangle, or average the two, whatever they hold.",
    )
    @wraps(command)
    def with_options(symmetrize: bool, symmetrize_by: str | None, **arguments: Any) -> Any:
        return command(symmetrize=symmetrize_by or symmetrize, **arguments)

    return with_options


output_options = click.option(
    "--overwrite", is_flag=True, help="Replace an existing result, once the new one is complete."
)
max_error_option = click.option(
    "--max-error",
    type=click.FloatRange(min=0),
    metavar="E",
    help="Fail, and store nothing, if the relative error is above this.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the summary as one JSON object.")
