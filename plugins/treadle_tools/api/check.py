"""`treadle.check`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from treadle.config.overrides import Overrides
from treadle.config.resolved import RecipeLike
from treadle.contracts.component import Finding
from treadle.contracts.hardware import Hardware
from treadle.errors import Refused
from treadle.job.job import Job
from treadle_tools.api.arguments import recipe_name
from treadle_tools.api.train import begin_call
from treadle_tools.chains.locking import ChainLock
from treadle_tools.chains.rehearsal import Rehearsal, lines_of
from treadle_tools.chains.resolved import ResolvedChain, resolve
from treadle_tools.planner import table
from treadle_tools.preflight import checks, summary
from treadle_tools.provenance import lock


@dataclass(frozen=True)
class CheckResult:
    """What preflight found. `print` it for the text of `treadle check`."""

    plan: dict[str, Any] | None
    """`parameters`, `steps`, `tokens`, `memory` and so on. None if a mistake leaves no plan.
    A chain's has `dir`, and under `chain` each step's `kind`, `dir`, `done` and `plan`."""
    findings: list[Finding]
    layouts: dict[str, Any] | None = None
    """If asked for: those that `fit`, fastest first, and the speeds that were `assumed`."""

    @property
    def errors(self) -> list[Finding]:
        return self._of_level("error")

    @property
    def warnings(self) -> list[Finding]:
        return self._of_level("warning")

    @property
    def ok(self) -> bool:
        """Whether `train` would accept the recipe."""
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        describe = lines_of if self.plan and "chain" in self.plan else summary.lines
        lines = [*describe(self.plan), ""] if self.plan else []
        if self.layouts:
            lines += [*table.lines(self.layouts), ""]
        for level in ("note", "warning", "error"):
            lines += [f"{level}: {finding}" for finding in self._of_level(level)]
        lines.append(f"{len(self.errors)} error(s), {len(self.warnings)} warning(s).")
        return "\n".join(lines)

    def _of_level(self, level: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == level]


def check(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    gpu: str | None = None,
    prepare: bool = False,
    locked: bool = False,
    layouts: bool = False,
    links: tuple[float, float] | None = None,
) -> CheckResult:
    """A recipe's plan and its mistakes, for this machine or for a `gpu` such as `h100-80gb`.

    `layouts` also lists the layouts that fit. So does giving `links`: the GB/s that a device can
    send within its node, and to other nodes.

    Settings that can't even be read, such as an unknown key, raise `Refused`.
    """
    begin_call()
    found, hardware = resolve(recipe, overrides), Hardware.named(gpu) if gpu else None
    if isinstance(found, ResolvedChain):
        if layouts or links:
            raise Refused("--layouts plans one run, and not a chain. Check a step's own recipe.")
        if locked:
            lock.enforce(ChainLock(found), recipe_name(recipe))
        rehearsal = Rehearsal(found, hardware, prepares=prepare).run()
        return CheckResult(rehearsal.summary, rehearsal.findings)
    job = Job(found, hardware=hardware)
    if locked:
        lock.enforce(job, recipe_name(recipe))
    if prepare:
        job.check(slots=("data", "tokenizer"))
        job.prepare_data()
    plan, findings = checks.survey(job.plan)
    try:
        job.check_folder()
    except Refused as error:
        findings.append(Finding("error", "run.dir", str(error).removeprefix("run.dir: ")))
    if plan is None:
        return CheckResult(None, findings)
    if not (layouts or links):
        return CheckResult(summary.summarize(plan), findings)
    from treadle_tools.planner.search import plan_layouts

    return CheckResult(summary.summarize(plan), findings, plan_layouts(plan, links))
