"""A chat with a model: its history, and as much of that as fits the model's context."""

import dataclasses
from collections.abc import Iterator

from treadle import tools
from treadle.console import log
from treadle.errors import Refused
from treadle_tools.inference.generation import Sampling, TextGenerator
from treadle_tools.inference.trained import Trained


class Conversation:
    def __init__(self, trained: Trained, system: str | None, sampling: Sampling, seed: int) -> None:
        self._prompter = tools.load("prompter")(trained.codec)
        self._generator = TextGenerator(trained, seed)
        self._sampling = dataclasses.replace(sampling, stops=self._prompter.stops)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []

    def reply(self, message: str) -> Iterator[str]:
        """The reply in pieces. The history gains what was written, even if that is cut short."""
        turns, ids = self._fitted([*self.turns, {"role": "user", "content": message}])
        room = self._generator.context - len(ids)
        sampling = dataclasses.replace(
            self._sampling, max_tokens=min(self._sampling.max_tokens, room)
        )
        answer = {"role": "assistant", "content": ""}
        self.turns = [*turns, answer]
        for piece in self._generator.text(ids, sampling):
            answer["content"] += piece
            yield piece

    def _fitted(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """The latest turns that leave room for a reply, and their ids."""
        context, before = self._generator.context, len(turns)
        wanted = context - min(self._sampling.max_tokens, context // 2)
        ids: list[int] = self._prompter.prompt([*self._opening, *turns])
        while len(ids) > wanted and len(turns) > 1:
            turns = turns[2:]
            ids = self._prompter.prompt([*self._opening, *turns])
        if len(ids) >= context:
            raise Refused(
                f"The message takes {len(ids):,} tokens, and the model sees only {context:,}. "
                "Send a shorter one."
            )
        if len(turns) < before:
            log.info(f"The context is full, so {before - len(turns)} early messages are forgotten.")
        return turns, ids
