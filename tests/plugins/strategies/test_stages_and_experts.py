"""Pipeline and expert parallelism against one process. layout_parity.py runs the whole matrix."""

import dataclasses
import itertools
from pathlib import Path

import pytest
import torch

import divided
import tiny
import treadle
from hf_models import stored_tensors
from treadle import Config, Plan
from treadle.nn import Batch, Root
from treadle.testing import spawn
from treadle_plugins.strategies import stages
from treadle_tools.preflight import memory, rank_parts

EXAMPLE = str(Path(__file__).parents[3] / "docs/examples/own_experts.py")
FIRST_STAGE = "[embedding.*,blocks.0.*,blocks.1.*,blocks.2.*]"


def plan_of(model, layout, **known):
    recipe, settings = tiny.FILE, divided.MODELS.get(model)
    if model == "example":
        recipe, settings = EXAMPLE, "data=synthetic tokenizer=bytes model.width=16"
    plan = Plan.of(Config.resolve(recipe, f"{settings} {layout}".split()), **known)
    return plan.replace(codec=plan.known_codec)


def batch_of(sequences, tokens, seed):
    ids = torch.randint(1, 256, (sequences, tokens), generator=torch.Generator().manual_seed(seed))
    batch = Batch.of_tokens(ids).replace(targets=ids.roll(1), weights=torch.ones(ids.shape))
    return batch.replace(target_scale=0.01, sequence_scale=0.5)


def engine_and_whole_model(plan, peers, starve):
    """With the same weights, large enough that every gradient matters."""
    from treadle.loop.weights import build_engine, shards_of

    engine, _ = build_engine(plan, peers.fabric)
    network = plan.build_network().to_empty(device="cpu")
    network.tie()
    torch.manual_seed(0)
    for name, tensor in network.named_tensors().items():
        tensor.data.normal_(0, 0.3)
        if starve and name.endswith("router.bias"):
            tensor[2:] = -100
        shard = shards_of(engine)[name]
        shard.local.copy_(shard.cut(tensor.data))
    engine.weights_changed()
    return engine, Root(network, plan.objective, plan.vocab_size)


def compare_a_step(engine, root, peers, count, tokens, tolerance):
    groups = engine.plan.layout.data_ranks
    batches = [batch_of(1, tokens, seed) for seed in range(count * groups)]
    totals = engine.forward_backward(batches[engine.data_rank :: groups])
    root.zero_grad()
    expected = {}
    for batch in batches:
        loss, own = root(batch)
        loss.backward()
        expected = {name: total + expected.get(name, 0) for name, total in own.items()}
    everyone = peers.gather({name: total.tolist() for name, total in totals.items()})
    for name, total in expected.items():
        found = sum(torch.tensor(own.get(name, 0.0)) for own in everyone)
        assert (found - total).norm() <= tolerance * total.norm(), name
    gradients = engine.gradients()
    for name, parameter in root.network.named_tensors().items():
        if parameter.requires_grad:
            found = engine.parameters[name].like(gradients[name]).gather()
            assert (found - parameter.grad).norm() <= tolerance * parameter.grad.norm(), name


@torch.no_grad()
def compare_next_logits(engine, root, tolerance):
    batch = batch_of(2, 5, seed=0)
    expected, _ = root(batch, lambda head, hidden: head.logits(hidden[:, -1]))
    assert (engine.logits(batch.tokens) - expected).norm() <= tolerance * expected.norm()


def count_passes_that_await_backward(engine):
    counts = [0]

    def after_forward(_root, _inputs, results):
        counts.append(counts[-1] + 1)
        if results[0].requires_grad:
            results[0].register_hook(lambda _: counts.append(counts[-1] - 1))

    engine.root.register_forward_hook(after_forward)
    return counts


