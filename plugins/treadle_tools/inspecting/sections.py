"""The tables, sentences and examples that the terminal and the page both show of a survey."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, TypeAlias

from treadle.contracts.dataset import Split
from treadle.data import SPLITS
from treadle_tools.inspecting.measuring import LONG_LINE
from treadle_tools.inspecting.overlap import PASSAGE

Json: TypeAlias = Mapping[str, Any]
Rows: TypeAlias = list[list[str]]

REPEATS_EXPLAINED = (
    f"A repeat is any copy after the first, in any source. Lines count from {LONG_LINE} "
    f"characters. Held-out text is in training if {PASSAGE} tokens in a row, or a whole document, "
    "are there too."
)

_MOST_SHARES = 4
_FILTER_COUNTS = ("documents", "bytes", "removed", "removed_bytes", "changed")


@dataclass(frozen=True)
class Quote:
    """Some of the user's text."""

    label: str
    text: str


def sizes(sources: Json, names: Sequence[str]) -> Rows:
    """The header, the totals of all sources if there are several, and those in `names`."""
    header = ["source", "split", "documents", "tokens", "epochs", "median", "p99", "longest"]
    rows = [[*header, "bytes/token", "unknown"]]
    for split in SPLITS:
        every = [found for _, own, found in _splits(sources, list(sources)) if own == split]
        if every and len(sources) > 1:
            counts = [_count(every, "documents"), _count(every, "tokens")]
            rows.append([f"all {len(sources):,}", split, *counts, *[""] * 6])
    for name, split, found in _splits(sources, names):
        lengths = found["lengths"] or {}
        rows.append(
            [
                name,
                split,
                _count([found], "documents"),
                _count([found], "tokens"),
                _epochs(sources[name]["epochs"]) if split == "train" else "",
                *(f"{lengths[key]:,}" if lengths else "-" for key in ("median", "p99", "max")),
                f"{found['bytes_per_token'] or 0:.2f}",
                percent(found["unknown"]),
            ]
        )
    return rows


def phases(found: Sequence[Json]) -> Rows:
    rows = [["phase", "steps", "tokens", "batch", "sequence length", "mix"]]
    for each in found:
        first, steps = each["first_step"], each["steps"]
        batch, seq_len = each["global_batch"], each["seq_len"]
        counts = [f"{number:,}" for number in (steps * batch * seq_len, batch, seq_len)]
        span = f"{first:,} to {first + steps - 1:,}"
        rows.append([each["name"] or "-", span, *counts, _mix(each["mix"])])
    return rows


def _mix(shares: Mapping[str, float]) -> str:
    """The largest shares."""
    names = sorted(shares, key=shares.__getitem__, reverse=True)
    text = ", ".join(f"{name or 'data'} {percent(shares[name])}" for name in names[:_MOST_SHARES])
    return f"{text} and {len(names) - _MOST_SHARES:,} more" if names[_MOST_SHARES:] else text


def repeats(sources: Json, names: Sequence[str]) -> Rows:
    rows = [["source", "split", "repeated documents", "repeated lines", "also in training"]]
    for name, split, found in _splits(sources, names):
        shares = [percent(found["repeated_documents"]), percent(found["repeated_lines"])]
        overlap = percent(found["overlap"]["share"]) if found["overlap"] else ""
        rows.append([name, split, *shares, overlap])
    return rows


def filters(sources: Json) -> Rows:
    """Each filter's effect, summed over the sources that have a filter of its name."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for source in sources.values():
        for each in source["filters"]:
            totals[each["name"]].update({key: each[key] for key in _FILTER_COUNTS})
    rows = [["filter", "documents", "removed", "share", "of the bytes", "changed"]]
    for name, total in totals.items():
        rows.append([name, *_effect(total)])
    return rows if totals else []


def filters_by_source(sources: Json) -> Rows:
    rows = [["source", "filter", "documents", "removed", "share", "of the bytes", "changed"]]
    for name, source in sources.items():
        rows += [[name, each["name"], *_effect(each)] for each in source["filters"]]
    return rows


def _effect(counts: Json) -> list[str]:
    return [
        f"{counts['documents']:,}",
        f"{counts['removed']:,}",
        percent(counts["removed"] / max(counts["documents"], 1)),
        percent(counts["removed_bytes"] / max(counts["bytes"], 1)),
        f"{counts['changed']:,}",
    ]


def filtered(sources: Json, most: int) -> list[Quote]:
    """Up to `most` documents that each filter removed, and as many that it changed."""
    examples: dict[tuple[str, str], list[tuple[int, Json]]] = defaultdict(list)
    for source in sources.values():
        for each in source["filters"]:
            for rank, example in enumerate(each["examples"]):
                examples[each["name"], example["action"]].append((rank, example))
    quotes = []
    for (name, action), own in examples.items():
        for _, example in sorted(own, key=lambda ranked: ranked[0])[:most]:
            text, after = example["text"], example["after"]
            start = 0 if after is None else _first_changed_line(text, after)
            quotes.append(Quote(f"{name} {action} {example['where']}", text[start:]))
            if after is not None:
                quotes.append(Quote("which became", after[start:]))
            if example["original"] is not None:
                quotes.append(Quote(f"and kept {example['original_where']}", example["original"]))
    return quotes


def _first_changed_line(before: str, after: str) -> int:
    """Where it starts. A terminal shows only a quote's first lines."""
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(before, after, strict=False))
    return before.rfind("\n", 0, len(list(alike))) + 1


