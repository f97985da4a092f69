"""Notices text that a chat template has rendered, whose markers would be cut into pieces."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from treadle import Finding, Mixture, Samples
from treadle_plugins.datasets.rows import Convert, Record

if TYPE_CHECKING:
    from treadle import Plan

_MARKER = re.compile(
    r"<\|(im_start|start_header_id|user|assistant)\|>|<start_of_turn>|\[/INST\]|<｜Assistant｜>"
)
_SAMPLES = 64


class RenderedChats:
    """Stands in for a dataset's `convert` during its check, and looks at what that gives."""

    def __init__(self, convert: Convert) -> None:
        self._convert = convert
        self._texts: list[str] = []

    def __call__(self, record: Record) -> Iterator[Any]:
        for document in self._convert(record):
            if isinstance(document, str):
                self._texts.append(document)
            yield document

    def findings(self, plan: Plan, key: str) -> Iterator[Finding]:
        """From the documents seen or, once the data is prepared, from samples of all of it."""
        if plan.prepared is not None and plan.codec is not None:
            samples = _own_samples(plan, key)
            indices = range(min(len(samples), _SAMPLES))
            self._texts = [plan.codec.decode(samples[i].tokens.tolist()) for i in indices]
        if found := next(filter(None, map(_MARKER.search, self._texts)), None):
            message = (
                f"its documents look like rendered chats. Here markers such as {found.group()} "
                "are plain text, so the model won't learn to take turns from them. Save the chats "
                f"as lists of messages instead, and then use {key}=chat."
            )
            yield Finding("warning", key, message)


def _own_samples(plan: Plan, key: str) -> Samples:
    """Of the source at `key` alone: a blend may have hundreds, and each one is checked."""
    assert plan.prepared is not None and plan.codec is not None
    dataset, prepared, seed = plan.data, plan.prepared, plan.run.seed
    for name in key.split(".sources.")[1:]:
        if not isinstance(dataset, Mixture) or name not in dataset.sources:
            break
        prepared, seed = dataset.part(name, prepared, seed)
        dataset = dataset.sources[name]
    window = plan.objective.window(plan.train.seq_len)
    samples = dataset.open(prepared, plan.codec, "train", window, seed)
    return samples.sources().get("/".join(key.split(".sources.")[1:]), samples)
