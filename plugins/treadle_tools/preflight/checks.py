"""Gathers findings: each component's own, and those that concern several."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from treadle.config.tree import walk
from treadle.contracts.component import Finding
from treadle.errors import Refused
from treadle_tools.phases.sources import FlatDealer, key_of
from treadle_tools.preflight import parent, phases, resources, sources

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

_SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|JWT|(API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.IGNORECASE
)


def run(plan: Plan, slots: Sequence[str] | None = None) -> list[Finding]:
    """All findings, or only those of the components in `slots`. Bad data ends it at once."""
    findings: list[Finding] = []
    # The rest assume a tokenizer and a model that can be built.
    for slot in slots or ("data", "tokenizer", "model"):
        findings += _own(plan, slot)
        if _has_error(findings):
            return findings
    return findings if slots else findings + _the_rest(plan, data_is_sound=True)


def survey(plan: Plan) -> tuple[Plan | None, list[Finding]]:
    """As much as can be found out in spite of errors, and the plan if its network can be built."""
    data, findings = _own(plan, "data"), _own(plan, "tokenizer")
    try:
        plan.vocab_size  # noqa: B018
    except Refused as error:
        try:
            size = plan.model.pretrained_vocab_size()
        except Refused:
            size = None
        if size is None:
            return None, data + (findings or [_finding(error)])
        if not _has_error(findings):
            message = f"this plan assumes the model's {size:,} tokens, but training would stop at "
            findings.append(Finding("warning", "tokenizer", f"{message}{error}"))
        plan = plan.replace(assumed_vocab_size=size)
    findings = data + findings + _own(plan, "model")
    try:
        plan.network  # noqa: B018
    except Refused as error:
        return None, list(dict.fromkeys([*findings, _finding(error)]))
    return plan, findings + _the_rest(plan, data_is_sound=not _has_error(data))


def _own(plan: Plan, slot: str) -> list[Finding]:
    parts = [part for key, part in plan.components() if key.partition(".")[0] == slot]
    return _gather(partial(part.check, plan) for part in parts)


def _the_rest(plan: Plan, data_is_sound: bool) -> list[Finding]:
    slots = [slot for slot in plan.config.tree if slot not in ("data", "tokenizer", "model")]
    general = [*_CHECKS, *(_DATA_CHECKS if data_is_sound else ())]
    found = [finding for slot in slots for finding in _own(plan, slot)]
    return list(dict.fromkeys(found + _gather(partial(check, plan) for check in general)))


def _has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)


def _finding(error: Refused) -> Finding:
    return Finding("error", error.key or "run", error.reason)


def _gather(checks: Iterable[Callable[[], Iterable[Finding]]]) -> list[Finding]:
    findings: list[Finding] = []
    for check in checks:
        try:
            findings += check()
        except Refused as error:
            findings.append(_finding(error))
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


def _stages(plan: Plan) -> Iterator[Finding]:
    for stage in plan.stages.values():
        yield from stage.check(plan)


def _precision(plan: Plan) -> Iterator[Finding]:
    if plan.precision == "fp8" and plan.hardware.capability < (8, 9):
        message = f"fp8 needs a GPU of compute capability 8.9 or more, not {plan.hardware.name}."
        fix = "train.precision=auto" + (" train.fp8_head=false" if plan.train.fp8_head else "")
        yield Finding("error", "train.precision", message, fix)
    if plan.train.fp8_head and plan.precision != "fp8":
        message = f"it needs train.precision=fp8, and this run is in {plan.precision}."
        has_fp8 = plan.hardware.capability >= (8, 9)
        fix = "train.precision=fp8" if has_fp8 else "train.fp8_head=false"
        yield Finding("error", "train.fp8_head", message, fix)
    if plan.precision == "fp32" and plan.optimizer.weight_precision == "bf16":
        message = "the optimizer keeps its weights in bf16, so fp32 arithmetic is not available."
        yield Finding("error", "train.precision", message, "train.precision=bf16")


def _batch(plan: Plan) -> Iterator[Finding]:
    batch, ranks = plan.train.global_batch, plan.layout.data_ranks
    if batch % ranks:
        message = f"{ranks} ranks don't divide {batch}, so some will run empty sequences."
        fix = f"train.global_batch={plan.rank_batch * ranks}"
        yield Finding("warning", "train.global_batch", message, fix)


def _phase_sizes(plan: Plan) -> Iterator[Finding]:
    def check(sized: Plan) -> list[Finding]:
        own = (_model_fits_objective, _batch, resources.device_memory)
        parts = (sized.objective.check, sized.strategy.check)
        return _gather(partial(each, sized) for each in (*parts, *own))

    return phases.sizes(plan, check)


def _shorter_phases(plan: Plan) -> Iterator[Finding]:
    """Chats that fit the recipe's sequences may be too long for a phase's."""

    def check(sized: Plan) -> list[Finding]:
        stretches = [each for each in plan.stretches if each.seq_len == sized.train.seq_len]
        drawn = {name for s in stretches for name in FlatDealer(plan.data, s.data_phase).counts(0)}
        keys = {key_of(name) for name in drawn}
        parts = [part for key, part in plan.components() if key in keys]
        is_shorter = sized.train.seq_len < plan.train.seq_len
        return _gather(partial(part.check, sized) for part in parts) if is_shorter else []

    usual = _own(plan, "data") if plan.train.phases else []
    return phases.sizes(plan, lambda sized: usual if sized is plan else check(sized))


def _learning_rate(plan: Plan) -> Iterator[Finding]:
    # Small models are pretrained at 6e-4 and more, and those of billions at 1.5e-4 and more.
    limit, usual = (5e-4, "1e-4") if plan.parameter_count < 10**9 else (1e-4, "1e-5")
    # Adapters and new rows, which are a small part of a model, take higher rates.
    trains_most = plan.trained_count > plan.parameter_count / 4
    if plan.model.starts_pretrained and trains_most and plan.optimizer.lr > limit:
        message = (
            f"{plan.optimizer.lr:g} is a rate for training from scratch. It is likely to wipe out "
            "much of what the pretrained weights know."
        )
        yield Finding("warning", "optimizer.lr", message, f"optimizer.lr={usual}")


def _intervals(plan: Plan) -> Iterator[Finding]:
    every, steps = plan.train.eval_every, plan.steps
    if every and steps and every > steps and plan.train.eval_tokens != 0:
        message = f"{every} never comes in a run of {steps} steps: only its ends are validated."
        yield Finding("warning", "train.eval_every", message, f"train.eval_every={-(-steps // 10)}")


def _environment(plan: Plan) -> Iterator[Finding]:
    """The launcher's settings are written to config.yaml, job scripts and trackers."""
    advice = "Export it in your shell instead: every stage inherits it, and it is never written."
    for name in plan.launcher.env:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            yield Finding("error", "launcher.env", f"{name!r} is not the name of a variable.")
        elif _SECRET.search(name):
            yield Finding("error", f"launcher.env.{name}", f"this looks like a secret. {advice}")
    secrets = {v: name for name, v in os.environ.items() if _SECRET.search(name) and len(v) >= 12}
    for key, setting in plan.config.tree["launcher"].items():
        texts = [text for text in walk(setting) if isinstance(text, str)]
        for value, name in secrets.items():
            if name not in plan.launcher.env and any(value in text for text in texts):
                yield Finding("error", f"launcher.{key}", f"this holds ${name}'s value. {advice}")


_CHECKS = (
    _model_fits_objective, _stages, _precision, _batch, _learning_rate, _intervals, _environment,
    parent.fits, resources.device_memory, resources.host, resources.disk,
    phases.timing, _phase_sizes,
)  # fmt: skip
_DATA_CHECKS = (sources.splits, sources.repetition, phases.reading, _shorter_phases)
