"""A conversation's ids, and which of them are targets.

The whole chat is rendered and tokenized at once, as transformers does it. A reply begins where the
prompt that asks for it would end, and runs to the next token that ends a turn.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle import Refused
from treadle.data import Arrays, digest
from treadle_plugins.datasets.chats.messages import BadChat, Conversation, Message
from treadle_plugins.datasets.chats.templates import KEY, Source, Template
from treadle_plugins.tokenizers.definition import Definition

TrainOn: TypeAlias = Literal["replies", "last_reply", "all"]

_VERSION = 1  # Raise it when the same chat would get other ids or targets.
_BREAK = "\ufdd0"
"""Put inside a special token that a message spells, so that the tokenizer doesn't find it there.
It is removed before the text is cut into tokens. Unicode reserves it for such internal use."""
_WORD = re.compile(r"[A-Za-z0-9]+")
_UNFIT = "chats that the template can't express"
_OTHER_TEMPLATE = f"Choose a {KEY} that can express it"


class ChatEncoder:
    def __init__(self, source: Source, definition: Definition) -> None:
        self._definition = definition
        self._template = Template(source, definition)
        self._markers = _any_of(list(definition.special_tokens))
        self.stops = self._find_stops()
        """The special tokens with which this template ends a reply."""
        self._stop = _any_of(self.stops)
        self.key = digest(_VERSION, source, self._template.variables, definition.added)

    def encode(self, chat: Conversation, train_on: TrainOn) -> Arrays:
        """`tokens`, and a `mask` that is 1 at each target."""
        messages, tools = self._escaped(chat.messages), self._escaped(chat.tools)
        text = self._template.render(messages, tools)
        _refuse_omissions(messages, text)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            fault = f"the chat holds the lone surrogate {text[error.start]!a}"
            raise BadChat(fault, "rows that aren't valid Unicode") from None
        tokenizer = self._unescaping_tokenizer if _BREAK in text else self._tokenizer
        encoding = tokenizer.encode(text, add_special_tokens=False)
        tokens = np.array(encoding.ids, np.uint32)
        if _BREAK in text:
            self._refuse_forged_markers(text, tokens)
        mask = np.full(len(tokens), train_on == "all", np.uint8)
        replies, end = chat.replies(), 0
        for index in replies[-1:] if train_on == "last_reply" else replies:
            start = self._start_of_reply(messages[:index], tools, text)
            if start < end or (stop := self._stop.search(text, start)) is None:
                fault = f"the chat template doesn't end the turn of message {index + 1}"
                raise BadChat(fault, _UNFIT, _OTHER_TEMPLATE)
            end = stop.end()
            _refuse_lost_calls(messages[index], text[start:end])
            mask[self._first_token(encoding, start) : encoding.char_to_token(end - 1) + 1] = 1
        mask[0] = 0  # Nothing comes before it to predict it from.
        return {"tokens": tokens, "mask": mask}

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids of a chat so far, up to where the next reply begins."""
        try:
            text = self._template.render(self._escaped(messages), None, prompt=True)
        except BadChat as error:
            raise Refused(f"{error.args[0]}.") from None
        tokenizer = self._unescaping_tokenizer if _BREAK in text else self._tokenizer
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    def _start_of_reply(self, before: list[Message], tools: list[Any] | None, text: str) -> int:
        prompt = self._template.render(before, tools, prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        # Some templates rewrite earlier turns once more follow: Qwen3 drops their reasoning, and
        # Mistral moves the system prompt. Line the two texts up at the prompt's last special token.
        here = there = 0
        if markers := list(self._markers.finditer(prompt)):
            last = markers[-1].group()
            same = [found for found in self._markers.finditer(text) if found.group() == last]
            if len(same) >= (count := prompt.count(last)):
                here, there = markers[-1].end(), same[count - 1].end()
        shared = _shared_length(prompt[here:], text[there:])
        header_start = _shared_length(prompt, self._template.render(before, tools))
        if here + shared < header_start:
            fault = f"the chat template leaves it unclear where message {len(before) + 1} begins"
            raise BadChat(fault, _UNFIT, _OTHER_TEMPLATE)
        return there + shared

    def _first_token(self, encoding: Any, position: int) -> int:
        """The first token with a character from `position` on."""
        while (token := encoding.char_to_token(position)) is None:  # As for space that is dropped.
            position += 1
        # Phi's headers swallow the space after them, even where that belongs to the reply.
        begins_earlier = encoding.token_to_chars(token)[0] < position
        if begins_earlier and encoding.ids[token] in self._definition.special_tokens.values():
            return int(token) + 1
        return int(token)

    def _escaped(self, value: Any) -> Any:
        """A copy in which no string spells a special token."""
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._escaped(each) for each in value]
        if not isinstance(value, str):
            return value
        if _BREAK in value:
            fault = "the chat holds U+FDD0, which Unicode says is no character"
            raise BadChat(fault, "rows that aren't valid Unicode", "Remove it")
        while self._markers.search(value):  # One may lie inside another.
            value = self._markers.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        return value

    def _refuse_forged_markers(self, text: str, tokens: NDArray[np.uint32]) -> None:
        """A unigram vocabulary can still match a special token as an ordinary piece."""
        for marker in set(self._markers.findall(text.replace(_BREAK, ""))):
            count = np.count_nonzero(tokens == self._definition.ids[marker])
            if count > text.count(marker) and marker != self._definition.unknown_token:
                fault = f"a message spells {marker!r}, which this tokenizer can't keep as text"
                raise BadChat(fault, "chats that spell a special token", "Remove it")

    def _find_stops(self) -> tuple[str, ...]:
        """What follows a reply, both in the middle of a chat and at its end."""
        reply = "ReplyOfTheProbe"
        exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}]
        try:
            texts = [self._template.render(exchange, None)]
        except BadChat as error:
            raise Refused(f"{KEY}: given one question and one reply, {error.args[0]}.") from None
        with contextlib.suppress(BadChat):
            texts.append(self._template.render([*exchange, exchange[0]], None))
        endings = [text.partition(reply)[2].lstrip() for text in texts]
        stops = [found.group() for found in map(self._markers.match, endings) if found]
        if not stops:
            raise Refused(
                f"{KEY}: the chat template follows a reply with {endings[0]!r:.40}, which is no "
                "special token of this tokenizer, so the model couldn't learn to stop. Use a "
                "template that was made for this tokenizer, or end replies with {{ eos_token }}."
            )
        return tuple(dict.fromkeys(stops))

    @cached_property
    def _tokenizer(self) -> Any:
        """Unlike the codec, it finds special tokens in text."""
        return _load(self._definition.spec)

    @cached_property
    def _unescaping_tokenizer(self) -> Any:
        """Special tokens are looked for first, and then its normalizer removes the breaks."""
        spec = self._definition.spec
        remove = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = [remove, spec["normalizer"]] if spec.get("normalizer") else [remove]
        added = [
            {**token, "normalized": False} if token["special"] else token
            for token in self._definition.added
        ]
        normalizer = {"type": "Sequence", "normalizers": steps}
        return _load({**spec, "normalizer": normalizer, "added_tokens": added})


def _load(spec: dict[str, Any]) -> Any:
    import tokenizers

    # A post-processor may trim the spaces from tokens' offsets.
    return tokenizers.Tokenizer.from_str(json.dumps({**spec, "post_processor": None}))


def _any_of(tokens: list[str] | tuple[str, ...]) -> re.Pattern[str]:
    """A token of one character can't be broken, so it is never taken for a marker."""
    longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _shared_length(first: str, second: str) -> int:
    """How many characters both begin with."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _refuse_omissions(messages: list[Message], text: str) -> None:
    """Some templates pass over roles that they don't know, so a reply would follow from nothing."""
    for number, message in enumerate(messages, 1):
        if message["role"] in ("system", "tool"):
            word = _WORD.search(message["content"])
            if word and word.group() not in text:
                fault = f"the chat template leaves out message {number}, of the role "
                raise BadChat(fault + message["role"], _UNFIT, _OTHER_TEMPLATE)


def _refuse_lost_calls(reply: Message, text: str) -> None:
    for call in reply.get("tool_calls", ()):
        if (name := call["function"]["name"]) not in text:
            fault = f"the chat template leaves out the call of the tool {name!r:.40}"
            raise BadChat(fault, _UNFIT, _OTHER_TEMPLATE)
