"""The SOURCE argument, and the options that say how to read it."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any

import click

import distmmf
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


def _option(name: str, metavar: str | None, meaning: str, **more: Any) -> Command:
    """Its value is None unless it is typed, also where it is a pair of flags."""
    return click.option(
        *name.split(), metavar=metavar, help=meaning, **({"default": None} if "/" in name else more)
    )


def _choice(name: str, choices: str, meaning: str) -> Command:
    return click.option(name, type=click.Choice(choices.split()), help=meaning)


_ROWS = _option("--rows", "N", "The table's length, where more follows it.", type=click.IntRange(min=1))
_MANY_SOURCES = click.argument("source", nargs=-1, metavar="SOURCE...", callback=_one_or_many)
_MISSING = "A number or word that marks gaps; invalid, for all outside a valid range; or none, for no other."
_READING = [
    _option("--format", "NAME", "The kind of file where it does not tell, such as edges or condensed."),
    _option("--variable", "NAME", "The array in a file that has several; an edge list's weights."),
    _option("--sample-dim", "NAME", "The dimension of a grid's samples.  [default: its first]"),
    _option("--sheet", "NAME", "The sheet of a workbook, by name or from 0."),
    _option("--header/--no-header", None, "Whether the first row names the columns."),
    _option("--totals/--no-totals", None, "Whether the last row holds totals to leave out."),
    _option("--index-column", "NAME", "The column of row labels, or none.", callback=_column),
    _option("--drop", "NAME", "A column to leave out, by name or from 0.", multiple=True),
    _option("--skip-rows", "N", "Lines to pass over at the top.", type=click.IntRange(min=0)),
    _option(
        "--skip-line skip_lines", "N", "A line to leave out, from 1, or none.", multiple=True, callback=_lines
    ),
    _ROWS,
    _option("--delimiter", "CHAR", "What separates fields: a character, tab or space."),
    _choice("--decimal", ". ,", "The decimal mark."),
    _option("--encoding", "NAME", "The encoding of a text.  [default: utf-8]"),
    _option("--missing", "VALUE", _MISSING, multiple=True, callback=_markers),
    _option("--nodes", "A B", "The columns of an edge list's nodes.", nargs=2),
    _option("--bipartite/--no-bipartite", None, "Whether those number two kinds of node."),
    _option("--ignore-case/--no-ignore-case", None, "Whether Ana and ANA are one node."),
    _option("--diagonal/--no-diagonal", None, "Whether a triangle includes the diagonal."),
    _choice("--overlap", "first last keep", "Which file gives a row that several have."),
    _option("--transpose", None, "Exchange rows and columns.", is_flag=True),
    _option("--labels", "FILE", "Labels for the rows, one to a line."),
    _option("--allow-absent", None, "Accept chunks that may never have been written.", is_flag=True),
]
_DERIVING = [
    _option(
        "--as derived",
        "MATRIX",
        f"Derive from SOURCE its {', '.join(_DERIVED)}.",
        type=click.Choice(_DERIVED),
    ),
    _choice("--gaps", "refuse pairwise mean", "What to do with gaps in a covariance or correlation."),
    _choice("--undefined", "refuse zero", "What to do where --gaps pairwise gives no value."),
    _option("--steps", "N", "The number of steps of a diffusion.  [default: 16]", type=int),
    _option("--new-points", "TABLE", "A kernel's rows, where they are not SOURCE's points."),
    _option("--ddof", "N", "Divide a covariance by the samples less N.  [default: 1]", type=int),
    _choice("--constant", "refuse zero", "What to do with constant columns in a correlation."),
    _choice("--kernel", "rbf matern cosine linear", "The kind of kernel.  [default: rbf]"),
    _option("--length-scale", "L", "A kernel's length scale.  [default: the median distance]", type=float),
    _option("--nu", "NU", "Matérn's smoothness: 0.5, 1.5 or 2.5.  [default: 1.5]", type=float),
    _choice("--dtype", "float32 float64", "A kernel's precision.  [default: that of the points]"),
]


def source_options(command: Command) -> Command:
    """Add SOURCE and its options, and hand the command the opened matrix as `source`."""
    return _opening(command, click.argument("source"), "open_matrix")


def table_options(command: Command) -> Command:
    """The same for a table, which may be several files."""
    return _opening(command, _MANY_SOURCES, "open_table")


def any_source_options(command: Command) -> Command:
    """The same for a matrix or a table."""
    return _opening(command, _MANY_SOURCES, "open_any")


def source_or_shape_options(command: Command) -> Command:
    """The same with SOURCE optional; without it the command gets `source=None`."""
    return _opening(command, click.argument("source", required=False), "open_any")


def optional_source_options(command: Command) -> Command:
    """`source_options` with --source in place of the argument; without it the command gets `source=None`."""
    return _opening(
        command, _option("--source", "SOURCE", "The input that the result was made from."), "open_matrix"
    )


def unopened_source_options(command: Command) -> Command:
    """`source_options` with SOURCE optional and left unopened. The command also gets `derivation` and `given`."""

    @wraps(command)
    def with_options(derived: str | None, **arguments: Any) -> Any:
        given = _take_options(arguments, derived, is_derived=True, check=derived is not None)
        return command(derivation=derived and derived.removeprefix("normalized-"), given=given, **arguments)

    # There, --rows names the file of the new rows.
    options = [option for option in _READING if option is not _ROWS]
    return _decorated(with_options, [click.argument("source", required=False), *options, *_DERIVING])


def _opening(command: Command, parameter: Command, opener: str) -> Command:
    @wraps(command)
    def with_source(source: str | list[str] | None, derived: str | None = None, **arguments: Any) -> Any:
        from distmmf import sources

        if isinstance(source, list):
            _require_separate_out(source, Path(arguments["out"]))
        given = _take_options(arguments, derived, is_derived=opener != "open_table")
        if arguments.get("append"):
            from distmmf.ppca.append import lasting_options

            given = lasting_options(arguments["out"], source) | given
        # A plot of latent points is the one use of an optional source that wants a table.
        plain = "open_table" if arguments.get("kind") == "latent" else opener
        function = getattr(sources, derived.removeprefix("normalized-") if derived else plain)
        return command(source=None if source is None else _open(function, source, given), **arguments)

    return _decorated(with_source, [parameter, *_READING, *([] if opener == "open_table" else _DERIVING)])


def _open(function: Callable[..., Any], source: Any, given: dict[str, Any]) -> Any:
    """A compressed matrix is decoded first, which the readers cannot do."""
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
