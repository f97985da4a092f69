"""`treadle merge`. It uses only what any package's command may."""

from __future__ import annotations

import json
import logging
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import treadle
from treadle import Refused

if TYPE_CHECKING:
    from treadle_plugins.formats.merging import Ingredient, Merge

log = logging.getLogger("treadle")

RECORD = "treadle_merge.json"
FORMAT = 1


def merge(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="Runs, RUN:STEP, RUN:all for each of its checkpoints, folders or hub names.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    weights: Annotated[
        str | None,
        typer.Option(metavar="W,W...", help="One for each model.", show_default="equal"),
    ] = None,
    add: Annotated[str | None, typer.Option(metavar="MODEL", help="Such as a chat model.")] = None,
    subtract: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Such as that chat model's base.")
    ] = None,
    scale: Annotated[float, typer.Option(help="How much of their difference to add.")] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Average models, and add the difference between two others, into a Hugging Face folder."""
    record = merge_models(models, out, weights, add, subtract, scale)
    out = out.absolute()
    print(json.dumps({"path": str(out), **record}, indent=2) if as_json else f"Merged into {out}")


def merge_models(
    models: Sequence[str],
    out: Path,
    weights: str | None,
    add: str | None,
    subtract: str | None,
    scale: float,
) -> dict[str, Any]:
    """The command's work, which a chain's step does too. Returns the record of the sources."""
    if (add is None) != (subtract is None):
        raise Refused("--add and --subtract go together: --add CHAT_MODEL --subtract ITS_BASE")
    if not math.isfinite(scale):
        raise Refused(f"--scale: {scale} is not a finite number.")
    if out.is_symlink() or (os.path.lexists(out) and (not out.is_dir() or any(out.iterdir()))):
        raise Refused(f"--out: {out} exists already. Choose a new or empty folder.")
    labels = [label for model in models for label in _expanded(model)]
    shares = _shares(weights, len(labels))
    if len(labels) == 1 and add is None:
        if labels != list(models):
            raise Refused(
                f"There is nothing to merge: the run has kept only {labels[0]}. To keep more, "
                "train with callbacks.checkpoint.every and callbacks.checkpoint.keep_last."
            )
        raise Refused("There is nothing to merge. Name another model, or --add and --subtract.")
    from treadle_plugins.formats.merging import Merge

    out = out.absolute()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        named = [*labels, *([add, subtract] if add and subtract else [])]
        opened = [_opened(label, Path(scratch, str(i))) for i, label in enumerate(named)]
        plan = Merge(
            models=opened[: len(labels)],
            weights=shares,
            difference=(opened[-2], opened[-1]) if add else None,
            scale=scale,
        )
        plan.check()
        (draft := Path(scratch, "merged")).mkdir()
        plan.write_weights(draft / "model.safetensors")
        _write_configs(plan, draft)
        record = _record(plan)
        _write(draft / RECORD, record)
        draft.rename(out)
    return record


def _shares(text: str | None, count: int) -> list[float]:
    try:
        weights = [float(word) for word in text.split(",")] if text else [1.0] * count
    except ValueError:
        weights = []
    if len(weights) != count or not all(0 < weight < math.inf for weight in weights):
        raise Refused(f"--weights: give {count} number(s) above 0, one for each model, not {text}.")
    return [weight / sum(weights) for weight in weights]


def _run_in(label: str) -> tuple[treadle.RunFolder | None, str]:
    """The run and the checkpoint that `RUN` or `RUN:STEP` names, if it names one."""
    for path, which in ((label, "last"), label.rpartition(":")[::2]):
        if path and (run := treadle.RunFolder(Path(path).absolute())).exists():
            return run, which
    return None, ""


def _expanded(label: str) -> list[str]:
    run, which = _run_in(label)
    if run is None or which != "all":
        return [label]
    if not (saved := run.checkpoints.list()):
        raise Refused(f"{run.path} has no checkpoint.")
    return [f"{label.removesuffix(':all')}:{checkpoint.step}" for checkpoint in saved]


def _opened(label: str, scratch: Path) -> Ingredient:
    """A run is exported first, so that all have transformers' names for their tensors."""
    from treadle_plugins.formats.merging import Ingredient
    from treadle_plugins.models.huggingface.source import Source

    run, which = _run_in(label)
    name = treadle.export(run, scratch, checkpoint=which).path if run else label
    ingredient = Ingredient(label, Source(name, None))
    try:
        ingredient.source.config, ingredient.tensors, ingredient.codec  # noqa: B018
    except Refused as error:
        raise Refused(error.reason) from None
    return ingredient


def _write_configs(plan: Merge, folder: Path) -> None:
    """The frame's, with the chat template and the stop tokens of a chat model that is added."""
    from treadle_plugins.models.huggingface.tokenizer_files import save_tokenizer

    frame = plan.frame
    config, generation = dict(frame.source.config), dict(frame.source.generation)
    definition = frame.codec.definition
    chat = plan.difference[0] if plan.difference else None
    if chat and (template := chat.codec.definition.config.get("chat_template")):
        theirs = chat.codec.definition
        stops = dict.fromkeys([*_stop_tokens(chat), *_stop_tokens(frame)])
        if missing := [token for token in stops if token not in definition.ids]:
            raise Refused(
                f"{chat.label} ends its turns with {missing[0]}, which {frame.label} doesn't have."
            )
        roles = {role: theirs.named(role) for role in ("bos_token", "eos_token")}
        roles = {role: token for role, token in roles.items() if token in definition.ids}
        settings = {**definition.config, **roles, "chat_template": template}
        definition = replace(definition, config=settings, stops=tuple(stops))
        generation["eos_token_id"] = [definition.ids[token] for token in stops]
    chatting = [m for m in plan.models if m.codec.definition.config.get("chat_template")]
    if chatting and not definition.config.get("chat_template"):
        log.warning(
            "The merged model can't chat: it takes the tokenizer of the first model with the "
            "largest vocabulary, and that has no chat template. If the vocabularies are of one "
            "size, name the chat model first."
        )
    _write(folder / "config.json", config)
    if generation:
        _write(folder / "generation_config.json", generation)
    is_causal = not any("MaskedLM" in name for name in config.get("architectures") or ())
    save_tokenizer(type(frame.codec)(definition), folder, config, is_causal)


def _stop_tokens(model: Ingredient) -> list[str]:
    given = (model.source.config | model.source.generation).get("eos_token_id")
    tokens = {index: token for token, index in model.codec.definition.ids.items()}
    return [tokens[i] for i in (given if isinstance(given, list) else [given]) if i in tokens]


def _record(plan: Merge) -> dict[str, Any]:
    def described(model: Ingredient) -> dict[str, Any]:
        source = model.source
        return {"model": model.label, "commit": source.commit, "fingerprint": source.fingerprint()}

    pairs = zip(plan.models, plan.weights, strict=True)
    record: dict[str, Any] = {"format": FORMAT}
    record["models"] = [described(model) | {"weight": weight} for model, weight in pairs]
    if plan.difference:
        added, subtracted = map(described, plan.difference)
        record |= {"add": added, "subtract": subtracted, "scale": plan.scale}
    return record


def _write(path: Path, value: object) -> None:
    from treadle_plugins.models.huggingface.source import write_json

    write_json(path, value)
