"""A resolved chain's steps: where each lies, what it needs, and whether it is done."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from treadle.config.resolved import Config
from treadle.errors import Refused
from treadle.store.folder import RunFolder
from treadle_tools.chains.steps import Evaluate, Export, Work
from treadle_tools.chains.work import Order


@dataclass(frozen=True)
class RunLink:
    name: str
    config: Config
    start: Link | None

    @property
    def folder(self) -> Path:
        return self.config.dir

    @property
    def result(self) -> Path:
        return self.config.dir

    @property
    def is_ready(self) -> bool:
        """Whether the steps that it needs are done."""
        return self.start is None or self.start.is_done

    @property
    def is_done(self) -> bool:
        try:
            return self.is_ready and RunFolder(self.folder).has_done(self.config.run.stages)
        except Refused:  # It is damaged, and training repairs it.
            return False

    def first_run(self) -> RunLink:
        return self

    def to_dict(self) -> dict[str, Any]:
        return self.config.to_dict()


@dataclass(frozen=True)
class WorkLink:
    name: str
    step: Work
    folder: Path
    needs: Mapping[str, Link]
    models: Mapping[str, str]
    """For each model that the step names, what a command would be given."""
    settings: Mapping[str, Any]
    """With paths as they are wherever the checkout lies."""

    @property
    def order(self) -> Order:
        needs = {name: str(link.folder) for name, link in self.needs.items()}
        return Order(self.folder, self.step, dict(self.models), needs)

    @property
    def result(self) -> Path:
        return self.order.result

    @property
    def is_ready(self) -> bool:
        return all(link.is_done for link in self.needs.values())

    @property
    def is_done(self) -> bool:
        return self.is_ready and self.order.is_done()

    @property
    def gives_model(self) -> bool:
        """Whether its result is a Hugging Face folder."""
        is_other_format = isinstance(self.step, Export) and self.step.format
        return not (is_other_format or isinstance(self.step, Evaluate))

    def first_run(self) -> RunLink | None:
        """A training step that its weights come from."""
        return next(filter(None, (link.first_run() for link in self.needs.values())), None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": type(self.step).__name__.lower(),
            "dir": str(self.folder),
            **vars(self.step),
        }


Link: TypeAlias = RunLink | WorkLink
