"""A model on one device, with neither gradients nor master weights: 2 bytes a parameter in bf16."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from treadle.contracts.strategy import Engine, Layout, Strategy
from treadle.nn import Batch, Head, Root, Shard

if TYPE_CHECKING:
    from lightning.fabric import Fabric

    from treadle.contracts.model import Weights
    from treadle.plan.plan import Plan


class ForwardEngine(Engine):
    def __init__(self, root: Root, plan: Plan, device: torch.device) -> None:
        self.root, self.device, self.data_rank = root.eval(), device, 0
        working = torch.float32 if plan.precision == "fp32" else torch.bfloat16
        network = root.network
        made: dict[int, Tensor] = {}
        originals = network.named_tensors()
        for tensor in originals.values():
            if isinstance(tensor, nn.Parameter):
                dtype = working if tensor.is_floating_point() else None
                empty = torch.empty_like(tensor, device=device, dtype=dtype)
                made[id(tensor)] = nn.Parameter(empty, requires_grad=False)
            else:
                made[id(tensor)] = torch.empty_like(tensor, device=device)
        for module in network.modules():
            for attribute, held in (*module._parameters.items(), *module._buffers.items()):
                if held is not None:
                    setattr(module, attribute, made[id(held)])
        shards = [Shard.whole(name, made[id(tensor)]) for name, tensor in originals.items()]
        self.parameters = {s.name: s for s in shards if isinstance(s.local, nn.Parameter)}
        self.buffers = {s.name: s for s in shards if s.name not in self.parameters}

    @classmethod
    def of(cls, plan: Plan, weights: Weights) -> ForwardEngine:
        root = Root(plan.build_network(), plan.objective, plan.vocab_size)
        engine = cls(root, plan, torch.device(plan.hardware.kind))
        for name, shard in {**engine.parameters, **engine.buffers}.items():
            tensor = weights(name)
            assert tensor is not None, name
            shard.local.copy_(tensor)
        return engine

    def weights_changed(self) -> None:
        pass

    def forward_backward(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        raise TypeError("This engine doesn't train.")

    def gradients(self) -> Mapping[str, Tensor]:
        return {}

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        return self.root(batch)[1]  # type: ignore[no-any-return]

    @torch.no_grad()
    def logits(self, tokens: Tensor, start: int = 0) -> Tensor:
        """`start` is the position of the first token, if caches hold those before it."""

        def read(head: Head, hidden: Tensor) -> Tensor:
            return head.logits(hidden[:, -1])

        return self.root(Batch.of_tokens(tokens, start), read)[0]  # type: ignore[no-any-return]


class ForwardOnly(Strategy):
    """Stands in for the run's own strategy, whose devices needn't be here."""

    def layout(self, plan: Plan) -> Layout:
        return Layout(name="single")

    def build(self, root: Root, plan: Plan, fabric: Fabric) -> Engine:
        return ForwardEngine(root, plan, fabric.device)
