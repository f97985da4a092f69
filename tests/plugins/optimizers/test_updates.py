"""Each optimizer's update against an independent one."""

import pytest
import torch

import tiny
from treadle import Config, Plan, Update
from treadle.nn import Shard
from treadle.testing import run
from treadle_plugins.optimizers import AdamW, LeanAdamW, Muon
from treadle_plugins.optimizers.lean_updater import round_at_random

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def drive(optimizer, device="cpu", dtype=torch.float32, steps=3, skip=0.0, copies=None):
    """The network, its weights before and after some steps, and the steps' clipped gradients."""
    network = Plan.of(Config.resolve(tiny.FILE)).network
    generator = torch.Generator().manual_seed(0)

    def draw():
        drawn = {
            n: torch.randn(p.shape, generator=generator) for n, p in network.named_parameters()
        }
        return {name: tensor.bfloat16().to(device, dtype) for name, tensor in drawn.items()}

    before, history = draw(), [draw() for _ in range(steps)]
    shards = {name: Shard.whole(name, tensor.clone()) for name, tensor in before.items()}
    if copies is not None:
        copies.update({name: tensor.bfloat16() for name, tensor in before.items()})
    updater = optimizer.build(shards, network, 0)
    scalars = {"divisor": torch.tensor(2.0).to(device), "skip": torch.tensor(skip).to(device)}
    for step, gradients in enumerate(history, 1):
        given = {name: 2 * (torch.nan * g if skip else g) for name, g in gradients.items()}
        offer = {"copies": dict(copies or {})}
        updater.step(Update(step=step, lr=optimizer.lr, gradients=given, **scalars, **offer))
    return network, before, {name: shard.local for name, shard in shards.items()}, history


def reference(make, weight, gradients):
    weight = weight.float().clone()
    optimizer = make([weight])
    for weight.grad in (gradient.float().clone() for gradient in gradients):
        optimizer.step()
    return weight


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [(AdamW, torch.float32, 1e-5), (LeanAdamW, torch.bfloat16, 0.06)],
)
def test_adamw_matches_torch_and_decays_only_matrices(kind, dtype, tolerance, device):
    _, before, after, history = drive(kind(lr=0.1), device, dtype)
    for name, weight in before.items():
        decay = 0.1 if weight.ndim == 2 else 0
        expected = reference(
            lambda p, decay=decay: torch.optim.AdamW(p, 0.1, (0.9, 0.95), weight_decay=decay),
            weight,
            [gradients[name] for gradients in history],
        )
        assert (after[name] - expected).norm() <= tolerance * (expected - weight).norm(), name


@pytest.mark.parametrize("device", DEVICES)
def test_muon_treats_each_part_of_a_fused_projection_as_torch_treats_a_matrix(device):
    network, before, after, history = drive(Muon(lr=0.01), device)
    name, split = "blocks.1.qkv.weight", network.shape.qkv.split
    for index, (weight, got) in enumerate(
        zip(split(before[name]), split(after[name]), strict=True)
    ):
        expected = reference(
            lambda p: torch.optim.Muon(p, lr=0.01, adjust_lr_fn="match_rms_adamw"),
            weight,
            [split(gradients[name])[index] for gradients in history],
        )
        assert (got - expected).norm() <= 0.05 * (expected - weight).norm()  # torch's is in bf16.


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", [AdamW(), LeanAdamW(), Muon()], ids=["adamw", "lean", "muon"])
def test_a_skipped_step_changes_no_weight(optimizer, device):
    dtype = torch.bfloat16 if optimizer.weight_precision == "bf16" else torch.float32
    _, before, after, _ = drive(optimizer, device, dtype, steps=1, skip=1.0)
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_random_rounding_is_unbiased():
    exact = torch.tensor([[1.001], [-3.0003], [1e-20]]).expand(3, 65_536).contiguous()
    rounded = round_at_random(exact, torch.arange(65_536, dtype=torch.int32))
    torch.testing.assert_close(rounded.double().mean(1), exact[:, 0].double(), rtol=1e-7, atol=0)


def test_lean_adamw_keeps_steps_far_below_the_spacing_of_bf16():
    common = ["schedule=constant", "schedule.warmup=0", "train.eval_every=0", "train.log_every=50"]
    parent = run(tiny.FILE, [*common, "optimizer=muon", "optimizer.lr=3e-3", "train.steps=40"])
    common += [f"run.parent={parent.path}", "train.steps=190", "optimizer.lr=1e-5"]
    falls = {}
    for name in ("adamw", "lean_adamw"):
        losses = tiny.series(run(tiny.FILE, [*common, f"optimizer={name}"]), "val/loss")
        falls[name] = losses[0] - losses[-1]
    print(falls)
    assert falls["adamw"] > 0.01
    assert falls["lean_adamw"] >= 0.95 * falls["adamw"]


@pytest.mark.gpu
@pytest.mark.parametrize("skip", [0.0, 1.0])
def test_the_adamw_kernel_matches_torch_and_writes_the_copies(skip, device):
    expected = drive(AdamW(lr=0.1), device, skip=skip)[2]
    got = drive(AdamW(lr=0.1), device, skip=skip, copies=(copies := {}))[2]
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(copies, {name: weight.bfloat16() for name, weight in got.items()})
