"""The strategies' settings, and what each layout needs of a run."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from pydantic import Field

from treadle import Engine, Finding, Layout, Plan, Refused, Strategy, import_extra
from treadle_plugins.strategies import misfits

if TYPE_CHECKING:
    from lightning.fabric import Fabric

    from treadle.nn import Root

Degree: TypeAlias = Annotated[int, Field(ge=1)]
_FEW_TOKENS = 4096


class _OnMesh(Strategy):
    def build(self, root: Root, plan: Plan, fabric: Fabric) -> Engine:
        from treadle_plugins.strategies.replicated import ReplicatedEngine
        from treadle_plugins.strategies.sharded import ShardedEngine

        if plan.layout.stages > 1:
            from treadle_plugins.strategies.pipeline import ReplicatedPipeline, ShardedPipeline

            kind = ShardedPipeline if plan.layout.gathers else ReplicatedPipeline
            return kind(root, plan, fabric)
        return (ShardedEngine if plan.layout.gathers else ReplicatedEngine)(root, plan, fabric)

    def check(self, plan: Plan) -> Iterator[Finding]:
        layout = self.layout(plan)
        fp8 = plan.precision == "fp8" and plan.hardware.capability >= (8, 9)
        if fp8 and not importlib.util.find_spec("torchao"):  # Importing it is slow and noisy.
            import_extra("torchao", "fp8", "train.precision: fp8")
        plain = plan.network.head_layer.bias is None and not plan.network.structure.logit_cap
        if plan.train.fp8_head and (layout.tp > 1 or not plain):
            message = "the head stays in bf16, as it has a bias or a cap, or `tp` divides it."
            yield Finding("warning", "train.fp8_head", message, "train.fp8_head=false")
        yield from _about_cuda_graphs(plan, layout)
        if problem := next(misfits.of_matrices_and_sequences(plan, layout.tp, layout.cp), None):
            yield Finding("error", *problem, self._nearest(plan, layout, problem[0]))
        for name, parameter in plan.network.named_parameters():
            if layout.gathers and parameter.ndim == 0:
                message = f"fsdp2 can't shard the scalar parameter '{name}'. Give it shape (1,)."
                yield Finding("error", "strategy", message, "strategy=ddp")
                return

    def _nearest(self, plan: Plan, layout: Layout, key: str) -> str:
        parts, seq_len = layout.tp * layout.cp, plan.train.seq_len
        if key == "train.seq_len":
            return f"train.seq_len={max(parts, seq_len - seq_len % parts)}"
        room = plan.world_size // layout.replicas
        workable = [
            (tp, cp)
            for tp in range(1, room + 1)
            for cp in range(1, room // tp + 1)
            if room % (tp * cp) == 0 and not any(misfits.of_matrices_and_sequences(plan, tp, cp))
        ]
        tp, cp = min(workable, key=lambda w: abs(w[0] - layout.tp) + abs(w[1] - layout.cp))
        if not isinstance(self, FSDP2):
            return f"strategy=fsdp2 strategy.tp={tp}"
        changes = (("tp", tp, layout.tp), ("cp", cp, layout.cp))
        return " ".join(f"strategy.{name}={new}" for name, new, old in changes if new != old)


@dataclass(kw_only=True)
class Single(_OnMesh):
    """One device."""

    def layout(self, plan: Plan) -> Layout:
        if plan.world_size > 1:
            raise Refused(
                f"strategy: single uses one device, but the launcher gives {plan.world_size}. "
                "Try: strategy=auto"
            )
        return _casting_once_if_room(plan, Layout(name="single"))


@dataclass(kw_only=True)
class DDP(_OnMesh):
    """Every device holds the whole model and optimizer, and gradients are summed once a step."""

    def layout(self, plan: Plan) -> Layout:
        return _casting_once_if_room(plan, Layout(name="ddp", replicas=plan.world_size))


@dataclass(kw_only=True)
class TP(_OnMesh):
    """Tensor and sequence parallelism over all devices. With sharding, use `fsdp2`."""

    def layout(self, plan: Plan) -> Layout:
        return Layout(name="tp", tp=plan.world_size)


@dataclass(kw_only=True)
class FSDP2(_OnMesh):
    """Shards weights, gradients and optimizer state over the devices that other degrees leave."""

    tp: Degree = 1
    """Ranks that divide each matrix, and the sequence between them. Keep it within one node."""
    cp: Degree = 1
    """Ranks that divide each sequence, and exchange heads for attention."""
    replicas: Degree = 1
    """Groups that each hold the whole state (HSDP): often the number of nodes."""
    offload: bool = False
    """Keep master weights, gradients and optimizer state in host memory. Much slower."""
    reshard: bool = True
    """Free each block's gathered weights after its forward pass. False is faster, and larger."""
    sum_once: bool | Literal["auto"] = "auto"
    """Keep whole gradients through a step, and sum them over ranks once instead of after each
    micro-batch. It sends less, and takes up to 4 bytes more for each weight that a rank runs.
    `auto` keeps them, and the gathered weights too, if `train.micro_batch=auto` leaves the room."""
    pp: Degree = 1
    """Ranks that divide the blocks, as a pipeline. A step needs at least as many micro-batches."""
    interleave: Degree = 1
    """Stages on each rank of a pipeline. With more, ranks wait less and send more."""
    ep: Degree = 1
    """Ranks that divide each layer's experts. They are among the shards × `tp` ranks."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        yield from super().check(plan)
        if fix := misfits.smaller_micro_batch(plan, self, plan.world_size):
            message = f"it leaves a pipeline of {self.pp} ranks fewer micro-batches than that."
            yield Finding("error", "train.micro_batch", message, *fix)

    def layout(self, plan: Plan) -> Layout:
        if max(self.pp, self.interleave, self.ep) > 1:
            return self._with_stages_or_experts(plan)
        needed = self.tp * self.cp * self.replicas
        layout = Layout(
            name="fsdp2",
            replicas=self.replicas,
            shards=plan.world_size // needed,
            cp=self.cp,
            tp=self.tp,
            gathers=True,
            offload=self.offload,
            keeps_gathered=not self.reshard,
            keeps_gradients=self.sum_once is True,
        )
        if plan.world_size % needed:
            raise Refused(
                f"strategy: tp × cp × replicas = {needed} doesn't divide the {plan.world_size} "
                f"device(s). Try: {self._dividing(plan, layout, needed)}"
            )
        if self.sum_once != "auto" or self.offload:
            return layout
        keeping = dataclasses.replace(layout, keeps_gathered=True, keeps_gradients=True)
        return _keeping_if_room(plan, layout, keeping)

    def _with_stages_or_experts(self, plan: Plan) -> Layout:
        from treadle_plugins.strategies.stages import balanced

        if problem := next(misfits.of_stages_and_experts(plan, self, plan.world_size), None):
            raise Refused(f"{problem[0]}: {problem[1]} Try: {misfits.nearest(plan, self)}")
        shards = plan.world_size // (self.tp * self.replicas * self.pp)
        gathers = shards > 1 or self.ep > 1
        return Layout(
            name="fsdp2" if gathers else "pipeline",
            replicas=self.replicas,
            shards=shards,
            tp=self.tp,
            stages=self.pp,
            stage_blocks=balanced(plan.network, self.pp * self.interleave) if self.pp > 1 else (),
            ep=self.ep,
            gathers=gathers,
            keeps_gathered=gathers and not self.reshard,
            keeps_gradients=gathers and self.sum_once is True,
        )

    def _dividing(self, plan: Plan, layout: Layout, needed: int) -> str:
        """Devices that `needed` divides; or other degrees, if the model can't take these."""
        nodes, present = plan.shape
        least = next(n for n in range(1, needed + 1) if n * nodes % needed == 0)
        devices = f"launcher.devices={least * max(1, present // least)}"
        key, _ = next(misfits.of_matrices_and_sequences(plan, self.tp, self.cp), ("", ""))
        if key == "train.seq_len":
            return f"{devices} {self._nearest(plan, layout, key)}"
        if key and plan.world_size % self.replicas == 0:
            return self._nearest(plan, layout, key)
        return devices


