"""Writes docs/reference.md from the code: `python tests/support/make_reference.py`."""

import inspect

from manual import ROOT, commands
from treadle import Run, Train
from treadle.config import registry
from treadle_tools.description import describe, settings_of

FILE = ROOT / "docs/reference.md"
SLOTS = {
    "dataset": "data=NAME",
    "filter": "+data.filters.KEY=NAME",
    "adapter": "model.adapter=NAME",
    "stage": "run.stages=prepare,train,NAME",
    "callback": "+callbacks.KEY=NAME",
    "recipe": "treadle train NAME",
}

INTRODUCTION = """# Reference

<!-- Generated from the code by `python tests/support/make_reference.py`. -->

Every command, key and built-in plugin. `treadle plugins show NAME` prints the same for any
installed plugin. A run resumes across a change to a setting marked †, or to any setting of its
strategy, launcher or callbacks. Changing another setting makes a new run.
"""


def page():
    titles = {kind: registry.group_of(kind).split(".")[1].title() for kind in registry.KINDS}
    del titles["command"]
    contents = (f"[{t}](#{t.lower()})" for t in ("Commands", "Keys", *titles.values()))
    parts = [INTRODUCTION.rstrip(), " · ".join(contents), "## Commands"]
    for name, command in list(commands().items())[1:]:
        parts += _command(name, command)
    parts.append("## Keys")
    for name, record in (("train", Train), ("run", Run)):
        parts += [f"### `{name}`", inspect.getdoc(record), _table(settings_of(record), f"{name}.")]
    for kind, title in titles.items():
        parts += [f"## {title}", f"Choose one with `{SLOTS.get(kind, f'{kind}=NAME')}`."]
        for plugin in registry.of_package("treadle"):
            if plugin.kind == kind:
                parts += _plugin(describe(plugin))
    return "\n\n".join(filter(None, parts)) + "\n"


def _command(name, command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    words = [
        p.metavar or (p.name.upper() if p.required else f"[{p.name.upper()}]") for p in arguments
    ]
    rows = []
    for option in command.params:
        if option.param_type_name == "option" and not option.hidden:
            default = (
                option.show_default if isinstance(option.show_default, str) else option.default
            )
            shown = "required" if option.required else "" if default in (None, False) else default
            shown = "0" if default == 0 and default is not False else shown
            spelled = ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
            rows.append(_row(spelled, shown, option.help or ""))
    table = "\n".join(["| Option | Default | |", "|---|---|---|", *rows]) if rows else ""
    return [f"### `{' '.join([name, *words])}`", inspect.cleandoc(command.help or ""), table]


def _plugin(description):
    module, _, name = description.target.partition(":")
    module = module if description.kind == "recipe" else module.rpartition(".")[0]
    return [
        f"### `{description.name}`",
        description.doc,
        f"`from {module} import {name}`" if description.kind != "stage" else "",
        _table(description.settings),
    ]


def _table(settings, prefix=""):
    rows = [
        _row(f"`{prefix}{s.name}`{' †' * s.operational}", s.type, f"`{s.spelled_default}`", s.doc)
        for s in settings
    ]
    return "\n".join(["| Setting | Type | Default | |", "|---|---|---|---|", *rows]) if rows else ""


def _row(*cells):
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    FILE.write_text(page())
