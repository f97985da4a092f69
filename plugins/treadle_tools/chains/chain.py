"""`treadle.Chain`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from treadle.config.overrides import as_lines
from treadle.config.recipe import ChainOfRuns
from treadle.errors import Refused
from treadle_tools.chains import steps as kinds
from treadle_tools.chains.steps import Step


class Chain(ChainOfRuns):
    """Named steps that run in order: `Chain(pretrain=recipe, ship=Chain.Export("pretrain"))`.

    `Chain(function)` takes the steps from a function that returns them by name. Its parameters are
    the chain's inputs, which a command line gives as `NAME=VALUE`.
    """

    Train = kinds.Train
    Merge = kinds.Merge
    Evaluate = kinds.Evaluate
    Export = kinds.Export

    def __init__(
        self, function: Callable[..., Mapping[str, Step]] | None = None, /, **steps: Step
    ) -> None:
        if (function is None) == (not steps) or not callable(function or dict):
            raise Refused(
                "Chain takes steps by name, as in Chain(first=recipe), or else one function that "
                "returns a dict of them."
            )
        self._function: Callable[..., Mapping[str, Step]] = function or (lambda: steps)
        self._overrides: list[tuple[str, Path]] = []
        """Each with the folder that its paths are relative to."""
        self._note_caller(sys._getframe(1))
        self._steps_folder = self._folder

    def override(self, *overrides: str | Mapping[str, Any]) -> Chain:
        """A copy with overrides applied, as on a command line: `"tune.optimizer.lr=1e-4"`."""
        if not all(isinstance(each, str | Mapping) for each in overrides):
            raise Refused("override() takes strings, one by one: chain.override(*lines).")
        changed = copy.copy(self)
        changed._note_caller(sys._getframe(1))
        added = [(line, changed._folder) for each in overrides for line in as_lines(each)]
        changed._overrides = [*self._overrides, *added]
        return changed

    def _note_caller(self, frame: FrameType) -> None:
        self._module = sys.modules.get(frame.f_globals.get("__name__", ""))
        file = frame.f_globals.get("__file__")
        self._folder = Path(file).absolute().parent if file else Path.cwd()
