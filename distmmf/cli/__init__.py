"""The `distmmf` command."""

from importlib import import_module

import click

from distmmf import __version__
from distmmf.cli.exits import run_to_exit
from distmmf.cli.settings import add_settings

# Command name: the module in `commands` that defines a click command of that name.
COMMANDS = {
    "clusters": "graph",
    "compare": "graph",
    "compress": "compress",
    "convert": "convert",
    "graph": "graph",
    "demo": "demo",
    "eigenpairs": "eigenpairs",
    "factorize": "factorize",
    "info": "info",
    "insert": "insert",
    "logdet": "logdet",
    "multiply": "multiply",
    "plan": "plan",
    "plot": "plot",
    "scores": "scores",
    "solve": "solve",
    "ppca": "ppca",
    "verify": "verify",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in COMMANDS and name not in self.commands:
            for value in vars(import_module(f"{__name__}.commands.{COMMANDS[name]}")).values():
                if isinstance(value, click.Command) and value.name == name:
                    self.add_command(add_settings(value))
        return self.commands.get(name)


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="distmmf")
def cli() -> None:
    """Factorize matrices larger than memory.

    Any option may also come from the environment (DISTMMF_CORE_SIZE=128) or from a TOML file (--config).
    """


def main() -> None:
    """Run the command line, and exit with one of the documented codes."""
    run_to_exit(cli)
