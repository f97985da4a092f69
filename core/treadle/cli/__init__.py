"""The `treadle` command. Command modules import what is slow only inside their functions."""

import os
import sys
from collections.abc import Sequence

import typer

from treadle.cli import cluster, models, plugins, runs, sweep, training
from treadle.console import log, show_messages
from treadle.errors import TreadleError

app = typer.Typer(
    help="Pretrain and continue to pretrain language models from recipes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (training, sweep, models, runs, cluster, plugins):
    app.add_typer(module.app)


@app.callback(invoke_without_command=True)
def _options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    if version:
        import importlib.metadata

        print(f"treadle {importlib.metadata.version('treadle')}")
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> None:
    show_messages()
    try:
        app(arguments, prog_name="treadle")
    except TreadleError as error:
        log.error(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        if os.environ.get("TREADLE_TRACEBACK"):
            raise
        log.error(str(error))
        sys.exit(1)
