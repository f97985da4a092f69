"""What a chain's lock file holds: each step's part of a run's, with the step's name before it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from treadle.job.job import Job
from treadle_tools.chains.links import WorkLink
from treadle_tools.chains.rehearsal import Rehearsal
from treadle_tools.chains.resolved import ResolvedChain
from treadle_tools.provenance.lock import RunLock


class ChainLock:
    """It is the same before, during and after training, as it goes by the rehearsal's stand-ins."""

    def __init__(self, chain: ResolvedChain) -> None:
        self._chain = chain
        self._runs = {link.name: RunLock(Job(link.config)) for link in chain.runs}

    def overrides(self) -> list[str]:
        return self._chain.overrides

    def settings(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, link in self._chain.links.items():
            own = link.settings if isinstance(link, WorkLink) else self._runs[name].settings()
            found |= {f"{name}.{key}": _as_stored(value) for key, value in own.items()}
        return found

    def is_default(self, key: str) -> bool:
        step, _, rest = key.partition(".")
        return step in self._runs and self._runs[step].is_default(rest)

    def packages(self) -> dict[str, str]:
        return {k: v for run in self._runs.values() for k, v in run.packages().items()}

    def revisions(self) -> dict[str, str]:
        plans = {name: self._rehearsal.expected[name].model for name in self._runs}
        plans |= self._rehearsal.outside
        found = {name: plan.model.source_revision() for name, plan in plans.items()}
        return {name: revision for name, revision in found.items() if revision}

    def fingerprints(self) -> dict[str, str]:
        found: dict[str, str | None] = {}
        for link in self._chain.runs:
            plan = self._rehearsal.expected[link.name].model
            assert plan.prepared is not None and plan.codec is not None
            found[f"data of {link.name}"] = plan.prepared.fingerprint
            if link.start is None:
                found[f"tokenizer of {link.name}"] = plan.codec.fingerprint()
                found[f"weights of {link.name}"] = plan.model.prepare(plan.codec)
        portable = self._chain.portable_paths
        for name, plan in self._rehearsal.outside.items():
            assert plan.codec is not None
            found[f"weights of {portable.get(name, name)}"] = plan.model.prepare(plan.codec)
        return {key: fingerprint for key, fingerprint in found.items() if fingerprint}

    @cached_property
    def _rehearsal(self) -> Rehearsal:
        rehearsal = Rehearsal(self._chain, prepares=True, downloads=True, only_inputs=True).run()
        rehearsal.refuse_errors()
        return rehearsal


def _as_stored(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
