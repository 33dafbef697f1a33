"""The options that decide a graph."""

from collections.abc import Callable
from typing import Any

import click

from distmmf.cli.options import symmetrize_options
from distmmf.mmf.engine.options import DEFAULT_CORE_SIZE, DEFAULT_ORDER, LARGEST_ORDER

_OPTIONS: list[Callable[..., Any]] = [
    click.option(
        "--order",
        type=int,
        default=DEFAULT_ORDER,
        show_default=True,
        metavar="K",
        help=f"The most rows that one level rotates, from 2 to {LARGEST_ORDER}.",
    ),
    click.option(
        "--core-size",
        type=int,
        metavar="N",
        help=f"Rows never retired.  [default: {DEFAULT_CORE_SIZE}, or a quarter of a small matrix]",
    ),
    click.option(
        "--tolerance",
        type=float,
        metavar="E",
        help="Instead, retire rows while the relative error is within E.",
    ),
    click.option(
        "--initial-size", type=int, metavar="N", help="Rows in the random block that is factorized first."
    ),
    click.option(
        "--refine", type=int, default=0, metavar="N", help="Sweeps that refit the rotations afterwards."
    ),
    click.option(
        "--seed", type=int, default=0, metavar="S", help="Chooses the random block and the sketches."
    ),
    symmetrize_options,
]


def mmf_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the fields of the engine's `Options`, under their own names."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