def _about_cuda_graphs(plan: Plan, layout: Layout) -> Iterator[Finding]:
    key, wanted = "train.cuda_graphs", plan.train.cuda_graphs
    if plan.hardware.kind != "cuda":
        return
    if wanted and not layout.is_whole:
        yield Finding("warning", key, "it works only under `single` and `ddp`.", f"{key}=false")
    elif wanted and not plan.compile:
        yield Finding("warning", key, "it works only on compiled blocks.", "train.compile=true")
    could_help = plan.precision == "fp8" and plan.compile and layout.is_whole and not wanted
    tokens = plan.micro_batch * plan.train.seq_len if could_help else None
    if tokens and tokens <= _FEW_TOKENS and plan.memory().fits:
        message = f"with {tokens:,} tokens in a micro-batch, FP8 may wait for the host."
        yield Finding("note", key, message, f"{key}=true")


def _casting_once_if_room(plan: Plan, layout: Layout) -> Layout:
    if plan.train.precision != "fp8" or not plan.compile or plan.hardware.kind != "cuda":
        return layout
    return _keeping_if_room(plan, layout, dataclasses.replace(layout, keeps_casts=True))


def _keeping_if_room(plan: Plan, layout: Layout, keeping: Layout) -> Layout:
    """`keeping` shares more between micro-batches. Take it if none of them must shrink for that."""
    if plan.train.micro_batch != "auto" or plan.is_frozen:
        return layout
    plain, kept = (
        plan.replace(assumed_layout=each, assumed_network=plan.network)
        for each in (layout, keeping)
    )
    batch, length, phases = plan.train.global_batch, plan.train.seq_len, plan.train.phases.values()
    of_phases = [(phase.global_batch or batch, phase.seq_len or length) for phase in phases]
    pays = False
    for shape in [(batch, length), *of_phases]:
        sized = plain.sized(*shape)
        if not kept.sized(*shape).memory(sized.micro_batch).fits:
            return layout
        pays |= sized.micro_batch < sized.rank_batch
    return keeping if pays else layout


@dataclass(kw_only=True)
class Auto(FSDP2):
    """`single` on one device; `ddp` while the state takes under a third of one; else `fsdp2`.

    Changing any setting below chooses `fsdp2`.
    """

    def layout(self, plan: Plan) -> Layout:
        if dataclasses.astuple(self) != dataclasses.astuple(FSDP2()):
            return super().layout(plan)
        if plan.world_size == 1:
            return Single().layout(plan)
        sharing = plan.shape[1] if plan.hardware.kind == "cpu" else 1
        # A trained weight has a master, a working copy and a gradient. A frozen one takes 2 bytes.
        frozen = max(0, plan.parameter_count - plan.trained_count)
        state = (plan.trained_count * (10 + plan.optimizer.state_bytes) + 2 * frozen) * sharing
        return DDP().layout(plan) if state < plan.hardware.memory / 3 else super().layout(plan)
