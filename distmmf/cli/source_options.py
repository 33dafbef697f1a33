"""The SOURCE argument, and the options that say how to read it."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any

import click

from distmmf.errors import CompressedStoreError

Command = Callable[..., Any]

_DERIVED = ("covariance", "correlation", "kernel", "laplacian", "normalized-laplacian", "diffusion")
_APPLIES_TO = {
    "gaps": ("covariance", "correlation"),
    "ddof": ("covariance",),
    "undefined": ("covariance", "correlation"),
    "constant": ("correlation",),
    "steps": ("diffusion",),
    **dict.fromkeys(("kernel", "length_scale", "nu", "dtype", "new_points"), ("kernel",)),
}


def _markers(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[Any] | None:
    return [] if values == ("none",) else list(map(_number_or_word, values)) or None


def _number_or_word(value: str) -> float | str:
    try:
        return float(value)
    except ValueError:
        return value


def _column(_context: click.Context, _option: click.Parameter, value: str | None) -> str | bool | None:
    return False if value == "none" else value


def _lines(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[int] | None:
    try:
        return [int(value) for value in values if value != "none"] if values else None
    except ValueError:
        raise click.BadParameter("give the number of a line, or none") from None


def _one_or_many(
    context: click.Context, _option: click.Parameter, values: tuple[str, ...]
) -> str | list[str]:
    if not values and not context.resilient_parsing:
        raise click.UsageError("give SOURCE and then OUT")
    return values[0] if len(values) == 1 else list(values)


_ROWS = click.option(
    "--rows", type=click.IntRange(min=1), metavar="N", help="The table's length, where more follows it."
)
_MANY_SOURCES = click.argument("source", nargs=-1, metavar="SOURCE...", callback=_one_or_many)
_FILE_OPTIONS = [
    click.argument("source"),
    click.option(
        "--format",
        metavar="NAME",
        help="The kind of file where it does not tell, such as edges or condensed.",
    ),
    click.option(
        "--variable",
        metavar="NAME",
        help="The array in a file that has several; an edge list's weights.",
    ),
    click.option(
        "--sample-dim", metavar="NAME", help="The dimension of a grid's samples.  [default: its first]"
    ),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook, by name or from 0."),
    click.option("--header/--no-header", default=None, help="Whether the first row names the columns."),
    click.option(
        "--totals/--no-totals", default=None, help="Whether the last row holds totals to leave out."
    ),
    click.option(
        "--index-column", metavar="NAME", callback=_column, help="The column of row labels, or none."
    ),
    click.option("--drop", metavar="NAME", multiple=True, help="A column to leave out, by name or from 0."),
    click.option(
        "--skip-rows", type=click.IntRange(min=0), metavar="N", help="Lines to pass over at the top."
    ),
    click.option(
        "--skip-line",
        "skip_lines",
        metavar="N",
        multiple=True,
        callback=_lines,
        help="A line to leave out, from 1, or none.",
    ),
    _ROWS,
    click.option("--delimiter", metavar="CHAR", help="What separates fields: a character, tab or space."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--encoding", metavar="NAME", help="The encoding of a text.  [default: utf-8]"),
    click.option(
        "--missing",
        metavar="VALUE",
        multiple=True,
        callback=_markers,
        help="A number or word that marks gaps; invalid, for all outside a valid range; or none, for no other.",
    ),
    click.option("--nodes", nargs=2, metavar="A B", help="The columns of an edge list's nodes."),
    click.option("--bipartite/--no-bipartite", default=None, help="Whether those number two kinds of node."),
    click.option("--ignore-case/--no-ignore-case", default=None, help="Whether Ana and ANA are one node."),
    click.option("--diagonal/--no-diagonal", default=None, help="Whether a triangle includes the diagonal."),
    click.option(
        "--overlap",
        type=click.Choice(["first", "last", "keep"]),
        help="Which file gives a row that several have.",
    ),
    click.option("--transpose", is_flag=True, help="Exchange rows and columns."),
    click.option("--labels", metavar="FILE", help="Labels for the rows, one to a line."),
    click.option("--allow-absent", is_flag=True, help="Accept chunks that may never have been written."),
]
_DERIVED_OPTIONS = [
    click.option(
        "--as",
        "derived",
        type=click.Choice(_DERIVED),
        metavar="MATRIX",
        help=f"Derive from SOURCE its {', '.join(_DERIVED)}.",
    ),
    click.option(
        "--gaps",
        type=click.Choice(["refuse", "pairwise", "mean"]),
        help="Gaps in a covariance or correlation.",
    ),
    click.option(
        "--undefined",
        type=click.Choice(["refuse", "zero"]),
        help="Pairs of columns for which --gaps pairwise gives no value.",
    ),
    click.option("--steps", type=int, metavar="N", help="A diffusion's.  [default: 16]"),
    click.option(
        "--new-points", metavar="TABLE", help="A kernel's rows, where they are not SOURCE's points."
    ),
    click.option(
        "--ddof", type=int, metavar="N", help="Divide a covariance by the samples less N.  [default: 1]"
    ),
    click.option(
        "--constant", type=click.Choice(["refuse", "zero"]), help="Constant columns in a correlation."
    ),
    click.option("--kernel", type=click.Choice(["rbf", "matern", "cosine", "linear"]), help="[default: rbf]"),
    click.option(
        "--length-scale", type=float, metavar="L", help="A kernel's.  [default: the median distance]"
    ),
    click.option(
        "--nu", type=float, metavar="NU", help="Matérn's smoothness: 0.5, 1.5 or 2.5.  [default: 1.5]"
    ),
    click.option(
        "--dtype", type=click.Choice(["float32", "float64"]), help="A kernel's.  [default: the points']"
    ),
]


def source_options(command: Command) -> Command:
    """Add SOURCE and its options, and hand the command the opened matrix as `source`."""
    return _opening(command, _FILE_OPTIONS + _DERIVED_OPTIONS, "open_matrix")


def table_options(command: Command) -> Command:
    """The same for a table, which may be several files."""
    return _opening(command, [_MANY_SOURCES, *_FILE_OPTIONS[1:]], "open_table")


def any_source_options(command: Command) -> Command:
    """The same for a matrix or a table."""
    return _opening(command, [_MANY_SOURCES, *_FILE_OPTIONS[1:], *_DERIVED_OPTIONS], "open_any")


def source_or_shape_options(command: Command) -> Command:
    """The same with SOURCE optional; without it the command gets `source=None`."""
    decorators = [click.argument("source", required=False), *_FILE_OPTIONS[1:], *_DERIVED_OPTIONS]
    return _opening(command, decorators, "open_any")


def optional_source_options(command: Command) -> Command:
    """`source_options` with --source in place of the argument; without it the command gets `source=None`."""
    option = click.option("--source", metavar="SOURCE", help="The input that the result was made from.")
    return _opening(command, [option, *_FILE_OPTIONS[1:], *_DERIVED_OPTIONS], "open_matrix")


def unopened_source_options(command: Command) -> Command:
    """`source_options` with SOURCE optional and left unopened. The command also gets `derivation` and `given`."""

    @wraps(command)
    def with_options(derived: str | None, **arguments: Any) -> Any:
        given = _take_options(arguments, derived, is_derived=True, check=derived is not None)
        return command(derivation=derived and derived.removeprefix("normalized-"), given=given, **arguments)

    # There, --rows names the file of the new rows.
    options = [option for option in _FILE_OPTIONS[1:] if option is not _ROWS]
    return _decorated(with_options, [click.argument("source", required=False), *options, *_DERIVED_OPTIONS])


def _opening(command: Command, decorators: list[Any], opener: str) -> Command:
    @wraps(command)
    def with_source(source: str | list[str] | None, derived: str | None = None, **arguments: Any) -> Any:
        from distmmf import sources

        if isinstance(source, list):
            _require_separate_out(source, Path(arguments["out"]))
        given = _take_options(arguments, derived, is_derived=opener != "open_table")
        # A plot of latent points is the one use of an optional source that wants a table.
        plain = "open_table" if arguments.get("kind") == "latent" else opener
        function = getattr(sources, derived.removeprefix("normalized-") if derived else plain)
        return command(source=None if source is None else _open(function, source, given), **arguments)

    return _decorated(with_source, decorators)


def _open(function: Callable[..., Any], source: Any, given: dict[str, Any]) -> Any:
    """A compressed matrix is decoded first, which the readers cannot do."""
    import distmmf

    try:
        return function(source, **given)
    except CompressedStoreError:
        return function(distmmf.load(source), **given)


def _require_separate_out(sources: list[str], out: Path) -> None:
    """Where OUT is forgotten after a pattern, the last file that matches takes its place."""
    last = Path(sources[-1])
    if out.is_file() and (out.parent, out.suffix) == (last.parent, last.suffix):
        raise click.UsageError(
            f"{out} looks like one more input; end with an OUT that is new, or lies elsewhere"
        )


def _take_options(
    arguments: dict[str, Any], derived: str | None, is_derived: bool, check: bool = True
) -> dict[str, Any]:
    """Remove the source's options from a command's arguments, and return those that were typed."""
    from distmmf.sources.options import ReadOptions

    defaults = {field.name: field.default for field in fields(ReadOptions)}
    defaults |= dict.fromkeys(_APPLIES_TO if is_derived else ())
    values = {name: arguments.pop(name, None) for name in defaults}
    given = {
        name: value for name, value in values.items() if value is not None and value is not defaults[name]
    }
    for name in given.keys() & _APPLIES_TO.keys():
        if check and derived not in _APPLIES_TO[name]:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --as {' or '.join(_APPLIES_TO[name])}")
    if "kernel" in given:
        given["kind"] = given.pop("kernel")
    if derived and derived.endswith("laplacian"):
        given["normalized"] = derived != "laplacian"
    symmetrize = arguments.get("symmetrize_by") or arguments.get("symmetrize")
    if symmetrize and derived and derived.endswith(("laplacian", "diffusion")):
        given["symmetrize"] = symmetrize
    return given


def _decorated(command: Command, decorators: list[Any]) -> Command:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
