"""`treadle.export`."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.errors import Refused, did_you_mean
from treadle.redaction import is_url, without_secrets
from treadle_tools.api.arguments import ModelLike, PathLike, open_model
from treadle_tools.api.train import begin_call
from treadle_tools.inference import exporting
from treadle_tools.recovery import publishing


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """What an export wrote."""

    step: int
    path: str
    """Text, as `from_pretrained` takes it."""
    files: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"step": self.step, "path": self.path, "files": self.files}

    def __str__(self) -> str:
        file = "/model.gguf" if "model.gguf" in self.files else ""
        return f"Exported step {self.step:,} to {self.path}{file}"


def export(
    model: ModelLike,
    out: PathLike,
    *,
    checkpoint: str | int = "last",
    dtype: Literal["fp32", "bf16", "fp16", "q8_0"] | None = None,
    format: str | None = None,
) -> ExportResult:
    """Write a model and its tokenizer into `out`: a new folder or URL, or an earlier export.

    The default `dtype` is the checkpoint's, which loses nothing. An adapter is merged into the
    model, unless `format`, such as `peft`, asks for it alone. The format `gguf` is llama.cpp's,
    and its default `dtype` is bf16.
    """
    begin_call()
    if dtype == "q8_0" and format != "gguf":
        raise Refused("--dtype: q8_0 is a type of GGUF files. Add --format gguf.")
    if dtype not in (None, "q8_0", *exporting.TYPES):
        hint = did_you_mean(str(dtype), exporting.TYPES)
        raise Refused(f"--dtype: there is no type {dtype!r}. {hint}")
    place = os.fspath(out)
    if not is_url(place):
        trained, folder = open_model(model, checkpoint), Path(place).absolute()
        files = exporting.export(trained, folder, dtype, format)
        return ExportResult(step=trained.step, path=str(folder), files=files)
    with publishing.draft_for(place) as folder:
        written = export(model, folder, checkpoint=checkpoint, dtype=dtype, format=format)
    return dataclasses.replace(written, path=without_secrets(place))
