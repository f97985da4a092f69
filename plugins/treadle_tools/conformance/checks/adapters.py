"""Checks of an adapter."""

import torch
from torch import Tensor

from treadle.contracts.model import Weights
from treadle.loop import origin
from treadle.loop.frozen import ForwardEngine
from treadle.loop.weights import initial_tensor
from treadle.nn import Root
from treadle_tools.conformance.bench import Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Fault


def freezes_the_base(bench: Bench) -> None:
    if not bench.plan.trained_count:
        raise Fault("`attach` leaves no parameter to train.")
    if not bench.plan.unsaved:
        raise Fault("`attach` freezes nothing. Begin it with `network.requires_grad_(False)`.")


def starts_from_the_seed(bench: Bench) -> None:
    for name in bench.plan.network.named_tensors():
        with runs.global_seed(1):
            one = _tensor(origin.starting_weights(bench.plan, None), name)
        with runs.global_seed(2):
            other = _tensor(origin.starting_weights(bench.plan, None), name)
        if not torch.equal(one, other):
            raise Fault(f"`starting_tensor` draws '{name}' without using its generator.")


def starts_as_the_base(bench: Bench) -> None:
    plan = bench.plan
    declared = plan.base_network.named_tensors()

    def base(name: str) -> Tensor:
        return initial_tensor(plan.base_network, name, declared[name], plan.run.seed)

    start = origin.starting_weights(plan, None)
    if _differ(_logits(bench, start, adapted=True), _logits(bench, base, adapted=False)):
        raise Fault("before any training, the adapter already changes the model's logits.")


def reaches_all_its_parameters(bench: Bench) -> None:
    start, end = origin.starting_weights(bench.plan, None), _trained(bench)
    for name, parameter in bench.plan.network.named_parameters():
        if parameter.requires_grad and torch.equal(_tensor(start, name), _tensor(end, name)):
            raise Fault(f"training never changed '{name}'. Use it in the forward pass.")


def merges_exactly(bench: Bench) -> None:
    trained = _trained(bench)
    merged = origin.merged_weights(bench.plan, trained)
    if _differ(_logits(bench, merged, adapted=False), _logits(bench, trained, adapted=True)):
        raise Fault("with the weights of `merged_tensor`, the base gives other logits.")


def matches_one_process_under_fsdp2(bench: Bench) -> None:
    cause = "Read a block's parameters only while that block runs: until then they are sharded."
    runs.require_layout(bench, "fsdp2", runs.FSDP2, cause)


def matches_one_process_under_tp(bench: Bench) -> None:
    cause = "List each parameter that runs along a divided dimension in `Structure.tp_cuts`."
    runs.require_layout(bench, "tp", runs.TP, cause)


def _tensor(weights: Weights, name: str) -> Tensor:
    tensor = weights(name)
    assert tensor is not None, name
    return tensor


def _trained(bench: Bench) -> Weights:
    return origin.saved_weights(bench.plan, bench.straight().checkpoints.select("last"))


def _logits(bench: Bench, weights: Weights, adapted: bool) -> Tensor:
    plan = bench.plan
    root = Root(plan.build_network(adapted), plan.objective, plan.vocab_size)
    engine = ForwardEngine(root, plan, torch.device("cpu"))
    for name, shard in {**engine.parameters, **engine.buffers}.items():
        shard.local.copy_(_tensor(weights, name))
    generator = torch.Generator().manual_seed(0)
    return engine.logits(torch.randint(plan.vocab_size, (4, 8), generator=generator))


def _differ(got: Tensor, expected: Tensor) -> bool:
    return not (got - expected).norm() <= 1e-4 * expected.norm()


CHECKS = (
    runs.passes_preflight,
    freezes_the_base,
    starts_from_the_seed,
    starts_as_the_base,
    runs.trains,
    reaches_all_its_parameters,
    merges_exactly,
    runs.resumes_exactly,
    matches_one_process_under_fsdp2,
    matches_one_process_under_tp,
)
