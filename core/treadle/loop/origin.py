"""Where a run's weights come from: its starting weights, its adapter, and its checkpoints.

An adapted run's checkpoints hold only what trains. The rest is made again from its starting
weights, which are the model's own or a parent's. Those must not have changed in the meantime.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treadle.contracts.model import Weights
from treadle.errors import Refused
from treadle.loop.weights import derive_seed, initial_tensor
from treadle.plan.plan import Plan
from treadle.redaction import is_url
from treadle.store.checkpoints.catalog import SavedCheckpoint, folder_name, parent_checkpoint
from treadle.store.checkpoints.reading import TensorFiles
from treadle.store.folder import RunFolder


def starting_weights(plan: Plan, parent: SavedCheckpoint | None) -> Weights:
    """The tensors of `plan.network` at the run's start. None stands for one drawn from the seed."""
    assert plan.codec is not None
    network, codec = plan.base_network, plan.codec
    inherited: Weights | None = None
    if parent is not None and parent.is_partial:
        theirs = plan_of_parent(plan, parent)
        inherited = saved_weights(theirs, parent)
        if trains_alike(plan, parent):
            return _without_derived(plan, inherited)
        inherited = _without_derived(plan, merged_weights(theirs, inherited))
    elif parent is not None:
        inherited = _without_derived(plan, TensorFiles(parent, "model-").whole)
    open_pretrained = functools.cache(lambda: plan.model.starting_weights(network, codec))

    def given(name: str) -> Tensor | None:
        tensor = inherited(name) if inherited else None
        if tensor is None and (pretrained := open_pretrained()):
            return pretrained(name)
        return tensor

    return given if plan.adapter is None else _adapted(plan, given)


def trains_alike(plan: Plan, parent: SavedCheckpoint) -> bool:
    """Whether both have the same adapter, or none. If not, the parent's is merged first."""
    if not parent.is_partial:
        return plan.adapter is None
    theirs = plan_of_parent(plan, parent)
    return theirs.adapter == plan.adapter or _model_settings(theirs) == _model_settings(plan)


def _model_settings(plan: Plan) -> dict[str, Any]:
    return {k: v for k, v in plan.config.identity.items() if k.partition(".")[0] == "model"}


def derived_tensors(plan: Plan) -> set[str]:
    """Tables that follow from the settings, as rotary ones do. A child makes its own."""
    return dict(plan.network.named_buffers()).keys() - plan.network.state_dict().keys()


def _without_derived(plan: Plan, inherited: Weights) -> Weights:
    derived = derived_tensors(plan)
    return lambda name: None if name in derived else inherited(name)


def _adapted(plan: Plan, given: Weights) -> Weights:
    adapter, declared = plan.adapter, plan.base_network.named_tensors()
    assert adapter is not None

    @functools.lru_cache(maxsize=1)  # A quantised matrix is read for its codes and for its scales.
    def base(name: str) -> Tensor:
        if (tensor := given(name)) is not None:
            return tensor
        return initial_tensor(plan.base_network, name, declared[name], plan.run.seed)

    def read(name: str) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(plan.run.seed, name))
        tensor = adapter.starting_tensor(plan.network, name, base, generator)
        if tensor is None and name not in declared:
            raise Refused(f"model.adapter: it adds '{name}', but starting_tensor gives no value.")
        return base(name) if tensor is None else tensor

    return read


def saved_weights(plan: Plan, checkpoint: SavedCheckpoint) -> Weights:
    """The tensors of `plan.network` at one of its run's checkpoints."""
    saved = checkpoint.weights()
    if not checkpoint.is_partial:
        return saved
    frozen = functools.cache(lambda: frozen_weights(plan, checkpoint))
    return lambda name: frozen()(name) if name in plan.unsaved else saved(name)


def merged_weights(plan: Plan, weights: Weights) -> Weights:
    """The tensors of `plan.base_network`, with the adapter folded in."""
    if (adapter := plan.adapter) is None:
        return weights

    def read(name: str) -> Tensor | None:
        merged = adapter.merged_tensor(plan.network, name, weights)
        return weights(name) if merged is None else merged

    return read


def frozen_weights(plan: Plan, checkpoint: SavedCheckpoint) -> Weights:
    """The starting weights under a partial checkpoint, unless they have changed since."""
    require_base(plan, checkpoint)
    return starting_weights(plan, pinned_parent(plan, checkpoint.manifest.get("parent")))


def require_base(plan: Plan, checkpoint: SavedCheckpoint) -> None:
    """Refuse unless all that a partial checkpoint leaves out can be made again."""
    assert plan.codec is not None
    facts = checkpoint.manifest
    if parent := pinned_parent(plan, facts.get("parent")):
        parent.verify(prefix="model-")
        if parent.is_partial:
            require_base(plan_of_parent(plan, parent), parent)
    elif facts["fingerprints"].get("weights") != plan.model.prepare(plan.codec):
        raise Refused(
            f"model: the pretrained weights have changed since {checkpoint.path} was saved, and "
            "it holds only what was trained on top of them. Put the original weights back."
        )


def pin(parent: SavedCheckpoint) -> dict[str, Any]:
    """What a checkpoint records of its run's parent, whose `last` or `best` may move on."""
    files = parent.manifest["files"].items()
    hashes = [entry["xxh3_128"] for name, entry in files if name.startswith("model-")]
    return {"step": parent.step, "weights": derive_seed(*sorted(hashes))}


def pinned_parent(plan: Plan, pinned: Mapping[str, Any] | None) -> SavedCheckpoint | None:
    """The checkpoint that `pin` described, which must still be as it was."""
    if pinned is None or plan.run.parent is None:
        return None
    advice = "This run still needs the weights that it began with. Put that checkpoint back."
    named = plan.run.parent
    if is_url(named):  # Only the checkpoint that is named is fetched.
        named = re.sub(r":(last|best|\d+)$", "", named) + f":{pinned['step']}"
    try:
        path = parent_checkpoint(named, plan.config.cache).path
    except Refused as error:
        raise Refused(f"{error} {advice}") from None
    path = path.with_name(folder_name(pinned["step"]))
    parent = SavedCheckpoint(path, pinned["step"])
    if not path.is_dir() or pin(parent) != pinned:
        raise Refused(f"run.parent: {path} is gone or has changed. {advice}")
    return parent


def plan_of_parent(plan: Plan, parent: SavedCheckpoint) -> Plan:
    """`plan`, with the model and the seed of the run that saved a partial checkpoint."""
    folder = RunFolder(parent.path.parent.parent)
    if not folder.exists():
        raise Refused(
            f"run.parent: {parent.path} holds only what its run trained, so it can't be used "
            "outside that run's folder. Put it back there."
        )
    config = folder.config()
    model = config.build("model").load(folder.path / "model")
    return replace(plan, config=config, model=model, run=config.run, assumed_network=None)
