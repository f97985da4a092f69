"""`treadle plugins`, and its `show`, `new` and `test`."""

import dataclasses
import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from treadle.config import registry
from treadle.console import log
from treadle.errors import Refused, did_you_mean
from treadle_tools.commands.arguments import JsonOption, OverridesArgument, print_json

app = typer.Typer()

_KINDS = ", ".join(registry.KINDS)


@app.callback(invoke_without_command=True)
def plugins(context: typer.Context, as_json: JsonOption = False) -> None:
    """List the installed plugins, without importing any; or show, start or test one."""
    if context.invoked_subcommand:
        return
    found = registry.everything()
    columns = ("kind", "name", "package", "version")
    rows = [[getattr(plugin, column) for column in columns] for plugin in found]
    if as_json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
        return
    rows.insert(0, [column.upper() for column in columns])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for plugin in found:
        if (name := registry.shortest_name(plugin)) != plugin.name:
            log.warning(
                f"More than one package has a {plugin.kind} named '{plugin.name}'. For that of "
                f"{plugin.package}, write {name}."
            )
    for stray in registry.strays():
        log.warning(stray)


@app.command()
def show(
    name: Annotated[str, typer.Argument(help="Such as llama, treadle:llama or model/hf.")],
    as_json: JsonOption = False,
) -> None:
    """Print the settings, types, defaults and docs of each plugin with this name."""
    from treadle_tools.description import describe

    descriptions = [describe(plugin) for plugin in registry.search(name)]
    if as_json:
        print_json([dataclasses.asdict(description) for description in descriptions])
    else:
        print(*descriptions, sep="\n\n")


@app.command()
def new(
    name: Annotated[str, typer.Argument(help="The package's name, such as my-model.")],
    kind: Annotated[str, typer.Option(help=f"One of: {_KINDS}.")],
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Where to write it. The default is ./NAME.")
    ] = None,
) -> None:
    """Write an installable package with a working plugin, a recipe and tests."""
    from treadle_tools.scaffold import write_package

    folder = folder or Path(name)
    plugin = write_package(name, kind, folder)
    place = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    steps: tuple[str, ...] = (
        f"pip install -e {place}",
        f"treadle plugins test {name}",
        f"treadle train {plugin}",
    )
    if kind == "command":
        steps = (*steps, f"treadle {plugin} runs/{plugin}-*")
    print(f"Wrote the {kind} '{plugin}' in {folder}. Next:", *steps, sep="\n  ")


@app.command()
def test(
    distribution: Annotated[str, typer.Argument(help="An installed package, as pip names it.")],
    overrides: OverridesArgument = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this plugin, or this kind.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run the conformance kit on a package's plugins, on the CPU. Overrides apply to each."""
    from treadle_tools.conformance.kit import check_plugin, unregistered

    found = registry.of_package(distribution)
    names = {p: {p.name, p.kind, p.qualified_name, f"{p.kind}/{p.name}", p.address} for p in found}
    for word in only or ():
        if not any(word in own for own in names.values()):
            hint = did_you_mean(word, (name for p in found for name in (p.name, p.kind)))
            raise Refused(f"--only: {distribution} has no plugin or kind '{word}'. {hint}")
    reports = []
    for plugin in found:
        if not only or names[plugin] & {*only}:
            log.info(f"Testing the {plugin.kind} {plugin.name}")
            reports.append(check_plugin(plugin.address, overrides or ()))
            if not as_json:
                print(reports[-1], end="\n\n", flush=True)
    for oversight in (*registry.strays(package=distribution), *unregistered(found[0].package)):
        log.warning(oversight)
    counts = Counter(result.outcome for report in reports for result in report.results)
    if as_json:
        print_json([dataclasses.asdict(report) for report in reports])
    else:
        print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    raise typer.Exit(1 if counts["failed"] else 0)
