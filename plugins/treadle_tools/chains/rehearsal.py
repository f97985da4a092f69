"""Checks every step of a chain before the first has run.

A step whose starting model doesn't exist yet is checked with a stand-in. No step changes an
architecture, so that is the model from which the weights will descend, with the tokenizer that
they will have.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle import tools
from treadle.config.resolved import Config
from treadle.config.tree import PLUGIN, TARGET, Node
from treadle.contracts.component import Finding
from treadle.contracts.hardware import Hardware
from treadle.errors import Refused
from treadle.job.job import Job
from treadle.plan.inherited import Ready
from treadle.plan.plan import Plan
from treadle.store.folder import RunFolder
from treadle_tools.api.arguments import folder_of, pretrained_name
from treadle_tools.chains import comparison
from treadle_tools.chains.links import Link, RunLink, WorkLink
from treadle_tools.chains.record import read_record
from treadle_tools.chains.resolved import ResolvedChain
from treadle_tools.chains.routing import with_step
from treadle_tools.chains.steps import Evaluate, Export, models_of
from treadle_tools.chains.work import model_and_checkpoint
from treadle_tools.preflight import checks, summary

_ANY_VOCABULARY = 512
"""Shapes are compared at one size of vocabulary, since rows are matched by token."""


@dataclass(frozen=True)
class Expected:
    """The plans whose architecture, and whose tokenizer, a model has or will have."""

    model: Plan
    tokenizer: Plan


@dataclass
class Rehearsal:
    chain: ResolvedChain
    hardware: Hardware | None = None
    prepares: bool = False
    """Whether to read and encode all data, with a stand-in's tokenizer where need be."""
    downloads: bool = False
    """Whether to fetch and check the weights of the models that steps name. It needs `prepares`."""
    only_inputs: bool = False
    """Whether to ask nothing of this machine, and to go on as if no step had begun."""
    findings: list[Finding] = field(default_factory=list)
    summaries: dict[str, dict[str, Any]] = field(default_factory=dict)
    expected: dict[str, Expected] = field(default_factory=dict)
    """By step. One that has failed its check, or gives no model, is absent."""
    outside: dict[str, Plan] = field(default_factory=dict)
    """The models that steps name and don't make."""

    def run(self) -> Rehearsal:
        for name, link in self.chain.links.items():
            needs = [link.start] if isinstance(link, RunLink) else link.needs.values()
            is_done = link.is_done and not self.only_inputs
            kind = "train" if isinstance(link, RunLink) else type(link.step).__name__.lower()
            self.summaries[name] = {"kind": kind, "dir": str(link.folder), "done": is_done}
            if any(need and need.name not in self.expected for need in needs):
                message = "it can be checked once the steps that it needs pass."
                self.findings.append(Finding("note", name, message))
                continue
            try:
                found = list(self._check(link, is_done))
            except Refused as error:
                found = [Finding("error", error.key or "", error.reason)]
            self.findings += [_in_step(finding, name) for finding in found]
        self.findings += _launchers_agree(self.chain)
        try:
            if not self.only_inputs:
                read_record(self.chain.folder)
        except Refused as error:
            self.findings.append(Finding("error", "run.dir", error.reason))
        return self

    @property
    def summary(self) -> dict[str, Any]:
        return {"dir": str(self.chain.folder), "chain": self.summaries}

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    def refuse_errors(self) -> None:
        if self.errors:
            raise Refused("\n".join(map(str, self.errors)))

    def _check(self, link: Link, is_done: bool) -> Iterator[Finding]:
        if isinstance(link, WorkLink):
            yield from self._check_work(link, is_done)
            return
        job = Job(link.config, hardware=self.hardware)
        if is_done:
            done = Plan.open(job.folder)
            self.expected[link.name] = Expected(done, done)
            return
        if not self.only_inputs:
            job.check_folder()
            refuse_outdated(link)
        is_stand_in = link.start is not None and (self.only_inputs or not link.is_ready)
        if link.start and is_stand_in:
            job.plan = _stand_in(job.plan, link.start, self.expected[link.start.name])
        if self.prepares:
            found = checks.run(job.plan, ("data", "tokenizer"))
            if errors := [finding for finding in found if finding.level == "error"]:
                yield from errors
                return
            job.prepare_data()
        plan: Plan | None = job.plan
        if self.only_inputs:
            found = checks.run(job.plan, ("model",))
        else:
            plan, found = checks.survey(job.plan)
        # A stand-in's rows differ from its tokenizer's, and the real model's won't.
        yield from (f for f in found if not (is_stand_in and f.level == "note"))
        if plan is None:
            return
        if self.downloads and plan.codec and not any(f.level == "error" for f in found):
            plan.model.prepare(plan.codec)
            plan.prepare_frozen()
        self.expected[link.name] = Expected(plan, plan)
        if not self.only_inputs:
            self.summaries[link.name]["plan"] = summary.summarize(plan)

    def _check_work(self, link: WorkLink, is_done: bool) -> Iterator[Finding]:
        step = link.step
        if is_done:
            if link.gives_model:
                plan = _plan_of(str(link.result))
                self.expected[link.name] = Expected(plan, plan)
            return
        models = {name: self._model(link, name) for name in models_of(step)}
        if isinstance(step, Evaluate):
            yield from self._check_evaluation(step)
            return
        for name, model in models.items():
            if not model.model.model.exports:
                kind = type(model.model.model).__name__
                raise Refused(f"the model of {name} ({kind}) does not implement export().")
        if isinstance(step, Export):
            self._check_format(step, models[step.model])
            self.expected[link.name] = models[step.model]
            return
        frame = max(step.models, key=lambda name: models[name].model.vocab_size)
        for name, model in models.items():
            if fault := _mismatch(models[frame].model, model.model):
                raise Refused(f"{frame} and {name} can't be merged: {fault}.")
        # A merge takes the added model's chat template, so that tokenizer stands in best.
        tokenizer = models[step.add or frame].tokenizer
        self.expected[link.name] = Expected(models[frame].model, tokenizer)

    def _model(self, link: WorkLink, name: str) -> Expected:
        if link.models[name] != name:
            return self.expected[name.partition(":")[0]]
        if name not in self.outside:
            plan = _plan_of(name)
            if self.downloads and pretrained_name(name):
                plan = plan.replace(codec=plan.tokenizer.build(()))
                assert plan.codec is not None
                plan.model.prepare(plan.codec)
            self.outside[name] = plan
        return Expected(self.outside[name], self.outside[name])

    def _check_evaluation(self, step: Evaluate) -> Iterator[Finding]:
        for name in step.held_out:
            plan = self.expected[name].model
            if plan.prepared is not None and not len(plan.samples("test")):
                message = (
                    f"the data of {name} has an empty test split. Give it a share, as in "
                    f"{name}.data.split=80,10,10, or in a blend give each source one."
                )
                yield Finding("error", "held_out", message)
            if plan.objective.frozen_models():
                yield Finding("error", "held_out", f"the objective of {name} has no bits per byte.")
        comparison.read_tasks(step)
        self.chain.runs[0].config.override(comparison.model_overrides(step))

    def _check_format(self, step: Export, model: Expected) -> None:
        adapter = model.model.adapter
        if step.format == "gguf":
            try:
                codec = model.tokenizer.known_codec
            except Refused:  # The step that it belongs to has said so.
                codec = None
            tools.load("foresee_gguf")(model.model.model, codec)
        elif step.format and step.format not in (adapter.formats if adapter else ()):
            choices = ", ".join(["gguf", *(adapter.formats if adapter else ())])
            raise Refused(
                f"format: {step.model} can be written as {choices}, not {step.format}. "
                "For a Hugging Face folder, give no format."
            )


