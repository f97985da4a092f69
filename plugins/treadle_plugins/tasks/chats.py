"""Held-out conversations."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from treadle import Codec, ItemResult, PathOrName, TaskResult
from treadle_plugins.datasets.chats.chat import Chat
from treadle_plugins.datasets.chats.messages import SHARED_FIELDS, BadChat, Conversation
from treadle_plugins.datasets.rows import Record
from treadle_plugins.tasks.file_task import BadRow, FileTask, about_tasks

if TYPE_CHECKING:
    from treadle import Scorer

log = logging.getLogger("treadle")

_Turn = tuple[list[int], list[int]]
"""The ids of all that comes before a reply, and those of the reply with the end of its turn."""


@dataclass(kw_only=True)
class Chats(FileTask[tuple[Record, Conversation]]):
    """Conversations in any form that the dataset `chat` reads, under the model's chat template.

    `bits_per_byte` is that of the replies, with the tokens that end them. `ended` is the share of
    turns that the model ends within `max_tokens` when it writes the reply itself, greedily.
    """

    prompt: str | None = None
    """The column with the user's text, or with the messages before the reply."""
    reply: str | None = None
    """The column with the reply."""
    template: PathOrName | None = None
    """A chat template to use instead of the model's, as for `chat`."""
    max_tokens: Annotated[int, Field(ge=0)] = 256
    """The most that the model may write in a turn. With 0 there is no `ended`."""
    turns: Annotated[int, Field(ge=1)] | None = None
    """Let it write only this many turns, from the start, since writing is slow."""

    _advice = "Name the columns with task.prompt=NAME task.reply=NAME."

    def metric_names(self) -> Sequence[str]:
        return ("bits_per_byte", "ended") if self.max_tokens else ("bits_per_byte",)

    def score(self, scorer: Scorer) -> TaskResult:
        with about_tasks():
            chats, stops = self._encoded(scorer.codec)
        turns = [turn for chat in chats for turn in chat]
        likelihoods = iter(scorer.token_likelihoods(turns))
        prompts = [before for before, _ in turns[: self.turns]] if self.max_tokens else []
        completions = iter(scorer.token_complete(prompts, self.max_tokens, stop_ids=stops))
        sizes, results = scorer.codec.token_bytes(), []
        for (row, _), chat in zip(self._items, chats, strict=True):
            scored = list(islice(likelihoods, len(chat)))
            written = list(islice(completions, len(chat)))
            values = {"bits_per_byte": -sum(each.log_prob for each in scored) / math.log(2)}
            weights = {"bits_per_byte": sum(int(sizes[reply].sum()) for _, reply in chat)}
            if written:
                values["ended"] = sum(each.ended for each in written)
                weights["ended"] = len(written)
            details: dict[str, Any] = {
                "where": row.where(),
                "written": [each.text for each in written],
                "cut": any(each.is_cut for each in scored) or any(each.is_cut for each in written),
            }
            results.append(ItemResult(values=values, weights=weights, details=details))
        return TaskResult(results)

    def _encoded(self, codec: Codec) -> tuple[list[list[_Turn]], list[int]]:
        """Each chat's turns, and the ids that end one."""
        _, encoder = self._dataset._chat_encoder(codec)
        chats: list[list[_Turn]] = []
        for row, conversation in self._items:
            try:
                arrays = encoder.encode(conversation, "replies")
            except BadChat as error:
                row.bad(*error.args)
                log.warning(f"{row.where()} is skipped: {error.args[0]}.")
                chats.append([])
                continue
            ids = arrays["tokens"].tolist()
            edges = np.flatnonzero(np.diff(arrays["mask"].astype(int), prepend=0, append=0))
            chats.append([(ids[:start], ids[start:stop]) for start, stop in edges.reshape(-1, 2)])
        vocabulary = list(codec.vocabulary() or ())
        return chats, [vocabulary.index(token) for token in encoder.stops]

    @cached_property
    def _dataset(self) -> Chat:
        """It reads and encodes the rows, so that they are scored as they would be trained on."""
        return Chat(prompt=self.prompt, reply=self.reply, template=self.template)

    def _fields(self) -> tuple[str, ...]:
        return (*self._dataset._fields(), *SHARED_FIELDS)

    def _parse(self, row: Record) -> Iterator[tuple[Record, Conversation]]:
        try:
            [conversation] = self._dataset._conversations(row)
        except BadChat as error:
            fault, _, *advice = error.args
            raise BadRow(fault, *advice) from None
        yield row, conversation
