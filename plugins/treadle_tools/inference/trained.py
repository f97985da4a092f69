"""A model to use: a run's at one of its checkpoints, from its folder alone, or a pretrained one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from treadle import tools
from treadle.config.overrides import Override
from treadle.config.resolved import Config
from treadle.contracts.hardware import Hardware
from treadle.errors import Refused
from treadle.plan.plan import Plan
from treadle.store.checkpoints.catalog import Damaged, SavedCheckpoint, parent_checkpoint
from treadle.store.folder import RunFolder
from treadle_tools.recovery.copies import RunCopy
from treadle_tools.recovery.holding import hold
from treadle_tools.recovery.layout import retention

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.contracts.model import Weights
    from treadle.contracts.tokenizer import Codec

_START = ("start", "0")
_CHANGEABLE = ("data", "objective", "train", "run")


@dataclass(frozen=True)
class Trained:
    folder: RunFolder | None
    """None for a Hugging Face model."""
    plan: Plan
    """For one device of this machine, and without callbacks, which needn't be installed here."""
    checkpoint: SavedCheckpoint | None
    """None for the weights with which the run began, unless those were a parent's."""
    is_start: bool = False

    @classmethod
    def open(cls, folder: RunFolder, which: str, overrides: Sequence[str] = ()) -> Trained:
        """`which` is `last`, `best`, `start` or a step."""
        stored = folder.config()
        if isinstance(folder, RunCopy):  # The run's own cache was on another machine.
            stored.tree["run"]["cache"] = str(folder.cache)
        config = replace(stored, tree=stored.tree | {"callbacks": {}})
        config = _overridden(config, overrides)
        checkpoint = None
        if which not in _START:
            checkpoint = _select(folder, which)
        elif stored.run.parent:
            checkpoint = parent_checkpoint(stored.run.parent, stored.cache)
        plan = Plan.open(folder, config).replace(assumed_shape=(1, 1))
        return cls(folder, plan, checkpoint, is_start=which in _START)

    @classmethod
    def pretrained(cls, name: str, overrides: Sequence[str] = ()) -> Trained:
        """A Hugging Face folder, such as an export, or a name on the hub."""
        try:
            config = _overridden(Config.resolve(tools.load("pretrained")(name)), overrides)
            plan = Plan.of(config, assumed_hardware=Hardware.detect(), assumed_shape=(1, 1))
            plan = plan.replace(codec=plan.tokenizer.build(()), callbacks={})
            for finding in plan.model.check(plan):
                if finding.level == "error":
                    raise Refused(finding.message)
        except Refused as error:
            raise Refused(error.reason if error.key == "model.pretrained" else str(error)) from None
        return cls(None, plan, None, is_start=True)

    @property
    def name(self) -> str:
        """For messages."""
        return str(
            self.folder.path if self.folder else self.plan.config.tree["model"]["pretrained"]
        )

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def codec(self) -> Codec:
        assert self.plan.codec is not None
        return self.plan.codec

    def weights(self) -> Weights:
        """Every tensor of the network, read or made when it is asked for."""
        from treadle.loop import origin
        from treadle.loop.weights import initial_tensor

        network = self.plan.network
        is_own = not self.is_start
        if self.checkpoint and is_own:
            with _advising_another_checkpoint():
                given = origin.saved_weights(self.plan, self.checkpoint)
        elif self.checkpoint:
            self.checkpoint.verify(prefix="model-")
            given = origin.starting_weights(self.plan, self.checkpoint)
        elif self.folder is None:
            self.plan.model.prepare(self.codec)  # It refuses weights that contradict their config.
            given = origin.starting_weights(self.plan, None)
        else:
            known = self.folder.manifest().get("fingerprints", {}).get("weights")
            if known and known != self.plan.model.prepare(self.codec):
                raise Refused(f"The starting weights have changed since {self.name} began.")
            given = origin.starting_weights(self.plan, None)
        declared = network.named_tensors()

        def read(name: str) -> Tensor:
            tensor = given(name)
            if tensor is None and not is_own:
                return initial_tensor(network, name, declared[name], self.plan.run.seed)
            if tensor is None or tensor.shape != declared[name].shape:
                raise Refused(
                    f"model: it has changed since {self.name} was trained. The run has no "
                    f"'{name}' of the shape {tuple(declared[name].shape)}."
                )
            return tensor

        return read


def _overridden(config: Config, overrides: Sequence[str]) -> Config:
    for override in map(Override.parse, overrides):
        if override.path[0] not in _CHANGEABLE:
            raise Refused(
                f"{override.key}: a trained model is used as it is. Only keys of "
                f"{', '.join(_CHANGEABLE)} can be changed."
            )
    return config.override(overrides) if overrides else config


@contextlib.contextmanager
def _advising_another_checkpoint() -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        advice = "Restore it, or give --checkpoint STEP for another in the run's checkpoints/."
        raise Damaged(f"{error} {advice}") from None


def _select(folder: RunFolder, which: str) -> SavedCheckpoint:
    """`best` is by the metric for which the run kept its checkpoints."""
    keeper = retention(folder.config())
    choice = (which, keeper.get("metric", "val/loss"), keeper.get("mode", "min"))
    if isinstance(folder, RunCopy):
        with _advising_another_checkpoint():
            return folder.checkpoint(*choice, prefix="model-")
    if folder.is_held():
        return hold(lambda: folder.checkpoints.select(*choice))
    return folder.checkpoints.select(*choice)