def sampling(read: Json) -> Iterator[str]:
    """What was measured on only a part of the data."""
    if read["measured"] < 1:
        yield (
            f"Lengths, bytes, unknown tokens and repeats are from {percent(read['measured'])} of "
            "the tokens, taken from all over the data, so there may be more repeats. "
            "--tokens N reads more."
        )
    if read["searched"] < 1:
        yield (
            f"Held-out text was looked for in {percent(read['searched'])} of the training tokens, "
            "so there may be more overlap."
        )
    if read["held_out"] < 1:
        yield f"Overlap is that of {percent(read['held_out'])} of the held-out tokens."


def first_documents(sources: Json, names: Sequence[str]) -> list[Quote]:
    return [
        Quote(name, found["first"])
        for name, split, found in _splits(sources, names)
        if split == "train" and found["first"]
    ]


def repetitive(sources: Json, most: int) -> list[Quote]:
    """Those that compress best."""
    every = [
        (each["compressed"], name, each["text"])
        for name, _, found in _splits(sources, list(sources))
        for each in found["repetitive"]
    ]
    return [
        Quote(f"{name}: its start compresses to {percent(size)}", text)
        for size, name, text in sorted(every)[:most]
    ]


def overlapping(sources: Json, most: int) -> list[Quote]:
    """The first example of each split, those with most overlap first, and then the others."""
    every = [
        (rank, -found["overlap"]["share"], f"{name}, {split}", text)
        for name, split, found in _splits(sources, list(sources))
        if found["overlap"]
        for rank, text in enumerate(found["overlap"]["examples"])
    ]
    return [Quote(label, text) for _, _, label, text in sorted(every)[:most]]


def of_split(source: Json, split: str, key: str) -> float:
    """0 if the source has no such split, or the measure is unknown."""
    value = source["splits"].get(split, {}).get(key) or 0
    return float(value["share"] if isinstance(value, Mapping) else value)


def notable(sources: Json, most: int) -> list[str]:
    """In turn, the names of those that lead in size, epochs, overlap, repeats and unknowns."""
    measures: list[Callable[[Json], float]] = [
        lambda source: of_split(source, "train", "tokens"),
        lambda source: source["epochs"],
        lambda source: of_split(source, "validation", "overlap"),
        lambda source: of_split(source, "train", "repeated_lines"),
        lambda source: of_split(source, "train", "repeated_documents"),
        lambda source: of_split(source, "train", "unknown"),
    ]
    ranked = []
    for measure in measures:
        values = {name: measure(source) for name, source in sources.items()}
        order = sorted(values, key=values.__getitem__, reverse=True)
        ranked.append([name if values[name] else None for name in order])
    leaders = filter(None, chain.from_iterable(zip(*ranked, strict=True)))
    chosen = list(dict.fromkeys([*leaders, *sources]))[:most]
    return [name for name in sources if name in chosen]


def sample_title(sample: Json) -> str:
    padding = f", {sample['padding']:,} tokens of padding" if sample["padding"] else ""
    counts = f"{sample['targets']:,} targets{padding}"
    return f"Sample {sample['index']:,}, from {sample['source']}: {counts}"


def step_title(step: Json) -> str:
    shown = f"{len(step['samples']):,} of its {step['global_batch']:,} samples"
    phase = f", in the phase '{step['phase']}'" if step["phase"] else ""
    return f"Step {step['step']:,}{phase}: {shown} of {step['seq_len']:,} tokens"


def percent(share: float | None) -> str:
    """A small share never reads as none."""
    if share is None:
        return "-"
    if 0 < share < 0.001:
        return f"{share * 100:.1g}%"
    return f"{share:.1%}" if share else "0"


def _splits(sources: Json, names: Sequence[str]) -> Iterator[tuple[str, Split, Json]]:
    for name in names:
        for split, found in sources[name]["splits"].items():
            yield name, split, found


def _count(splits: Sequence[Json], key: str) -> str:
    if any(found[key] is None for found in splits):
        return "-"
    about = "~" if any(key in found["estimated"] for found in splits) else ""
    return f"{about}{sum(found[key] for found in splits):,}"


def _epochs(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
