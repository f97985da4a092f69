"""A model as a task sees it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle import tools
from treadle.contracts.tokenizer import Codec
from treadle.errors import Refused
from treadle_tools.benchmarking.decoding import decode
from treadle_tools.benchmarking.predictions import Query, predict
from treadle_tools.inference.sampling import prompt_ids

if TYPE_CHECKING:
    from treadle.plan.plan import Plan
    from treadle_tools.benchmarking.passes import Passes

_TAIL = 8
"""A prompt's last tokens are decoded with the new ones, which may begin with a space."""


@dataclass(frozen=True)
class Likelihood:
    log_prob: float
    """Of the whole continuation, in nats."""
    is_greedy: bool
    """Whether each of its tokens is the model's first choice."""
    is_cut: bool
    """Whether the start of the context was left out, to fit the model."""


@dataclass(frozen=True)
class Completion:
    text: str
    """Without the stop that ended it."""
    ended: bool
    """Whether it came to a stop, and not to the limit on tokens."""
    is_cut: bool
    """Whether the prompt's start was left out, or the limit lowered, to fit the model."""


def refuse_unfit(plan: Plan, chat_template: bool) -> None:
    if not plan.network.structure.causal:
        raise Refused("tasks need a model that predicts the next token, and this is an encoder.")
    if chat_template:
        tools.load("prompter")(plan.codec)


class Scorer:
    """Give each method all that there is to ask at once: it is batched and divided among ranks."""

    codec: Codec
    context: int
    """The most tokens that the model sees."""
    chat_template: bool
    """Whether a prompt given as text becomes the user's turn of a chat."""
    cut: int
    """How many answers so far were `is_cut`. The user is told."""

    def __init__(self, plan: Plan, passes: Passes, chat_template: bool = False) -> None:
        refuse_unfit(plan, chat_template)
        assert plan.codec is not None
        self.codec, self.chat_template, self.cut = plan.codec, chat_template, 0
        self.context = plan.network.structure.max_positions or plan.train.seq_len
        self._passes = passes

    def likelihoods(self, pairs: Sequence[tuple[str, str]]) -> list[Likelihood]:
        """Of each continuation after its context. The two are joined with nothing between."""
        encode_prompt = functools.cache(self._prompt)
        encoded = []
        for context, continuation in pairs:
            if self.chat_template:
                encoded.append((encode_prompt(context), self.codec.encode(continuation.lstrip())))
                continue
            # As in lm-eval: space at the context's end belongs to the next word, and the two are
            # tokenized together, since a tokenizer may treat the start of a text differently.
            given, ids = encode_prompt(context.rstrip()), []
            if context.rstrip():
                ids = prompt_ids(self.codec, context + continuation)[len(given) :]
            rest = context[len(context.rstrip()) :] + continuation
            encoded.append((given, ids or self.codec.encode(rest)))
        return self.token_likelihoods(encoded)

    def token_likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Likelihood]:
        """Likewise for ids. A context has at least one."""
        results = self._likelihoods(pairs, self.context)
        self.cut += sum(result.is_cut for result in results)
        return results

    def text_likelihoods(self, texts: Sequence[str], window: int | None = None) -> list[float]:
        """The log-probability of each whole text, read `window` tokens at a time."""
        start = prompt_ids(self.codec, "")
        pairs = [(start, self.codec.encode(text)) for text in texts]
        results = self._likelihoods(pairs, min(window or self.context, self.context))
        return [result.log_prob for result in results]

    def complete(
        self, prompts: Sequence[str], max_tokens: int, stops: Sequence[str] = ()
    ) -> list[Completion]:
        """Continue each prompt greedily, up to a stop or the end of the document or turn."""
        ends = self._prompter.stops if self.chat_template else ()
        return self.token_complete(list(map(self._prompt, prompts)), max_tokens, stops, ends)

    def token_complete(
        self,
        prompts: Sequence[list[int]],
        max_tokens: int,
        stops: Sequence[str] = (),
        stop_ids: Sequence[int] = (),
    ) -> list[Completion]:
        """Likewise for ids. `stop_ids` end a text besides the tokenizer's own."""
        ends = {self.codec.special.end, *self.codec.special.stops, *stop_ids}
        # A long prompt leaves the text half of the context, if it asks for as much.
        limits = [
            min(max_tokens, max(self.context - len(ids), self.context // 2)) for ids in prompts
        ]
        results: dict[int, Completion] = {}
        for limit in sorted(set(limits)):
            numbers = [number for number, own in enumerate(limits) if own == limit]
            fitted = [prompts[number][limit - self.context :] for number in numbers]
            written = self._write(fitted, limit, [stop for stop in stops if stop], ends)
            for number, ids, (text, ended) in zip(numbers, fitted, written, strict=True):
                is_cut = len(ids) < len(prompts[number]) or (limit < max_tokens and not ended)
                results[number] = Completion(text, ended, is_cut)
                self.cut += is_cut
        return [results[number] for number in range(len(prompts))]

    def _write(
        self, prompts: Sequence[list[int]], limit: int, stops: list[str], ends: set[int | None]
    ) -> list[tuple[str, bool]]:
        def outcome(number: int, ids: list[int]) -> tuple[str, bool]:
            ended = ids[-1] in ends
            tail = [] if self.chat_template else prompts[number][-_TAIL:]
            text = self.codec.decode([*tail, *(ids[:-1] if ended else ids)])
            text = text[len(self.codec.decode(tail)) :]
            found = [text.index(stop) for stop in stops if stop in text]
            return (text[: min(found)], True) if found else (text, ended)

        def is_done(number: int, ids: list[int]) -> bool:
            return outcome(number, ids)[1] if stops else ids[-1] in ends

        written = self._passes.attempt(lambda: decode(self._passes, prompts, limit, is_done))
        return [outcome(number, ids) for number, ids in enumerate(written)]

    def _likelihoods(
        self, pairs: Sequence[tuple[list[int], list[int]]], window: int
    ) -> list[Likelihood]:
        """A continuation is taken a window at a time, each with all the context that fits."""
        queries, owners = [], []
        for number, (context, continuation) in enumerate(pairs):
            ids = [*context, *continuation]
            for first in range(len(context), len(ids), window):
                stop = min(first + window, len(ids))
                queries.append(Query(ids[max(0, stop - window - 1) : stop], stop - first))
                owners.append(number)
        predictions = self._passes.attempt(lambda: predict(self._passes, queries))
        sums, greedy = [0.0] * len(pairs), [True] * len(pairs)
        for number, query, prediction in zip(owners, queries, predictions, strict=True):
            sums[number] += float(prediction.log_probs.sum())
            greedy[number] &= prediction.likeliest.tolist() == query.ids[-query.targets :]
        return [
            Likelihood(sums[number], greedy[number], len(context) + len(rest) - 1 > window)
            for number, (context, rest) in enumerate(pairs)
        ]

    def _prompt(self, text: str) -> list[int]:
        if self.chat_template:
            return list(self._prompter.prompt([{"role": "user", "content": text}]))
        return prompt_ids(self.codec, text)

    @functools.cached_property
    def _prompter(self) -> Any:
        return tools.load("prompter")(self.codec)
