"""Counts the bytes that a real run's ranks send in a step, from the collectives that they call."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from treadle import Callback, Config, Plan
from treadle.testing import run
from treadle_tools.planner import traffic
from treadle_tools.planner.workload import Workload

# By operation: the argument that is sent from, and how much of it a rank among n sends.
_SHARES = {
    "allreduce_": ("tensors", lambda n: 2 * (n - 1) / n),
    "allgather_": ("input_tensors", lambda n: n - 1),
    "_allgather_base_": ("input_tensor", lambda n: n - 1),
    "all_gather_into_tensor": ("input", lambda n: n - 1),
    "_reduce_scatter_base_": ("input_tensor", lambda n: (n - 1) / n),
    "reduce_scatter_tensor": ("input", lambda n: (n - 1) / n),
    "send": ("tensors", lambda n: 1),
}
_SILENT = ("wait_tensor", "recv_", "barrier", "_wrap_tensor_autograd")


class Counter(TorchDispatchMode):
    sent = 0.0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace and op._opname not in _SILENT:
            names = [argument.name for argument in op._schema.arguments]
            self.sent += _sent(op._opname, dict(zip(names, args, strict=False)))
        return op(*args, **kwargs or {})


def _sent(name, given):
    if "group_name" in given:
        group = _resolve_process_group(given["group_name"])
    else:
        group = dist.ProcessGroup.unbox(given["process_group"])
    if name in ("all_to_all_single", "alltoall_base_"):
        sizes = given["input_split_sizes"]
        return given["input"].nbytes * (1 - sizes[group.rank()] / max(1, sum(sizes)))
    argument, share = _SHARES[name]
    return sum(tensor.nbytes for tensor in tree_leaves(given[argument])) * share(group.size())


@dataclass(kw_only=True)
class CountSecondStep(Callback):
    def on_step_end(self, ctx):
        if ctx.step == 1:
            self._counter = Counter().__enter__()
        elif ctx.step == 2:
            self._counter.__exit__(None, None, None)
            file = Path(ctx.plan.config.dir, f"sent-{dist.get_rank()}.json")
            file.write_text(json.dumps(self._counter.sent))


_SHARED = """
    launcher.devices=4 train.steps=2 train.seq_len=64 train.global_batch=16 train.micro_batch=2
    train.eval_tokens=0 train.eval_every=0 train.log_every=2 data.tokens=5000
    +callbacks.count={_target_:counted_traffic.CountSecondStep}
"""


def planned_and_counted(settings, name):
    """The bytes of a step, as a mean over four ranks."""
    overrides = [*_SHARED.split(), *settings.split(), f"run.name={name}"]
    plan = Plan.of(Config.resolve(tiny.FILE, overrides))
    step = traffic.Step(
        layout=plan.layout,
        recompute=plan.train.recompute,
        passes=plan.layout.passes(plan.rank_batch // plan.micro_batch),
        tokens=plan.micro_batch * plan.train.seq_len,
    )
    planned = sum(flow.bytes for flow in traffic.flows(Workload.of(plan), step))
    files = list(run(tiny.FILE, overrides).path.glob("sent-*.json"))
    assert len(files) == 4
    return planned, sum(json.loads(file.read_text()) for file in files) / 4
