"""What a package tells the conformance kit: tiny settings for its plugins."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from treadle.config.recipe import Recipe
from treadle.contracts.component import Component


@dataclass(frozen=True)
class Trial:
    """One way to try a component or a recipe. It should train six steps in a second on a CPU.

    A package lists its trials in a function that takes an empty folder, and that is registered in
    the entry-point group `treadle.trials`. A plugin that has none is tried with its defaults.
    """

    subject: Component | Recipe | Callable[..., object]
    """`conf(X)(...)`, a recipe, or a command."""
    _: KW_ONLY
    overrides: Sequence[str] = ()
    """For the rest of the run, such as the tokenizer that a dataset needs."""
    skip: Mapping[str, str] = field(default_factory=dict)
    """Checks that can't apply, by the names in the report, each with the reason to list."""
    arguments: Sequence[str] | None = None
    """For a command: what to run it with. `RUN` stands for the folder of a tiny finished run."""


def sample_documents(count: int = 200) -> list[str]:
    """Distinct documents of made-up words, some 300 bytes each, and the same in every call."""
    chance = random.Random(0).random
    syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiouéø"]

    def word() -> str:
        length = 1 + int(chance() * 3)
        return "".join(syllables[int(chance() ** 2 * len(syllables))] for _ in range(length))

    def sentence() -> str:
        return " ".join(word() for _ in range(4 + int(chance() * 12))).capitalize() + "."

    return [" ".join(sentence() for _ in range(3 + int(chance() * 6))) for _ in range(count)]
