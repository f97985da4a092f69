"""Tasks whose prompts may begin with solved examples."""

from __future__ import annotations

import random
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, TypeVar

from pydantic import Field

from treadle import LocalPath, Refused
from treadle_plugins.tasks.file_task import FileTask


@dataclass(frozen=True, kw_only=True)
class Question:
    where: str
    """Its file and line."""
    context: str
    solution: str
    """The right continuation, with the space before it."""


Item = TypeVar("Item", bound=Question)


@dataclass(kw_only=True)
class FewShot(FileTask[Item]):
    shots: Annotated[int, Field(ge=0)] = 0
    """How many solved examples come before each item, each followed by a blank line."""
    examples: LocalPath | None = None
    """A file like `path` to draw them from. By default they are the task's other items."""
    seed: int = 0
    """Decides which are drawn."""

    def load(self) -> None:
        self._prompts  # noqa: B018

    @cached_property
    def _prompts(self) -> list[str]:
        """All items get the same examples, which are then computed once for many.

        One more is drawn, for an item that is among them and so would be shown its own answer.
        """
        if not self.shots:
            return [item.context for item in self._items]
        is_whole = self.examples is None and self.limit is None
        pool = self._items if is_whole else self._read(self.examples or self.path, None)
        distinct = list({example.context: example for example in pool}.values())
        random.Random(self.seed).shuffle(distinct)
        drawn, prompts = distinct[: self.shots + 1], []
        for item in self._items:
            others = [each for each in drawn if each.context != item.context][: self.shots]
            if len(others) < self.shots:
                raise Refused(
                    f"task.shots: {self.shots} is more than the {len(others)} other contexts that "
                    f"there are for {item.where}. Lower it, or name a file with task.examples=FILE."
                )
            solved = [each.context + each.solution for each in others]
            prompts.append("\n\n".join([*solved, item.context]))
        return prompts
