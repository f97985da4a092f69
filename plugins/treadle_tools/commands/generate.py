"""`treadle generate`."""

from __future__ import annotations

import shlex
import sys
from typing import Annotated

import typer

from treadle.errors import Refused
from treadle_tools.commands.arguments import CheckpointOption, JsonOption, ModelArgument, print_json
from treadle_tools.inference.terminal import inert


def generate(
    run: ModelArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="Such as train.precision=fp32."),
    ] = None,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    checkpoint: CheckpointOption = "last",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw from the K likeliest.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Draw from the likeliest that sum to P.")
    ] = None,
    repetition_penalty: Annotated[
        float, typer.Option(min=0.01, help="Above 1, tokens already seen become less likely.")
    ] = 1.0,
    samples: Annotated[int, typer.Option(min=1, help="How many continuations.")] = 1,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Decides the draws.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Continue a prompt with a model."""
    for word in overrides or ():
        if "=" not in word and not word.startswith("~"):
            raise Refused(f"To continue a text, give it as an option: --prompt {shlex.quote(word)}")
    from treadle_tools.api.generate import generate

    begun: set[int] = set()

    def show(index: int, piece: str) -> None:
        if index not in begun:
            print(f"\n---\n{prompt}" if begun else prompt, end="")
            begun.add(index)
        print(inert(piece) if sys.stdout.isatty() else piece, end="", flush=True)

    result = generate(
        run,
        prompt,
        overrides or (),
        checkpoint=checkpoint,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        samples=samples,
        seed=seed,
        on_text=None if as_json else show,
    )
    if as_json:
        print_json(result.to_dict())
    else:
        print()
