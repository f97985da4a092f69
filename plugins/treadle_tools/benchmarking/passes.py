"""Forward passes with masks of our own, through any engine, that leave training as it was."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treadle.contracts.model import Weights
from treadle.contracts.strategy import Engine
from treadle.loop.frozen import ForwardEngine, ForwardOnly
from treadle.nn import Attention, Batch, Head, Root
from treadle.plan.plan import Plan
from treadle.ranks.peers import Peers

T = TypeVar("T")

Read = Callable[[Head, Tensor, Batch], None]
"""Given the head, and this rank's part of the hidden states and of the batch."""


class Passes:
    """All ranks call each method together."""

    def __init__(self, plan: Plan, engine: Engine, root: Root, peers: Peers) -> None:
        self._engine, self._root, self.peers = engine, root, peers
        self.device, layout = peers.fabric.device, plan.layout
        self._data_ranks = layout.data_ranks
        declared = [m for m in plan.network.modules() if isinstance(m, Attention)]
        # `kv_heads` declares that tokens meet nowhere else. A subclass may do anything.
        self.takes_masks = bool(plan.network.structure.kv_heads and declared) and all(
            type(module) is Attention for module in declared
        )
        """Whether a mask that is given to `run` decides which tokens meet."""
        self.window = min((m.window for m in declared if m.window), default=math.inf)
        self.attentions = [m for m in root.modules() if isinstance(m, Attention)]
        is_fp8 = plan.precision == "fp8" and not isinstance(engine, ForwardEngine)
        self.takes_single_tokens = layout.devices == layout.data_ranks and not is_fp8
        """Whether each rank runs all of the model on all of a sequence, however short it is."""
        # Few distinct lengths on a GPU, as attention kernels are chosen anew for each.
        self.length_unit = layout.tp * layout.cp * (64 if self.device.type == "cuda" else 1)
        self._met_own_mask = False

    @classmethod
    def alone(cls, plan: Plan, weights: Weights) -> Passes:
        """For a model on one device of this process, whatever its run's layout."""
        plan = plan.replace(strategy=ForwardOnly())
        engine = ForwardEngine.of(plan, weights)
        return cls(plan, engine, engine.root, Peers.alone(plan.hardware.kind))

    def share(self, work: Sequence[T], filler: T) -> list[T]:
        """This rank's part. Ranks that shard a model must make equally many passes."""
        own = list(work[self._engine.data_rank :: self._data_ranks])
        return own + [filler] * (math.ceil(len(work) / self._data_ranks) - len(own))

    def attempt(self, work: Callable[[], T]) -> T:
        """Do `work`, and again without masks if the network turns out to make its own."""
        result = work()
        if self.takes_masks and self.peers.max([self._met_own_mask])[0]:
            self.takes_masks = False
            return work()
        return result

    def run(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, read: Read) -> None:
        """`mask` is (rows, queries, keys). `extras["place"]` numbers the tokens, row after row.

        `read` is called only on ranks that have the head.
        """
        places = torch.arange(tokens.numel(), device=self.device).view_as(tokens)
        batch = Batch.of_tokens(tokens).replace(positions=positions, extras={"place": places})
        # Eagerly, as compiled blocks would be compiled again for every shape.
        with torch.compiler.set_stance("force_eager"), self._masked(mask):
            self._root.instead_of_loss = read
            try:
                self._engine.evaluate(batch)
            finally:
                self._root.instead_of_loss = None

    @contextlib.contextmanager
    def _masked(self, mask: Tensor | None) -> Iterator[None]:
        def give_mask(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
            assert mask is not None
            if any(own is not None for own in (*args[3:], named.get("mask"))):
                self._met_own_mask = True
                return None
            return args[:3], {**named, "mask": mask[:, None]}

        with contextlib.ExitStack() as hooks:
            if mask is not None:
                for attention in self.attentions:
                    hook = attention.register_forward_pre_hook(give_mask, with_kwargs=True)
                    hooks.callback(hook.remove)
            yield
