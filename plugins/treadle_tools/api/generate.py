"""`treadle.generate`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.config.overrides import Overrides, as_lines
from treadle.errors import Refused
from treadle_tools.api.arguments import ModelLike, open_model
from treadle_tools.api.train import begin_call


@dataclass(frozen=True, kw_only=True)
class GenerateResult:
    """What a model wrote. `print` it for the text of `treadle generate`."""

    step: int
    prompt: str
    continuations: list[str]
    """One for each sample, without the prompt."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return "\n---\n".join(self.prompt + text for text in self.continuations)


def generate(
    model: ModelLike,
    prompt: str = "",
    overrides: Overrides = (),
    *,
    checkpoint: str | int = "last",
    max_tokens: int = 128,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float = 1.0,
    samples: int = 1,
    seed: int = 0,
    on_text: Callable[[int, str], None] | None = None,
) -> GenerateResult:
    """Continue a prompt with a model. A `temperature` of 0 takes the likeliest token.

    `on_text` is given the sample's index and each piece of its text, as soon as that is drawn.
    """
    begin_call()
    if not isinstance(prompt, str):
        raise Refused(f"--prompt: {prompt!r:.40} is not one text. Make a call for each prompt.")
    if prompt != prompt.encode(errors="replace").decode():
        raise Refused("--prompt: it is not valid UTF-8.")
    if samples < 1:
        raise Refused(f"--samples: {samples} is less than 1.")

    from treadle_tools.inference.generation import Sampling, TextGenerator  # Imports torch.

    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
    )
    trained = open_model(model, checkpoint, as_lines(overrides))
    generator = TextGenerator(trained, seed)
    ids = generator.prompt_ids(prompt)
    continuations = [""] * samples
    for index in range(samples):
        for piece in generator.text(ids, sampling):
            continuations[index] += piece
            if on_text:
                on_text(index, piece)
    return GenerateResult(step=trained.step, prompt=prompt, continuations=continuations)
