"""The qlib-film command. Each command imports what it needs, so that --help is instant."""

import atexit
import gc
import sqlite3
import sys

import typer

from qlib_film.cli import analysis, data, experiments, production
from qlib_film.errors import InputError

app = typer.Typer(
    help="BaoStock data, FiLM rankers and RSAP-DFM for Qlib.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for commands in (data, experiments, analysis, production):
    app.add_typer(commands.app)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # Imports allocate millions of long-lived objects, which the collector would traverse repeatedly and at exit.
        gc.set_threshold(200_000, 50, 100)
        atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="qlib-film")
    except (InputError, OSError, sqlite3.OperationalError) as error:
        sys.exit(f"Error: {error}")
