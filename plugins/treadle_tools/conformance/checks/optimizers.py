"""Checks of an optimizer."""

import torch
from torch import Tensor

from treadle.contracts.optimizer import Update
from treadle.errors import Refused
from treadle.loop.weights import initial_tensor
from treadle.nn import Shard
from treadle_tools.conformance.bench import Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Fault, Skip


def descends(bench: Bench) -> None:
    gradients = _gradients(bench, 1)
    for name, change in _changes(bench, [1.0]).items():
        if not change.isfinite().all():
            raise Fault(f"a step made '{name}' not finite.")
        if (change * gradients[name]).sum() > 0:
            raise Fault(f"a step moved '{name}' up its gradient.")
    if not any(change.any() for change in _changes(bench, [1.0]).values()):
        raise Fault("a step changed no weight. Change each `Shard.local` in place.")


def follows_the_schedule(bench: Bench) -> None:
    full, low = _changes(bench, [1.0]), _changes(bench, [1.0], factor=0.1)
    if all(torch.equal(full[name], low[name]) for name in full):
        raise Fault("it ignores `Update.lr`, so the schedule has no effect.")


def clips(bench: Bench) -> None:
    plain, divided = _changes(bench, [1.0, 1.0]), _changes(bench, [1.0, 64.0])
    for name in plain:
        if (plain[name] - divided[name]).norm() > 0.02 * plain[name].norm():
            raise Fault(
                f"it doesn't divide the gradient of '{name}' by `Update.divisor`, so train.clip "
                "has no effect."
            )


def skips_a_bad_step(bench: Bench) -> None:
    for name, change in _changes(bench, [torch.nan]).items():
        if (change != 0).any():
            raise Fault(f"'{name}' changed although `Update.skip` was 1.")


def matches_one_process_under_fsdp2(bench: Bench) -> None:
    cause = (
        "A rank has only a piece of each parameter: take norms of `Shard.gather()`, and save state "
        "as `Shard.like(...)`."
    )
    try:
        runs.require_layout(bench, "fsdp2", runs.FSDP2, cause)
    except Refused as error:
        raise Skip(f"it refuses to be sharded: {error}") from None


def _gradients(bench: Bench, step: int) -> dict[str, Tensor]:
    noise, parameters = torch.Generator().manual_seed(step), bench.plan.network.named_parameters()
    return {name: torch.randn(p.shape, generator=noise) / 8 for name, p in parameters}


def _changes(bench: Bench, scales: list[float], factor: float = 1.0) -> dict[str, Tensor]:
    """How the weights move in a step for each scale, which is its gradients' and its divisor's."""
    optimizer, network = bench.fresh(), bench.plan.network
    dtype = torch.bfloat16 if optimizer.weight_precision == "bf16" else torch.float32
    start = {n: initial_tensor(network, n, p, 0).to(dtype) for n, p in network.named_parameters()}
    shards = {name: Shard.whole(name, tensor.clone()) for name, tensor in start.items()}
    with runs.global_seed(0):
        updater = optimizer.build(shards, network, 0)
        for step, scale in enumerate(map(torch.tensor, scales), 1):
            update = Update(
                step=step,
                lr=optimizer.lr * factor,
                gradients={n: (g * scale).to(dtype) for n, g in _gradients(bench, step).items()},
                divisor=scale.nan_to_num(1.0),
                skip=scale.isnan().float(),
            )
            updater.step(update)
    return {name: shards[name].local.detach().float() - start[name].float() for name in start}


CHECKS = (
    runs.passes_preflight,
    descends,
    follows_the_schedule,
    clips,
    skips_a_bad_step,
    runs.trains,
    runs.resumes_exactly,
    matches_one_process_under_fsdp2,
)