def compare_with_the_estimate(engine, most_waiting):
    plan, layout = engine.plan, engine.plan.layout
    plan = plan.replace(train=dataclasses.replace(plan.train, global_batch=5 * layout.data_ranks))
    part = rank_parts.parts(plan, micro_batch=1)[engine.mesh.pp.rank]
    stored = sum(gradient.numel() for gradient in engine.gradients().values())
    if stored:
        assert part.in_flight == most_waiting / layout.interleave
    assert memory._trained_here(plan, part) == pytest.approx(stored, rel=0.05)


def compare_layouts(cases):
    from treadle.ranks.peers import Peers

    peers = Peers("cpu")
    for model, layout, starve in cases:
        print(model, layout)
        plan = plan_of(model, layout, assumed_shape=peers.shape)
        engine, root = engine_and_whole_model(plan, peers, starve)
        tolerance = 1e-4 if plan.precision == "fp32" else 0.1
        waiting = count_passes_that_await_backward(engine)
        compare_a_step(engine, root, peers, 5, 8, tolerance)
        compare_with_the_estimate(engine, max(waiting))
        compare_next_logits(engine, root, tolerance)
        if plan.layout.interleave > 1:  # Another shape, and too few micro-batches.
            compare_a_step(engine, root, peers, 1, 12, tolerance)


def test_every_gradient_matches_the_whole_models():
    cases = [
        ("moe-bias", "strategy.pp=2 strategy.interleave=2 strategy.ep=2", False),
        # The first stage has nothing to train.
        ("moe-loss", f"strategy.pp=2 strategy.tp=2 model.freeze={FIRST_STAGE}", False),
        # Two experts get all tokens, so half of the ranks are sent none. Two ranks shard three.
        ("moe-loss", "strategy.ep=2 strategy.tp=2 train.recompute=selective model.experts=6", True),
        ("example", "strategy.pp=2 strategy.ep=2 train.recompute=full", False),
        ("gpt", "strategy.pp=4 train.precision=bf16", False),
        ("gpt", "strategy.pp=2 strategy.sum_once=true train.precision=bf16", False),
        ("moe-loss", "strategy.ep=2 strategy.reshard=false strategy.sum_once=true", True),
    ]
    assert spawn(compare_layouts, 4, cases, timeout=300) == [0] * 4


def test_a_run_moves_to_a_pipeline_which_follows_a_phase_and_exports(tmp_path):
    more = ["+train.phases.long={start:50%,seq_len:32,global_batch:3}", "optimizer.eps=1e-5"]
    moved = divided.moved("moe-muon", ["ep2", "pp2-interleaved"], *more)
    expected = divided.one_process("moe-muon", *more)
    assert max(divided.gaps(moved, expected).values()) < 1e-5
    assert moved.texts() == expected.texts()
    for name, run in (("moved", moved), ("expected", expected)):
        treadle.export(run, tmp_path / name)
    torch.testing.assert_close(*(stored_tensors(tmp_path / name) for name in ("moved", "expected")))


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [("strategy.pp=2", (10, 6)), ("strategy.pp=2 strategy.interleave=2", (5, 5, 5, 1))],
)
def test_the_head_counts_as_the_blocks_that_it_costs(layout, sizes):
    shape = "model.layers=16 model.width=2048 model.heads=32 model.kv_heads=8 model.ffn=8192"
    config = Config.resolve(tiny.FILE, f"{shape} {layout} launcher.devices=2".split())
    assert Plan.of(config, assumed_vocab_size=128_256).layout.stage_blocks == sizes


@pytest.mark.parametrize("count", [2, 3, 4])
def test_no_other_cut_has_a_faster_slowest_stage(count):
    def slowest(sizes, head):
        return max(10 * max(sizes), 10 * sizes[-1] + head)

    for layers, head in itertools.product(range(4, 13), range(61)):
        cuts = [(0, *ends, layers) for ends in itertools.combinations(range(1, layers), count - 1)]
        every = [tuple(b - a for a, b in itertools.pairwise(ends)) for ends in cuts]
        sizes = stages.even_spans((10,) * layers, head, count)
        assert sizes in every
        assert slowest(sizes, head) == min(slowest(other, head) for other in every)
