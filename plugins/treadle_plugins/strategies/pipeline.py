"""Pipeline parallelism, on the schedules of `torch.distributed.pipelining`.

A rank lays out only its own stages' weights, as it would a whole model's. Of all other weights it
has shards with no rows. A stage passes on the hidden states and the auxiliary losses so far, so
the last stage's backward pass reaches every stage's losses.

A weight that the first and last stages share is held by both. Their gradients are summed once a
step, so both make the same update, and the first is its owner.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from treadle.nn import Batch, Head, Root, Shard, Staged
from treadle_plugins.strategies.engine import MeshEngine, attention_order
from treadle_plugins.strategies.replicated import ReplicatedEngine
from treadle_plugins.strategies.sharded import ShardedEngine
from treadle_plugins.strategies.slots import Slot
from treadle_plugins.strategies.stages import outer_modules

Read = Callable[[Head, Tensor], Tensor]


class Stage(nn.Module):
    """A span of blocks. Its children are just the modules that it runs, for FSDP2 to shard."""

    def __init__(self, root: Root, sizes: Sequence[int], index: int) -> None:
        super().__init__()
        network = cast(Staged, root.network)
        self.index, self.is_first, self.is_last = index, index == 0, index == len(sizes) - 1
        self.span = range(sum(sizes[:index]), sum(sizes[: index + 1]))
        first, last = outer_modules(network)
        names = [network.structure.blocks[block] for block in self.span]
        names += first if self.is_first else last if self.is_last else []
        self.held = nn.ModuleList(network.get_submodule(name) for name in names)
        self._whole = (root, network)  # In a tuple, they don't become children.

    def forward(
        self, batch: Batch, x: Tensor | None, read: Read | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The hidden states, and this stage's part of the results of `Root.forward`."""
        root, network = self._whole
        output = network.run_blocks(self.span, network.enter(batch) if x is None else x, batch)
        x = output.hidden
        if self.is_last:
            return x, *root.score(replace(output, hidden=network.leave(x, batch)), batch, read)
        nothing = x.new_zeros((), dtype=torch.float32)
        totals = dict.fromkeys(("loss", *root.objective.metric_names()), nothing)
        return x.contiguous(), *root.add_auxiliary(nothing, totals, output, batch)


