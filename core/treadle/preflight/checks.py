"""Gathers findings: each component's own, and those that concern several."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from treadle.contracts.component import Finding
from treadle.errors import Refused

if TYPE_CHECKING:
    from treadle.plan import Plan

# The rest assume a tokenizer and a model that can be built.
FOUNDATIONS = ("data", "tokenizer", "model")


def run(plan: Plan, slots: Sequence[str] | None = None) -> list[Finding]:
    """All findings, or only those of the components in `slots`."""
    components = [(key.partition(".")[0], part) for key, part in plan.components()]
    findings: list[Finding] = []
    for slot in slots or FOUNDATIONS:
        findings += _gather(partial(part.check, plan) for s, part in components if s == slot)
        if any(finding.level == "error" for finding in findings):
            return findings
    if slots is None:
        rest = [partial(part.check, plan) for slot, part in components if slot not in FOUNDATIONS]
        findings += _gather([*rest, *(partial(check, plan) for check in _CHECKS)])
    return findings


def _gather(checks: Iterable[Callable[[], Iterable[Finding]]]) -> list[Finding]:
    findings: list[Finding] = []
    for check in checks:
        try:
            findings += check()
        except Refused as error:
            key, colon, message = str(error).partition(": ")
            named = colon and " " not in key
            findings.append(Finding("error", *((key, message) if named else ("run", str(error)))))
    return list(dict.fromkeys(findings))


def _model_fits_objective(plan: Plan) -> Iterator[Finding]:
    structure, seq_len = plan.network.structure, plan.train.seq_len
    if structure.causal and not plan.objective.causal:
        yield Finding("error", "objective", "this needs an encoder, but the model is causal.")
    if plan.objective.causal and not structure.causal:
        message = "this predicts the next token, but the model is an encoder and would see it."
        yield Finding("error", "objective", message)
    if structure.max_positions is not None and seq_len > structure.max_positions:
        message = f"{seq_len} is longer than the model's {structure.max_positions} positions."
        yield Finding("error", "train.seq_len", message, f"train.seq_len={structure.max_positions}")


def _precision(plan: Plan) -> Iterator[Finding]:
    if plan.precision == "fp8" and plan.hardware.capability < (8, 9):
        message = f"fp8 needs a GPU of compute capability 8.9 or more, not {plan.hardware.name}."
        yield Finding("error", "train.precision", message, "train.precision=auto")
    if plan.precision == "fp32" and plan.optimizer.weight_precision == "bf16":
        message = "the optimizer keeps its weights in bf16, so fp32 arithmetic is not available."
        yield Finding("error", "train.precision", message, "train.precision=bf16")


def _batch(plan: Plan) -> Iterator[Finding]:
    batch, ranks = plan.train.global_batch, plan.layout.data_ranks
    if batch % ranks:
        message = f"{ranks} ranks don't divide {batch}, so some will run empty sequences."
        fix = f"train.global_batch={plan.rank_batch * ranks}"
        yield Finding("warning", "train.global_batch", message, fix)


def _splits(plan: Plan) -> Iterator[Finding]:
    if plan.prepared is None:
        return
    if not len(plan.samples("train")):
        yield Finding("error", "data", "the training split is empty.")
    if plan.train.eval_tokens != 0 and not len(plan.samples("validation")):
        yield Finding("warning", "data", "the validation split is empty, so there is no val/loss.")


def _parent(plan: Plan) -> Iterator[Finding]:
    from treadle.checkpoints.catalog import Checkpoints, parent_checkpoint

    if plan.run.parent is None or Checkpoints(plan.config.dir / "checkpoints").list():
        return
    parent = parent_checkpoint(plan.run.parent)
    if plan.steps is not None and plan.steps <= parent.step:
        message = f"the run goes on from its parent's step {parent.step}, so it must be longer."
        yield Finding("error", "train.steps", message, f"train.steps={2 * parent.step}")
    if plan.codec is None:
        return
    if parent.manifest["fingerprints"]["tokenizer"] != plan.codec.fingerprint():
        yield Finding("error", "run.parent", "that run used another tokenizer.")
        return
    saved = parent.manifest["shapes"]
    for name, parameter in plan.network.named_parameters():
        if saved.get(name) != list(parameter.shape):
            message = f"{name} is {saved.get(name, 'absent')} there, {list(parameter.shape)} here."
            yield Finding("error", "run.parent", f"that run has another model: {message}")
            return


_CHECKS = (_model_fits_objective, _precision, _batch, _splits, _parent)
