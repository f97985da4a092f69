"""A better and a worse reply to each prompt, for preference tuning."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import Finding
from treadle.data import Arrays
from treadle_plugins.datasets.chats.messages import (
    ALPACA_FIELDS,
    MESSAGE_FIELDS,
    BadChat,
    Conversation,
    Message,
    cell,
    conversation,
    first_cell,
    missing,
    turns,
    usual_prompt,
)
from treadle_plugins.datasets.chats.packing import through_last_target
from treadle_plugins.datasets.chats.templated import OverlongRule, Templated
from treadle_plugins.datasets.rows import Record
from treadle_plugins.objectives.causal import Causal

if TYPE_CHECKING:
    from treadle import Plan
    from treadle_plugins.datasets.chats.encoding import ChatEncoder

_PROMPT_FIELDS = ("prompt", *MESSAGE_FIELDS, "question")
_EQUAL = ("the chosen and the rejected reply are the same", "pairs with equal sides")


@dataclass(kw_only=True)
class Pairs(Templated):
    """Preferences for `objective=dpo`: a prompt, a chosen reply and a rejected one.

    Each is text or a list of messages. Both sides, each with the prompt, share one sequence.
    """

    prompt: str | None = None
    """The column with the prompt, if not `prompt`. None is needed if each side is a whole chat."""
    chosen: str = "chosen"
    """The column with the better reply."""
    rejected: str = "rejected"
    """The column with the worse reply."""
    overlong: OverlongRule = "drop"
    """What happens to a pair that is longer than a sequence: `drop` it, `cut` the ends off its
    replies, or `refuse` to start. One that cutting leaves without two different replies is
    dropped."""

    _noun = "pairs"
    _advice = "Name the columns with data.prompt=NAME data.chosen=NAME data.rejected=NAME"

    def _fields(self) -> tuple[str, ...]:
        prompts = (self.prompt,) if self.prompt else (*_PROMPT_FIELDS, *ALPACA_FIELDS)
        return (self.chosen, self.rejected, *prompts)

    def _settings(self) -> list[Any]:
        return [self.prompt, self.chosen, self.rejected]

    def _mistakes(self, plan: Plan, key: str) -> Iterator[Finding]:
        yield from super()._mistakes(plan, key)
        if isinstance(plan.objective, Causal):
            message = "it would learn the rejected replies as well as the chosen ones."
            yield Finding("error", "objective", message, "objective=dpo")

    def _conversations(self, row: Record) -> list[Conversation]:
        chosen, rejected = self._side(row, self.chosen), self._side(row, self.rejected)
        if chosen == rejected:
            raise BadChat(*_EQUAL)
        shared = 0
        while shared < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        if any(side[shared]["role"] != "assistant" for side in (chosen, rejected) if side[shared:]):
            fault = f"the two sides differ in message {shared + 1}, which is no reply"
            raise BadChat(fault, "pairs with different prompts")
        return [conversation(row, side, first_target=shared) for side in (chosen, rejected)]

    def _side(self, row: Record, field: str) -> list[Message]:
        if not (messages := turns(cell(row, field), "assistant")):
            raise missing(row, "reply", field, self._advice)
        if messages[0]["role"] != "assistant":  # It is a whole chat, with the prompt.
            return messages
        before = turns(first_cell(row, (self.prompt,) if self.prompt else _PROMPT_FIELDS), "user")
        if not before and not self.prompt:
            before = usual_prompt(row, ("input",))
        if not before:
            raise missing(row, "prompt", self.prompt, self._advice)
        return before + messages

    def _encode(self, encoder: ChatEncoder, conversations: list[Conversation]) -> Arrays:
        chosen, rejected = (encoder.encode(side, "replies") for side in conversations)
        if np.array_equal(chosen["tokens"], rejected["tokens"]):  # The template may trim them.
            raise BadChat(*_EQUAL)
        return _joined(chosen, rejected)

    def _cut(self, record: Arrays, room: int) -> Arrays | None:
        """Each side gets half of the room, and whatever the other doesn't need."""
        middle, end = int(record["side"].argmax()), len(record["tokens"])
        for_chosen = min(middle, max(room // 2, room - (end - middle)))
        chosen = through_last_target(record, 0, for_chosen)
        rejected = through_last_target(record, middle, middle + room - for_chosen)
        if chosen is None or rejected is None:
            return None
        shorter = min(len(chosen["tokens"]), len(rejected["tokens"]))
        if np.array_equal(chosen["tokens"][:shorter], rejected["tokens"][:shorter]):
            return None
        return _joined(chosen, rejected)


def _joined(chosen: Arrays, rejected: Arrays) -> Arrays:
    """One after the other, with a `side` that is 0 for the chosen and 1 for the rejected."""
    both = {name: np.concatenate((chosen[name], rejected[name])) for name in ("tokens", "mask")}
    lengths = [len(chosen["tokens"]), len(rejected["tokens"])]
    return {**both, "side": np.repeat(np.array([0, 1], np.uint8), lengths)}
