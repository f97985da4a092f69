"""`treadle generate`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.errors import Refused
from treadle_tools.commands.arguments import JsonOption, RunArgument, print_json, run_folder

if TYPE_CHECKING:
    pass
from treadle_tools.commands.arguments import CheckpointOption


def generate(
    run: RunArgument,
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
    """Continue a prompt with a run's model."""
    from treadle_tools.inference.trained import Trained

    numbers = {"temperature": temperature, "top-p": top_p, "repetition-penalty": repetition_penalty}
    for name, value in numbers.items():
        if not math.isfinite(value or 0):
            raise Refused(f"--{name}: {value} is not a finite number.")
    if prompt != prompt.encode(errors="replace").decode():
        raise Refused("--prompt: it is not valid UTF-8.")
    trained = Trained.open(run_folder(run), checkpoint, overrides or ())

    from treadle_tools.inference.generation import Sampling, Writer

    writer = Writer(trained, seed)
    ids = writer.prompt_ids(prompt)
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
    )
    if as_json:
        texts = ["".join(writer.text(ids, sampling)) for _ in range(samples)]
        print_json({"step": trained.step, "prompt": prompt, "continuations": texts})
        return
    for index in range(samples):
        print("\n---\n" * (index > 0) + prompt, end="", flush=True)
        for piece in writer.text(ids, sampling):
            print(piece, end="", flush=True)
    print()
