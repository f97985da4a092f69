"""The `treadle` command: finds the command that is asked for, and imports only that one."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

from treadle.config import registry
from treadle.console import log, show_messages
from treadle.errors import Refused, TreadleError
from treadle.redaction import is_url


def main(arguments: Sequence[str] | None = None) -> None:
    show_messages()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        chosen = next((word for word in arguments if not word.startswith("-")), None)
        application(chosen)(arguments, prog_name="treadle")
    except TreadleError as error:
        log.error(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        if os.environ.get("TREADLE_TRACEBACK"):
            raise
        log.error(str(error))
        sys.exit(1)


class _WholeSummaries(TyperGroup):
    """Wraps each command's first paragraph in the list, where typer would cut it short."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if (command := super().get_command(ctx, cmd_name)) and command.help:
            command.short_help = command.help.partition("\n\n")[0]
        return command


def application(chosen: str | None = None) -> typer.Typer:
    """An application with the `chosen` command, or without a choice, one that lists them all."""
    app = typer.Typer(
        help="Take a language model from a corpus to something that you can ship.",
        epilog="To see it work: treadle train quickstart",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        # Importing rich would take half of the time that the list needs.
        rich_markup_mode=None if chosen is None else "rich",
        cls=_WholeSummaries,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_options)
    if chosen is not None:
        plugin = registry.find("command", chosen)
        add_command(app, chosen, plugin.load(), f"The command {plugin.qualified_name}")
        _refuse_urls_as_paths(app)
        return app
    for plugin in registry.plugins("command"):
        name = registry.shortest_name(plugin)
        if plugin.is_built_in:
            add_command(app, name, plugin.load(), name)
        else:  # Listed but not imported, so that it can neither slow nor break the list.
            app.command(name, help=f"From the package {plugin.package}.")(lambda: None)
    return app


def add_command(app: typer.Typer, name: str, target: Any, label: str) -> None:
    """`target` is a function that typer can read, or a `typer.Typer`."""
    if not isinstance(target, typer.Typer):
        if not callable(target):
            raise Refused(f"{label} is neither a function nor a typer.Typer.")
        app.command(name)(target)
    elif len(target.registered_commands) == 1 and not (
        target.registered_callback or target.registered_groups
    ):
        # By itself typer runs such an application without a subcommand, and so do we.
        [only] = target.registered_commands
        only.name = name
        app.registered_commands.append(only)
    else:
        app.add_typer(target, name=name)


def _refuse_urls_as_paths(app: typer.Typer) -> None:
    """In every command, a plugin's too. As a `Path`, s3://b is the folder b in a folder `s3:`."""

    def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(**given: Any) -> Any:
            for name, value in given.items():
                for path in value if isinstance(value, list) else [value]:
                    first = path.parts[0] if isinstance(path, Path) and path.parts else ""
                    if is_url(f"{first}//"):
                        raise Refused(f"{name.upper()} must be a local path, not a {first}// URL.")
            return function(**given)

        return run

    for command in app.registered_commands:
        command.callback = command.callback and guarded(command.callback)
    for group in app.registered_groups:
        if group.typer_instance:
            _refuse_urls_as_paths(group.typer_instance)


def _options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    if version:
        import importlib.metadata

        print(f"treadle {importlib.metadata.version('treadle')}")
        raise typer.Exit
