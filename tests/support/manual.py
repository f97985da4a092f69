"""Reads the manual: its pages, their fenced blocks, and the command line's commands."""

import re
from dataclasses import dataclass
from pathlib import Path

import typer

from treadle.cli import application

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCE = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    title: str | None
    text: str
    line: int


def blocks(page):
    text, found = page.read_text(), []
    for match in _FENCE.finditer(text):
        title = re.search(r'title="([^"]+)"', match[3])
        body = re.sub(rf"(?m)^{match[1]}", "", match[4])
        line = text.count("\n", 0, match.start()) + 1
        found.append(Block(match[2], title and title[1], body, line))
    return found


def prose(page):
    return _FENCE.sub("", page.read_text())


def commands(group=None, prefix="treadle"):
    """Every command by its full name, groups too."""
    group = group or typer.main.get_command(application())
    found = {prefix: group}
    for name, command in getattr(group, "commands", {}).items():
        if not command.hidden:
            found |= commands(command, f"{prefix} {name}")
    return found


def flags(command):
    options = [p for p in command.params if p.param_type_name == "option"]
    return [flag for option in options for flag in (*option.opts, *option.secondary_opts)]
