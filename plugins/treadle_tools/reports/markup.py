"""Pieces of HTML that a page's sections share. Text is escaped unless it is a `Markup`."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from treadle_tools.reports.tables import cell_text

_COLOURS = 10


class Markup(str):
    """A table cell that is HTML already."""


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    def row(tag: str, cells: Sequence[Any]) -> str:
        texts = (c if isinstance(c, Markup) else escape(cell_text(c)) for c in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return f'<div class="wide"><table>{row("th", header)}\n{body}</table></div>'


def run_classes(index: int) -> str:
    """The CSS classes by which the page's `index`th run is hidden and coloured."""
    return f"r{index} c{index}" if index < _COLOURS else f"r{index} rest"


def run_name(index: int, name: str) -> Markup:
    """After a dot of the run's colour."""
    return Markup(f'<span class="run {run_classes(index)}">{escape(name)}</span>')


def state(word: str) -> str:
    is_bad = word in ("failed", "diverged", "damaged")
    return Markup(f'<span class="{word}">{word}</span>') if is_bad else word
