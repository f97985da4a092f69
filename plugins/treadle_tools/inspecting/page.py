"""A survey and a step's samples as one HTML page, which has no scripts and loads nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from treadle_tools.inspecting import sections
from treadle_tools.inspecting.sections import Json, Quote, Rows
from treadle_tools.reports import charts, markup
from treadle_tools.reports.page import write_html
from treadle_tools.reports.tables import printable, short_number

_MOST_BARS = 12
_MOST_QUOTES = 6


def write_page(file: Path, title: str, found: Json) -> None:
    sources = found["sources"]
    names = list(sources)
    body = [f"<h1>{escape(title)}</h1>"]
    body += [f"<p>{escape(sentence)}</p>" for sentence in sections.sampling(found["read"])]
    body += ["<h2>Sources</h2><p>Lengths are in tokens.</p>"]
    body += [_table(sections.sizes(sources, names))]
    body += ['<div class="charts">', *_charts(sources), "</div>"]
    if found["phases"]:
        body += ["<h2>Phases</h2>", _table(sections.phases(found["phases"]))]
    body += [f"<h2>Repeats and overlap</h2><p>{escape(sections.REPEATS_EXPLAINED)}</p>"]
    body += [_table(sections.repeats(sources, names))]
    body += _filters(sources)
    if lines := found["repeated_lines"]:
        rows = [[f"{each['count']:,}", _code(each["text"])] for each in lines]
        body += ["<h2>The commonest lines in training</h2>", _table([["times", "line"], *rows])]
    body += _quotes("The most repetitive documents", sections.repetitive(sources, _MOST_QUOTES))
    body += _quotes("Held out, and in training too", sections.overlapping(sources, _MOST_QUOTES))
    body += _quotes("Each source's first document", sections.first_documents(sources, names))
    if found["step"]:
        body += _step(found["step"])
    write_html(file, title, body)


def _charts(sources: Json) -> Iterator[str]:
    yield from _length_charts(sources)
    if len(sources) == 1:
        return

    def of(split: str, key: str) -> dict[str, float]:
        return {name: sections.of_split(source, split, key) for name, source in sources.items()}

    tokens, epochs = of("train", "tokens"), {n: source["epochs"] for n, source in sources.items()}
    yield _ranking("Tokens trained on", {n: tokens[n] * epochs[n] for n in sources}, _count)
    yield _ranking("Epochs", epochs, "{:,.2f}".format)
    compression = {name: value for name, value in of("train", "bytes_per_token").items() if value}
    yield _ranking("Bytes a token", compression, "{:.2f}".format, "lowest")
    yield _ranking("Repeated lines", of("train", "repeated_lines"), sections.percent)
    overlaps = of("validation", "overlap")
    yield _ranking("Validation text that is also in training", overlaps, sections.percent)


def _ranking(
    title: str, values: Mapping[str, float], text: Callable[[float], str], end: str = "highest"
) -> str:
    """A bar for each source, or of many, for those at one end."""
    if not any(values.values()):
        return ""
    names = sorted(values, key=values.__getitem__, reverse=end == "highest")[:_MOST_BARS]
    if len(names) < len(values):
        title += f": the {end} {len(names)} of {len(values):,}"
    return charts.bars(title, [charts.Bar(n, values[n], text(values[n])) for n in names])


def _length_charts(sources: Json) -> Iterator[str]:
    for split in ("train", "validation"):
        documents: Counter[int] = Counter()
        for source in sources.values():
            if (found := source["splits"].get(split)) and found["lengths"]:
                histogram = found["lengths"]["histogram"]
                scale = found["documents"] / sum(histogram)  # Only some may have been read.
                documents.update({k: round(n * scale) for k, n in enumerate(histogram) if n})
        if documents:
            bars = [
                charts.Bar(f"{2**k:,} to {2 ** (k + 1) - 1:,}", documents[k], _count(documents[k]))
                for k in range(min(documents), max(documents) + 1)
            ]
            yield charts.bars(f"Documents by their length in tokens: {split}", bars)


def _filters(sources: Json) -> Iterator[str]:
    if not (effects := sections.filters(sources)):
        return
    yield "<h2>Filters, in order</h2>"
    yield _table(effects)
    if len(sources) > 1:
        yield "<details><summary>For each source</summary>"
        yield _table(sections.filters_by_source(sources))
        yield "</details>"
    yield from _quotes("What they did", sections.filtered(sources, 3))


def _count(value: float) -> str:
    return short_number(round(value))


def _table(rows: Rows) -> str:
    return f'<div class="tall">{markup.table(rows[0], rows[1:])}</div>'


def _quotes(heading: str, quotes: Sequence[Quote]) -> Iterator[str]:
    if not quotes:
        return
    yield f"<h2>{escape(heading)}</h2>"
    is_long = len(quotes) > _MOST_QUOTES
    if is_long:
        yield f"<details><summary>{len(quotes):,} examples</summary>"
    for quote in quotes:
        yield f"<p>{escape(quote.label)}</p><pre>\n{_text(quote.text)}</pre>"
    if is_long:
        yield "</details>"


def _step(step: Json) -> Iterator[str]:
    yield f"<h2>{escape(sections.step_title(step))}</h2>"
    yield "<p>Targets are <mark>marked</mark>. If the model is given something else in a "
    yield "target's place, that comes <small>first→</small>.</p>"
    for sample in step["samples"]:
        yield f"<details open><summary>{escape(sections.sample_title(sample))}</summary>"
        for part in sample["parts"]:
            if part["side"]:
                yield f"<p>{part['side']}</p>"
            yield f"<pre>\n{''.join(map(_span, part['spans']))}</pre>"
        yield "</details>"


def _span(span: Json) -> str:
    html = f"<b>{_text(span['text'])}</b>" if span["special"] else _text(span["text"])
    if span["input"] is not None:
        html = f"<small>{_text(span['input'])}→</small>{html}"
    return f"<mark>{html}</mark>" if span["target"] else html


def _code(text: str) -> markup.Markup:
    return markup.Markup(f"<code>{_text(text)}</code>")


def _text(text: str) -> str:
    """Escaped, and with what a browser would hide spelled out."""
    return escape("".join(c if c in "\n\t" else printable(c) for c in text))
