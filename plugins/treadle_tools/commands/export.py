"""`treadle export`."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

from treadle_tools.commands.arguments import (
    CheckpointOption,
    JsonOption,
    ModelArgument,
    print_result,
)


def export(
    run: ModelArgument,
    out: Annotated[
        str, typer.Argument(metavar="OUT", help="A new folder or URL, or an earlier export.")
    ],
    checkpoint: CheckpointOption = "last",
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16", "q8_0"] | None,
        typer.Option(
            help="The default is the checkpoint's, or bf16 for GGUF, which also has q8_0."
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(help="`gguf` for llama.cpp, or `peft` for a LoRA adapter alone."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model and its tokenizer into a folder that other programs load."""
    from treadle_tools.api.export import export

    print_result(export(run, out, checkpoint=checkpoint, dtype=dtype, format=format), as_json)
