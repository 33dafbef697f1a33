"""`distmmf info`."""

from typing import Any

import click

from distmmf.cli.options import json_option
from distmmf.cli.session import report


def _lines(values: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for key, value in values.items():
        if isinstance(value, dict):
            lines += [f"{indent}{key}", *_lines(value, indent + "  ")]
        else:
            lines.append(f"{indent + key:<27} {f'{value:.6g}' if isinstance(value, float) else value}")
    return lines


@click.command()
@click.argument("store")
@json_option
def info(store: str, as_json: bool) -> None:
    """Describe the result in STORE, and how it was made."""
    from distmmf.store.generations import read_generation

    pointer, contents = read_generation(store)
    summary = {"store": store, "format": pointer.distmmf_format, "group": pointer.current, **contents.attrs}
    stored: dict[str, Any] = {**contents.arrays, **contents.lazy}
    arrays: dict[str, Any] = {
        name: {"dtype": str(values.dtype), "shape": dict(zip(dimensions, values.shape, strict=True))}
        for name, (dimensions, values) in stored.items()
    }
    shapes = {
        name: f"{array['dtype']} ({', '.join(f'{key}: {length}' for key, length in array['shape'].items())})"
        for name, array in arrays.items()
    }
    brief: dict[str, Any] = {"arrays": shapes}
    brief |= {name: len(summary[name]) for name in ("batches", "tables") if name in summary}
    report(summary | {"arrays": arrays}, "\n".join(_lines(summary | brief)), as_json)