class _Scheduled(nn.Module):
    """What a schedule calls. It hides FSDP2, whose gradients torch would keep whole all step."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = run


class Pipeline(MeshEngine):
    """Goes before the engine that lays out a stage's weights."""

    def allocate(self, slots: Mapping[str, Slot]) -> dict[str, Shard]:
        sizes, axis = self.plan.layout.stage_blocks, self.mesh.pp
        self.stages = [Stage(self.root, sizes, i) for i in range(axis.rank, len(sizes), axis.size)]
        self.roots = list(self.stages)
        # Stages are called through the root, so that its hooks see each pass.
        self.root.forward = lambda stage, *inputs: stage(*inputs)  # type: ignore[method-assign]
        self._schedule: tuple[object, Any] = (None, None)

        inside = {module for stage in self.stages for module in stage.modules()}
        self.blocks = [block for block in self.blocks if block in inside]
        own, self._shared = {}, []
        for name, slot in slots.items():
            if holders := [holder for holder in slot.holders if holder[0] in inside]:
                if holders != slot.holders:
                    self._shared.append(name)
                slot.holders, own[name] = holders, slot
        shards = super().allocate(own)  # type: ignore[safe-super]
        for name in self._shared if axis.rank > 0 else []:
            shards[name] = replace(shards[name], owner=False)

        absent = {name: self._no_rows(name) for name in slots if name not in own}
        trained = [name for name in absent if slots[name].tensor.requires_grad]
        self._no_gradients = {name: torch.empty_like(absent[name].local) for name in trained}
        shards |= absent
        return {name: shards[name] for name in slots}

    def _no_rows(self, name: str) -> Shard:
        tensor, shape = self.slots[name].tensor, self.slots[name].shape
        dtype = self.master_type if tensor.requires_grad else self.working_type
        dtype = dtype if tensor.is_floating_point() else tensor.dtype
        local = torch.empty((0, *shape[1:]), dtype=dtype, device=self.device)
        return Shard(name=name, local=local, shape=shape, offset=(0,) * len(shape), owner=False)

    def gradients(self) -> Mapping[str, Tensor]:
        return {**super().gradients(), **self._no_gradients}  # type: ignore[safe-super]

    def forward_backward(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        self._begin_passes(training=True)
        count, first = self.plan.layout.passes(len(batches)), batches[0]
        empty = first.replace(weights=0 * first.weights, real=0 * first.real)
        self._batches = [*batches, *itertools.repeat(empty, count - len(batches))]
        self._totals: dict[str, Tensor] = {}
        self._factor = self.before_pass(first=True, last=False)
        # A schedule cuts its arguments into micro-batches. So it is given just their indices.
        indices = torch.arange(count)
        inputs = [indices] if self.stages[0].is_first else []
        try:
            with attention_order():
                schedule = self._schedule_for(count, self._hidden_shape(first))
                schedule.step(*inputs, index=indices, target=indices, return_outputs=False)
        except RuntimeError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):  # The loop has advice for it.
                raise error.__cause__ from None
            raise
        self.after_passes()
        gradients = self.gradients()
        for name in self._shared:
            if name in gradients:
                dist.all_reduce(gradients[name], group=self.mesh.ends)
        return self._totals

    def _train_stage(self, stage: Stage, *inputs: Tensor, index: Tensor) -> Any:
        x, earlier_losses = (None, 0) if stage.is_first else inputs
        x, share, totals = self.root(stage, self._batches[int(index)], x, None)
        _add(self._totals, totals)
        share = share.float() + earlier_losses
        is_last_pass = int(index) == len(self._batches) - 1
        end = share if stage.is_last else x
        end.requires_grad_()  # The schedule sends a gradient even to a stage that is all frozen.
        end.register_hook(lambda _: self.before_backward(stage, is_last_pass))
        return share * self._factor if stage.is_last else (x, share)

    def _schedule_for(self, count: int, shape: tuple[int, ...]) -> Any:
        """It holds buffers for what the stages receive, so another shape needs another one."""
        if self._schedule[0] == (count, shape):
            return self._schedule[1]
        # Given these, torch doesn't run the stages once more to find out what they send.
        hidden = torch.empty(shape, dtype=self.working_type, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = [
            PipelineStage(
                _Scheduled(partial(self._train_stage, stage)),
                stage.index,
                len(self.plan.layout.stage_blocks),
                self.device,
                input_args=torch.arange(1) if stage.is_first else (hidden, loss),
                output_args=loss if stage.is_last else (hidden, loss),
                group=self.mesh.pp.group,
            )
            for stage in self.stages
        ]
        # The loss is already a share of the whole step's, so torch mustn't divide the gradients.
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        if len(stages) == 1:
            self._schedule = (count, shape), Schedule1F1B(stages[0], count, **options)
        else:
            self._schedule = (count, shape), ScheduleInterleaved1F1B([*stages], count, **options)
        return self._schedule[1]

    def _hidden_shape(self, batch: Batch) -> tuple[int, ...]:
        sequences, tokens = batch.tokens.shape
        width = self.root.network.head_layer.in_features
        return sequences, tokens // self.root.sequence_parts, width

    def infer(self, batch: Batch, read: Read | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """Only the last stage has the first result."""
        axis, sums = self.mesh.pp, dict[str, Tensor]()
        for stage in self.stages:
            x = None
            if not stage.is_first:
                shape = self._hidden_shape(batch)
                x = torch.empty(shape, dtype=self.working_type, device=self.device)
                dist.recv(x, group=axis.group, group_src=(axis.rank - 1) % axis.size)
            x, result, totals = self.root(stage, batch, x, read)
            if not stage.is_last:
                dist.send(x, group=axis.group, group_dst=(axis.rank + 1) % axis.size)
            _add(sums, totals)
        return result, sums

    def logits(self, tokens: Tensor) -> Tensor:
        logits = super().logits(tokens).contiguous()
        if not self.stages[-1].is_last:
            logits = torch.empty(len(tokens), self.root.vocab_size, device=self.device)
        dist.broadcast(logits, group=self.mesh.pp.group, group_src=self.mesh.pp.size - 1)
        return logits


class ReplicatedPipeline(Pipeline, ReplicatedEngine):
    pass


class ShardedPipeline(Pipeline, ShardedEngine):
    pass


def _add(sums: dict[str, Tensor], totals: Mapping[str, Tensor]) -> None:
    for name, total in totals.items():
        sums[name] = total.double() + sums.get(name, 0)
