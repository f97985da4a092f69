"""Checks of a command."""

import contextlib
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import typer

from treadle.cli import add_command
from treadle.config import registry
from treadle_tools.conformance.bench import SECONDS, Bench
from treadle_tools.conformance.report import Doubt, Fault, Skip

_NAME = "trial"
_SLOW_IMPORTS = """
import importlib, sys
importlib.import_module(sys.argv[1])
print(*sorted({"torch", "transformers", "lightning"} & sys.modules.keys()))
"""


def prints_its_help(bench: Bench) -> None:
    if status := _invoke(bench, ["--help"]):
        raise Fault(f"--help ended with status {status}.")


def says_what_it_does(bench: Bench) -> None:
    group: Any = typer.main.get_command(_application(bench))
    if not group.commands[_NAME].help:
        raise Doubt("it has no docstring, so its help is empty.")


def keeps_its_name(bench: Bench) -> None:
    plugin = _plugin(bench)
    if registry.shortest_name(plugin) != plugin.name:
        raise Doubt(
            f"another package has this name, so users must type `treadle {plugin.qualified_name}`."
        )


def starts_quickly(bench: Bench) -> None:
    command = [sys.executable, "-c", _SLOW_IMPORTS, _plugin(bench).entry_point.module]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS, check=False)
    if ended.returncode:
        raise Fault(f"a new process can't import it:\n{ended.stderr}")
    if slow := ended.stdout.split():
        raise Doubt(
            f"its module imports {' and '.join(slow)}, so even its help takes seconds. Import "
            "that inside the function."
        )


def runs(bench: Bench) -> None:
    if (given := bench.trial.arguments) is None:
        raise Skip("no Trial gives it arguments.")
    arguments = [str(bench.straight().path) if word == "RUN" else word for word in given]
    with contextlib.chdir(bench.folder):
        if status := _invoke(bench, arguments):
            raise Fault(f"with {' '.join(given) or 'no arguments'}, it ended with status {status}.")


def _plugin(bench: Bench) -> registry.Plugin:
    if (plugin := registry.plugin_of(bench.target, "command")) is None:
        raise Skip("no entry point names it.")
    return plugin


def _application(bench: Bench) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback()(lambda: None)  # Or typer would take a lone command for the whole program.
    add_command(app, _NAME, bench.target, "Its entry point")
    return app


def _invoke(bench: Bench, arguments: Sequence[str]) -> object:
    """The exit status."""
    try:
        _application(bench)([_NAME, *arguments], prog_name="treadle")
    except SystemExit as leaving:
        return leaving.code
    return 0


CHECKS = (prints_its_help, says_what_it_does, keeps_its_name, starts_quickly, runs)