def lines_of(plan: Mapping[str, Any]) -> Iterator[str]:
    """`Rehearsal.summary`, as `treadle check` prints it."""
    yield f"Chain in {plan['dir']}"
    for number, (name, step) in enumerate(plan["chain"].items(), 1):
        yield f"\n{number}. {name}: {step['kind']}{' (done)' if step['done'] else ''}"
        if "plan" in step:
            yield from (f"   {line}" for line in summary.lines(step["plan"]))


def refuse_outdated(link: RunLink) -> None:
    """A run that began from a parent which has since been deleted and trained again."""
    own = RunFolder(link.folder)
    if not (isinstance(link.start, RunLink) and own.exists()) or link.config.run.remote:
        return
    parent = RunFolder(link.start.folder)
    if not parent.exists() or parent.manifest()["created"] > own.manifest()["created"]:
        raise Refused(
            f"it began from an earlier run of {link.start.name}, which is gone. Put that back, or "
            f"to redo this step too, delete {link.folder}"
        )


def _plan_of(model: str) -> Plan:
    """Of a run, a Hugging Face folder or a name on the hub. It reads no weights."""
    model = model_and_checkpoint(model)[0]
    if (name := pretrained_name(model)) is None:
        folder = folder_of(model)
        stored = folder.config()
        return Plan.open(folder, dataclasses.replace(stored, tree=stored.tree | {"callbacks": {}}))
    try:
        plan = Plan.of(Config.resolve(tools.load("pretrained")(name)))
        return plan.replace(assumed_vocab_size=plan.model.pretrained_vocab_size())
    except Refused as error:
        raise Refused(error.reason.replace("model.pretrained=", "")) from None


