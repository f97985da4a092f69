"""Checks of an objective."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from treadle.contracts.dataset import Sample
from treadle.contracts.objective import Example, Objective
from treadle.nn import Batch, Head, padded
from treadle_tools.conformance.bench import Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Fault, Skip


def batch_of(bench: Bench, indices: Iterable[int]) -> Batch:
    samples = bench.plan.samples("train")
    return Batch.of([_example(bench, bench.plan.objective, samples[i], i) for i in indices])


def frames_samples(bench: Bench) -> None:
    plan, samples = bench.plan, bench.plan.samples("train")
    seq_len, overlap = plan.train.seq_len, plan.objective.window(plan.train.seq_len).overlap
    whole = [sample for i in range(16) if len((sample := samples[i]).tokens) > overlap + 2]
    size = overlap + 2  # As at the end of a split.
    short = dataclasses.replace(
        whole[0],
        extras={name: array[:size] for name, array in whole[0].extras.items()},
        tokens=whole[0].tokens[:size],
        starts=whole[0].starts[whole[0].starts < size],
    )
    examples = [_example(bench, plan.objective, s, i) for i, s in enumerate([*whole, short])]
    for example in examples:
        for name, array in _arrays(example).items():
            if len(array) != seq_len:
                raise Fault(
                    f"`{name}` has {len(array)} entries, not train.seq_len = {seq_len}. A sample "
                    "at the end of a split is short, and must be padded."
                )
        ids = np.concatenate((example.tokens, example.targets[example.weights != 0]))
        if ids.min() < 0 or ids.max() >= plan.vocab_size:
            raise Fault(f"it gives ids outside the vocabulary of {plan.vocab_size}.")
        if not (np.isfinite(example.weights) & (example.weights >= 0)).all():
            raise Fault("a weight is negative or not finite.")
        if example.extras.keys() != examples[0].extras.keys():
            raise Fault("its examples don't all have the same `extras`, so they can't be stacked.")
    if not any(example.weights.any() for example in examples):
        raise Fault("no target has any weight.")
    if (count := np.count_nonzero(examples[-1].weights)) > size + 2:
        raise Fault(f"a sample of {size} tokens has {count} weighted targets: padding counts.")


def uses_only_the_given_randomness(bench: Bench) -> None:
    samples, made = bench.plan.samples("train"), []
    for seed, order in enumerate((range(16), reversed(range(16)))):
        objective = bench.fresh()
        with runs.global_seed(seed):
            made.append({i: _arrays(_example(bench, objective, samples[i], i)) for i in order})
    for index, arrays in made[0].items():
        for name, array in arrays.items():
            if not np.array_equal(array, made[1][index][name]):
                raise Fault(
                    f"`{name}` differs for the same sample and `rng`: it uses a global generator, "
                    "or state from earlier calls."
                )


def sums_its_loss(bench: Bench) -> None:
    objective, size = bench.plan.objective, bench.plan.vocab_size
    if type(objective).loss is Objective.loss and type(objective).terms is Objective.terms:
        raise Skip("it keeps the default loss.")
    batch, noise = batch_of(bench, range(4)), torch.Generator().manual_seed(0)
    width = bench.plan.network.head_layer.in_features
    head = Head(weight=torch.randn(padded(size), width, generator=noise) / 4, vocab_size=size)
    hidden = torch.randn(*batch.tokens.shape, width, generator=noise)

    def loss_of(rows: slice, given: Batch = batch) -> float:
        part, other = given.map(lambda tensor: tensor[rows]), hidden[rows].flip(-1)
        frozen = {n: objective.read_frozen(n, head, other, part) for n in objective.frozen_models()}
        loss, metrics = objective.terms(head, hidden[rows], part.replace(frozen=frozen))
        if metrics.keys() != set(objective.metric_names()):
            raise Fault(f"`terms` gives {sorted(metrics)}, which `metric_names` must list.")
        return float(loss)

    whole, halves = loss_of(slice(4)), loss_of(slice(2)) + loss_of(slice(2, 4))
    if not np.isclose(whole, halves, rtol=1e-4):
        raise Fault(
            f"a batch's loss is {whole:.6g}, but its halves' add up to {halves:.6g}. Return the "
            "weighted sum, not a mean: the step divides it."
        )
    if loss_of(slice(4), batch.replace(weights=batch.weights * 0, real=batch.real * 0)) != 0:
        raise Fault("sequences that only pad a batch have a loss. Multiply by `batch.weights`.")


def matches_one_process_under_fsdp2(bench: Bench) -> None:
    runs.require_layout(bench, "fsdp2", runs.FSDP2, "It depends on how the batch is divided.")


def matches_one_process_under_tp(bench: Bench) -> None:
    cause = "The head is divided there: use `head.cross_entropy` or `head.logits`, not its weight."
    runs.require_layout(bench, "tp", runs.TP, cause)


def _example(bench: Bench, objective: Objective, sample: Sample, index: int) -> Example:
    assert bench.plan.codec is not None
    rng = np.random.default_rng([0, index])
    return objective.example(sample, bench.plan.train.seq_len, bench.plan.codec, rng)


def _arrays(example: Example) -> dict[str, Any]:
    own = {name: value for name, value in vars(example).items() if isinstance(value, np.ndarray)}
    return own | dict(example.extras)


CHECKS = (
    runs.passes_preflight,
    frames_samples,
    uses_only_the_given_randomness,
    sums_its_loss,
    runs.trains,
    runs.resumes_exactly,
    matches_one_process_under_fsdp2,
    matches_one_process_under_tp,
)
