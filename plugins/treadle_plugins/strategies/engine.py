"""What the built-in engines share: the order of transformations, and running micro-batches."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from treadle import Engine, Plan
from treadle.nn import Attention, Batch, Fusion, Head, Root, Shard
from treadle_plugins.strategies import (
    blocks,
    context_parallel,
    expert_parallel,
    fp8,
    rehearsal,
    tensor_parallel,
)
from treadle_plugins.strategies.collectives import Route, gather_sequence
from treadle_plugins.strategies.fp8_head import Fp8Head
from treadle_plugins.strategies.mesh import Mesh
from treadle_plugins.strategies.slots import Slot, slots_of

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class MeshEngine(Engine):
    def __init__(self, root: Root, plan: Plan, fabric: Fabric) -> None:
        self.root, self.plan, self.fabric, self.device = root, plan, fabric, fabric.device
        self.mesh = mesh = Mesh(plan.layout, self.device.type, plan.train.collective_timeout)
        mesh.try_links()
        self.data_rank = mesh.data_rank
        self.master_type = (
            torch.bfloat16 if plan.optimizer.weight_precision == "bf16" else torch.float32
        )
        self.working_type = torch.float32 if plan.precision == "fp32" else torch.bfloat16
        network = root.network
        self.blocks = [network.get_submodule(name) for name in network.structure.blocks]
        self.roots: list[nn.Module] = [root]
        """The modules that a pass starts in: the root, or else this rank's stages."""
        self._rehearsal = ExitStack()
        """Of the head's kernels, which goes on while the weights load."""
        if plan.compile and self.device.type == "cuda" and mesh.tp.size == 1:
            head = rehearsal.head_of(root, self.working_type, self.device)
            self._rehearsal.enter_context(rehearsal.rehearsing([head], self.device))
        compiled = plan.compile and blocks.compiler_works(self.device)
        if compiled:
            blocks.expect_shapes(1 + len(plan.train.phases))
        root.kernels = compiled and self.device.type == "cuda"
        self.graphs = root.kernels and plan.cuda_graphs
        root.sequence_parts = mesh.tp.size * mesh.cp.size

        if plan.precision == "fp8":
            for block in self.blocks:
                fp8.convert(block, mesh.tp.size, self.device, root.kernels)
            if plan.train.fp8_head:
                root.head_class = Fp8Head
        self.slots = slots_of(network)
        if mesh.tp.size > 1:
            tensor_parallel.apply(root, self.slots, mesh.tp)
        if mesh.cp.size > 1:
            context_parallel.apply(network, mesh.cp)
        if mesh.ep.size > 1:
            expert_parallel.apply(network, self.slots, mesh.ep)
        hopper = root.kernels and plan.hardware.capability[0] == 9
        # TP hooks into each matmul, and selective recomputation keeps each one's output.
        fusable = hopper and mesh.tp.size == 1 and plan.train.recompute != "selective"
        for module in network.modules():
            if isinstance(module, Attention):
                module.sparse = root.kernels
                if fusable and plan.precision != "fp32":
                    Fusion().grant(module)
            elif fusable and type(module) is nn.Linear and plan.precision == "bf16":
                Fusion().grant(module)
        if hopper and plan.precision != "fp32" and plan.train.recompute != "selective":
            for experts in expert_parallel.experts_in(network):  # TP and FP8 leave them alone.
                for layer in experts.children():
                    Fusion().grant(layer)
        for block in self.blocks:
            # The compiler can't leave its graph for the experts' ranks in a recomputed region.
            leaves_graph = mesh.ep.size > 1 and bool(expert_parallel.experts_in(block))
            stays_eager = leaves_graph and plan.train.recompute != "none"
            compiles = compiled and not stays_eager
            blocks.wrap(block, plan.train.recompute, compiles, root.kernels, self.graphs)
        self.buffers = {}
        for name, slot in self.slots.items():
            if slot.is_buffer:
                slot.allocate(self.device)
                self.buffers[name] = Shard.whole(name, slot.tensor, fabric.global_rank == 0)
        self.parameters = self.allocate({n: s for n, s in self.slots.items() if not s.is_buffer})

    @abstractmethod
    def allocate(self, slots: Mapping[str, Slot]) -> dict[str, Shard]:
        """Give the parameters storage, and return this rank's pieces of the master weights."""

    @abstractmethod
    def before_pass(self, first: bool, last: bool) -> float:
        """Get ready for a micro-batch, and return what its loss must be multiplied by."""

    def before_backward(self, root: nn.Module, last: bool) -> None:
        """Tell one of `roots` whether its next backward pass is the step's last."""

    def after_passes(self) -> None:
        if self.mesh.tp.group is None:
            return
        gradients = self.gradients()
        partial = [g for name, g in gradients.items() if not self.slots[name].is_divided]
        if not partial:
            return
        flat = torch.cat([gradient.flatten() for gradient in partial])
        dist.all_reduce(flat, group=self.mesh.tp.group)
        for gradient, total in zip(partial, flat.split([g.numel() for g in partial]), strict=True):
            gradient.copy_(total.view_as(gradient))

    def shard(self, name: str, local: Tensor, start: int = 0, dim: int = 0) -> Shard:
        """`local` begins at `start` in dimension `dim` of what this rank's module holds."""
        slot, mesh = self.slots[name], self.mesh
        offset = [at + start if index == dim else at for index, at in enumerate(slot.offset)]
        owner = mesh.replica.rank == 0 and (slot.is_divided or mesh.tp.rank == 0)
        return Shard(name=name, local=local, shape=slot.shape, offset=tuple(offset), owner=owner)

    def forward_backward(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        self._begin_passes(training=True)
        sums: dict[str, Tensor] = {}
        for index, batch in enumerate(batches):
            factor = self.before_pass(first=index == 0, last=index == len(batches) - 1)
            if self.graphs:  # The last pass's tensors may now be overwritten.
                torch.compiler.cudagraph_mark_step_begin()
            with attention_order():
                loss, totals = self.root(context_parallel.own_part(batch, self.mesh.cp))
                self.fabric.backward(loss if factor == 1 else loss * factor)
            sums = {name: total.double() + sums.get(name, 0) for name, total in totals.items()}
        self.after_passes()
        return sums

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        self._begin_passes(training=False)
        with attention_order():
            return self.infer(batch)[1]

    @torch.no_grad()
    def logits(self, tokens: Tensor) -> Tensor:
        self._begin_passes(training=False)
        cp, length = self.mesh.cp, tokens.shape[1]
        # Few distinct lengths, as attention kernels are chosen anew for each.
        unit = self.root.sequence_parts * (64 if tokens.is_cuda else 1)
        padded = min(length + -length % unit, self.plan.train.seq_len)
        batch = Batch.of_tokens(functional.pad(tokens, (0, padded - length)))

        def read(head: Head, hidden: Tensor) -> Tensor:
            whole = gather_sequence(hidden, Route(cp)) if cp.size > 1 else hidden
            return head.logits(whole[:, length - 1])

        with torch.compiler.set_stance("force_eager"):
            return self.infer(batch, read)[0]

    def infer(
        self, batch: Batch, read: Callable[[Head, Tensor], Tensor] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`Root.forward` on this rank's part of `batch`, for a pass without gradients."""
        return self.root(context_parallel.own_part(batch, self.mesh.cp), read)  # type: ignore[no-any-return]

    def _begin_passes(self, training: bool) -> None:
        self._rehearsal.close()
        if self.root.training != training:
            self.root.train(training)


def attention_order() -> AbstractContextManager[object]:
    return sdpa_kernel(_FASTEST_FIRST, set_priority=True)