def _stand_in(plan: Plan, start: Link, expected: Expected) -> Plan:
    """`plan`, as if it began from what its start begins from."""
    tree, origin = plan.config.tree, expected.model
    model = tree["model"]
    if isinstance(start, WorkLink) or model.get("pretrained") == start.config.tree["model"].get(
        "pretrained"
    ):
        model = _model_like(plan.config, origin.config.tree["model"], start)
    run = tree["run"] | {"parent": None, "inherit": "all"}
    changes = {"model": model, "tokenizer": expected.tokenizer.config.tree["tokenizer"], "run": run}
    config = dataclasses.replace(plan.config, tree=tree | changes)
    plan = Plan.of(
        config, assumed_hardware=plan.assumed_hardware, assumed_vocab_size=origin.vocab_size
    )
    if codec := expected.tokenizer.codec:
        plan = plan.replace(tokenizer=Ready(codec))
    # An export records its number of positions. A checkpoint leaves that to the settings.
    compared = plan.replace(train=origin.train) if isinstance(start, WorkLink) else plan
    is_other_kind = isinstance(start, RunLink) and type(plan.model) is not type(origin.model)
    if fault := "it is of another kind" if is_other_kind else _mismatch(compared, origin):
        raise Refused(f"model: it differs from that of {start.name}: {fault}.")
    return plan


def _model_like(config: Config, origin: Node, start: Link) -> Node:
    """The run's own model settings, with the architecture of `origin`."""
    own: Node = config.tree["model"]
    if origin.get("pretrained"):
        return own | {key: origin[key] for key in ("pretrained", "revision") if key in origin}
    if isinstance(start, RunLink) and not own.get("pretrained"):
        return own
    if own.get(PLUGIN) == "treadle:hf":  # It takes any architecture.
        return origin
    if any(own.get(key) != origin.get(key) for key in (PLUGIN, TARGET)):
        raise Refused(f"model: it is of another kind than that of {start.name}.")
    given = {key: value for key, value in own.items() if f"model.{key}" in config.identity}
    return origin | given | {k: own[k] for k in ("adapter", "freeze")} | {"pretrained": None}


def _mismatch(one: Plan, other: Plan) -> str | None:
    """The first tensor in which two models differ. Two plugins may name the same ones otherwise."""
    if type(one.model) is not type(other.model):
        kinds = [type(plan.model).__name__ for plan in (one, other)]
        return None if "HF" in kinds else f"one is a {kinds[0]} and the other a {kinds[1]}"
    ours, theirs = _shapes(one), _shapes(other)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            shapes = (each.get(name, "absent") for each in (ours, theirs))
            return "{} is {} and {}".format(name, *shapes)
    return None


def _shapes(plan: Plan) -> dict[str, list[int]]:
    import torch

    with torch.device("meta"):
        network = plan.model.build(_ANY_VOCABULARY, plan.train.seq_len)
    network.tie()
    return {name: list(parameter.shape) for name, parameter in network.named_parameters()}


def _launchers_agree(chain: ResolvedChain) -> Iterator[Finding]:
    launchers = {link.name: link.config.build("launcher") for link in chain.runs}
    first = next(iter(launchers.values()))
    for name, launcher in launchers.items():
        if (launcher.submits or first.submits) and type(launcher) is not type(first):
            message = "either all steps go to one scheduler or none does. Give `launcher` no step."
            yield Finding("error", f"{name}.launcher", message)


def _in_step(finding: Finding, step: str) -> Finding:
    key = f"{step}.{finding.key}" if finding.key else step
    message, fix = (with_step(text, step) for text in (finding.message, finding.fix))
    return Finding(finding.level, key, message, fix)
