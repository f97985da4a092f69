"""Prints a survey and a step's samples. The user's text is quoted, and can't control a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from treadle_tools.inspecting import sections
from treadle_tools.inspecting.sections import Json, Quote
from treadle_tools.reports.tables import print_table, printable

_MOST_SOURCES = 10
_MOST_QUOTES = 2
_MOST_LINES = 5
_PREVIEW_LINES = 12
_WIDTH = 100
_MARGIN = "    | "


def print_survey(found: Json) -> None:
    sources = found["sources"]
    names = sections.notable(sources, _MOST_SOURCES)
    print("Sources (lengths are in tokens)")
    print_table(sections.sizes(sources, names), "  ")
    if len(names) < len(sources):
        _say(
            f"These {len(names)} of the {len(sources):,} sources lead in size, epochs, overlap, "
            "repeats or unknown tokens. --source PATTERN picks others, and -o PAGE and --json "
            "have all."
        )
    if found["phases"]:
        print("\nPhases")
        print_table(sections.phases(found["phases"]), "  ")
    print("\nRepeats and overlap")
    print_table(sections.repeats(sources, names), "  ")
    for sentence in (sections.REPEATS_EXPLAINED, *sections.sampling(found["read"])):
        _say(sentence)
    if effects := sections.filters(sources):
        print("\nFilters, in order")
        print_table(effects, "  ")
        _print_quotes("What they did", sections.filtered(sources, 1))
    if lines := found["repeated_lines"][:_MOST_LINES]:
        print("\nThe commonest lines in training")
        print_table([[f"{line['count']:,} ×", _cut(line["text"])] for line in lines], "  ")
    if len(sources) <= _MOST_QUOTES:
        _print_quotes("The first document", sections.first_documents(sources, names))
    _print_quotes("The most repetitive documents", sections.repetitive(sources, _MOST_QUOTES))
    _print_quotes("Held out, and in training too", sections.overlapping(sources, _MOST_QUOTES))


def print_step(step: Json, is_preview: bool = False) -> None:
    """Targets are between ⟦ and ⟧, and coloured in a terminal. A preview is one sample's start."""
    most_lines = None
    if is_preview:
        step, most_lines = {**step, "samples": step["samples"][:1]}, _PREVIEW_LINES
    console = Console(soft_wrap=True, highlight=False)
    print(f"{printable(sections.step_title(step))}. Targets are ⟦marked⟧.")
    for sample in step["samples"]:
        print(f"  {printable(sections.sample_title(sample))}")
        lines: list[Text] = []
        for number, part in enumerate(sample["parts"]):
            if part["side"] or len(sample["parts"]) > 1:
                lines.append(Text(f"    {part['side'] or f'document {number + 1}'}", "dim"))
            lines += [Text(_MARGIN) + line for line in _marked(part["spans"]).split("\n")]
        for line in lines[:most_lines]:
            if most_lines:
                line.truncate(2 * _WIDTH, overflow="ellipsis")
            console.print(line)
        if most_lines and len(lines) > most_lines:
            print(f"    and {len(lines) - most_lines:,} more lines: --step {step['step']}")


def _marked(spans: Sequence[Json]) -> Text:
    text, is_open = Text(), False
    for span in spans:
        if span["target"] != is_open:
            text.append("⟧" if is_open else "⟦", "green")
            is_open = span["target"]
        if span["input"] is not None:
            text.append(f"{_inert(span['input'])}→", "dim")
        styles = ["green"] if span["target"] else []
        styles += ["bold"] if span["special"] else []
        text.append(_inert(span["text"]), " ".join(styles))
    return text.append("⟧", "green") if is_open else text


def _print_quotes(heading: str, quotes: Sequence[Quote]) -> None:
    if quotes:
        print(f"\n{heading}")
    for quote in quotes:
        print(f"  {printable(quote.label)}")
        for line in [line for line in quote.text.split("\n") if line.strip()][:_MOST_LINES]:
            print(_MARGIN + _cut(line))


def _say(sentence: str) -> None:
    print(textwrap.indent(textwrap.fill(sentence, _WIDTH, break_on_hyphens=False), "  "))


def _inert(text: str) -> str:
    return "\n".join(printable(line.replace("\t", "    ")) for line in text.split("\n"))


def _cut(line: str) -> str:
    line = _inert(line)
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 1]}…"
