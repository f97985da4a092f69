"""Conversations, for supervised fine-tuning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from treadle.data import Arrays
from treadle_plugins.datasets.chats.messages import (
    ALPACA_FIELDS,
    MESSAGE_FIELDS,
    Conversation,
    Message,
    cell,
    conversation,
    first_cell,
    message_list,
    missing,
    turns,
    usual_prompt,
)
from treadle_plugins.datasets.chats.packing import through_last_target
from treadle_plugins.datasets.chats.templated import Templated
from treadle_plugins.datasets.rows import Record

if TYPE_CHECKING:
    from treadle_plugins.datasets.chats.encoding import ChatEncoder

_PROMPT_FIELDS = ("prompt", "input")
_REPLY_FIELDS = ("reply", "completion", "response", "output")


@dataclass(kw_only=True)
class Chat(Templated):
    """Conversations, as OpenAI's `messages` with tools, ShareGPT, Alpaca, or any two columns.

    They are rendered with the model's chat template and packed whole, each unseen by the others.
    """

    prompt: str | None = None
    """The column with the user's text, or with the messages before the reply."""
    reply: str | None = None
    """The column with the reply. Given alone, it may hold a whole list of messages."""
    train_on: Literal["replies", "last_reply", "all"] = "replies"
    """The targets: each reply with the token that ends its turn, only the last, or every token."""

    _noun = "chats"
    _advice = "Name the columns with data.prompt=NAME data.reply=NAME"

    def _fields(self) -> tuple[str, ...]:
        named = tuple(name for name in (self.prompt, self.reply) if name)
        usual = (*MESSAGE_FIELDS, *_PROMPT_FIELDS, *_REPLY_FIELDS, *ALPACA_FIELDS)
        return tuple(dict.fromkeys((*named, *usual)))

    def _settings(self) -> list[Any]:
        return [self.prompt, self.reply, self.train_on]

    def _conversations(self, row: Record) -> list[Conversation]:
        return [conversation(row, self._messages(row))]

    def _messages(self, row: Record) -> list[Message]:
        if isinstance(row.value, list):
            return message_list(row.value)
        if not (self.prompt or self.reply) and (whole := first_cell(row, MESSAGE_FIELDS)):
            return message_list(whole)
        if self.prompt:
            prompt = turns(cell(row, self.prompt), "user")
        else:
            prompt = usual_prompt(row, _PROMPT_FIELDS)
        reply = turns(first_cell(row, (self.reply,) if self.reply else _REPLY_FIELDS), "assistant")
        if not prompt and len(reply) < 2:
            if self.prompt:
                raise missing(row, "prompt", self.prompt, self._advice)
            raise missing(row, "list of messages or prompt", None, self._advice)
        if not reply:
            if self.reply is None and cell(row, "chosen") and cell(row, "rejected"):
                fix = "Train on them with data=pairs objective=dpo, add data.reply=chosen"
                raise missing(row, "reply", None, f"These are pairs. {fix}")
            raise missing(row, "reply", self.reply, self._advice)
        return prompt + reply

    def _encode(self, encoder: ChatEncoder, conversations: list[Conversation]) -> Arrays:
        return encoder.encode(conversations[0], self.train_on)

    def _cut(self, record: Arrays, room: int) -> Arrays | None:
        return through_last_target(record, 0, room)
