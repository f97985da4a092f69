"""`treadle eval`, `generate` and `export`."""

from __future__ import annotations

import enum
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from treadle.cli.arguments import JsonOption, RunArgument, print_json, run_folder
from treadle.errors import Refused

if TYPE_CHECKING:
    from treadle.contracts.dataset import Split

app = typer.Typer()

CheckpointOption: TypeAlias = Annotated[
    str,
    typer.Option(
        "--checkpoint",
        metavar="last|best|start|STEP",
        help="Which weights. start is the model before training.",
    ),
]


class HeldOut(enum.StrEnum):
    validation = "validation"
    test = "test"


class WeightType(enum.StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


@app.command("eval")
def evaluate(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OVERRIDE]...", help="Such as train.seq_len=512 or data.field=body."
        ),
    ] = None,
    checkpoint: CheckpointOption = "last",
    split: Annotated[HeldOut, typer.Option(help="Which split of the run's data.")] = (
        HeldOut.validation
    ),
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Use all of this file, folder or pattern. Repeatable."),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="Use a fixed subset of this size, and not all.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a run's loss, perplexity and bits per byte."""
    from treadle.inference.scoring import describe, files_as_validation, score
    from treadle.inference.trained import Trained

    folder = run_folder(run)
    if data and split is HeldOut.test:
        raise Refused("--split: the files of --data are used whole, so leave it out.")
    changes = [*(files_as_validation(folder, data) if data else ()), *(overrides or ())]
    trained = Trained.open(folder, checkpoint, changes)
    name: Split = "test" if split is HeldOut.test else "validation"
    if not (figures := score(trained, [name], tokens).get(name)):
        raise Refused(
            "--data: these files hold no text."
            if data
            else f"--split: the run's {name} split is empty. Name other files with --data."
        )
    if as_json:
        print_json({"step": trained.step, "split": None if data else name, "data": data, **figures})
    else:
        print(describe(f"step {trained.step:,}, {', '.join(data or [name])}", figures))


@app.command()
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
    from treadle.inference.trained import Trained

    numbers = {"temperature": temperature, "top-p": top_p, "repetition-penalty": repetition_penalty}
    for name, value in numbers.items():
        if not math.isfinite(value or 0):
            raise Refused(f"--{name}: {value} is not a finite number.")
    if prompt != prompt.encode(errors="replace").decode():
        raise Refused("--prompt: it is not valid UTF-8.")
    trained = Trained.open(run_folder(run), checkpoint, overrides or ())

    from treadle.inference.generation import Sampling, Writer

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


@app.command()
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder, or an earlier export.")],
    checkpoint: CheckpointOption = "last",
    dtype: Annotated[
        WeightType | None,
        typer.Option(help="The default is the checkpoint's, which loses nothing."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run's model and tokenizer into a folder that other programs load."""
    from treadle.inference import exporting
    from treadle.inference.trained import Trained

    trained = Trained.open(run_folder(run), checkpoint)
    files = exporting.export(trained, out.absolute(), dtype.value if dtype else None)
    if as_json:
        print_json({"step": trained.step, "path": str(out.absolute()), "files": files})
    else:
        print(f"Exported step {trained.step:,} to {out}")
