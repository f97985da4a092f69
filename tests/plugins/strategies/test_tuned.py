"""The tuned bf16 path against plain PyTorch, on the CPU and, where there is one, on a GPU."""

import pytest
import torch

import tiny
from treadle import Config, Example, Hardware, Plan
from treadle.loop import weights
from treadle.nn import Batch
from treadle.ranks.peers import Peers
from treadle.testing import run
from treadle_plugins.models.kernels import attention_ops
from treadle_plugins.strategies import accumulating

SHAPE = ["model.layers=2", "model.width=128", "model.heads=4", "train.seq_len=128"]
BERT = ["model=bert", "objective=mlm", "objective.rate=1"]
FP8_HEAD = ["train.precision=fp8", "train.fp8_head=true"]
CASTING_ONCE = [*FP8_HEAD, "train.global_batch=4096"]  # More than one micro-batch takes.
ONCE = ["strategy=fsdp2", "strategy.reshard=false", "strategy.sum_once=true"]
# Every token uses every expert, as bf16 would route a few tokens otherwise than fp32 does.
MOE = ["model=llama_moe", "model.experts=3", "model.active=3", "model.expert_ffn=256"]
MOE += ["model.layers=2", "model.width=256", "model.heads=4"]
GPU = pytest.mark.gpu


def gradients(overrides, device, masked):
    """The loss and gradients of two micro-batches, from the same weights."""
    hardware = (
        Hardware.detect() if device == "cuda" else Hardware(kind="cpu", name="", memory=2**33)
    )
    plan = Plan.of(Config.resolve(tiny.FILE, [*SHAPE, *overrides]), assumed_hardware=hardware)
    peers = Peers.alone(device)
    engine, _ = weights.build_engine(plan, peers.fabric)
    weights.fill(engine, plan.network, 0, None, peers)
    tokens = torch.randint(256, (4, 129), generator=torch.Generator().manual_seed(0)).numpy()
    segments = (tokens[:, :-1] < 8).cumsum(1) if masked else [None] * 4
    examples = [
        Example(tokens=row[:-1], targets=row[1:], weights=row[1:] > 50, segments=ids)
        for row, ids in zip(tokens, segments, strict=True)
    ]
    batches = [Batch.of(examples[i : i + 2]).map(lambda t: t.to(device)) for i in (0, 2)]
    for _ in range(2):  # The second step must replace the first one's gradients.
        loss = engine.forward_backward([b.replace(target_scale=1 / 400) for b in batches])["loss"]
    return loss.item(), {name: grad.float().cpu() for name, grad in engine.gradients().items()}


@pytest.mark.parametrize(
    ("device", "model", "options", "tolerance"),
    [
        ("cpu", ["model=gpt"], ["train.precision=bf16"], 0.06),
        ("cpu", [], ["train.precision=bf16", "train.recompute=selective"], 0.03),
        ("cpu", [], ["optimizer=lean_adamw"], 0.03),
        ("cpu", [], ["train.precision=fp8"], 0.25),
        ("cpu", [], FP8_HEAD, 0.25),
        ("cpu", ["model=gpt"], [*ONCE, "train.precision=bf16"], 0.06),
        ("cpu", [], [*ONCE, *FP8_HEAD], 0.25),
        pytest.param("cuda", ["model=gpt"], ONCE, 0.03, marks=GPU),
        pytest.param("cuda", [], ONCE, 0.03, marks=GPU),
        pytest.param("cuda", [], [*ONCE, *FP8_HEAD], 0.25, marks=GPU),
        pytest.param("cuda", MOE, [], 0.03, marks=GPU),
        pytest.param("cuda", MOE, ONCE, 0.03, marks=GPU),
        pytest.param("cuda", MOE, ["strategy=fsdp2", "train.recompute=full"], 0.03, marks=GPU),
        pytest.param("cuda", MOE, ["train.recompute=selective"], 0.03, marks=GPU),
        pytest.param("cuda", MOE, ["optimizer=lean_adamw"], 0.03, marks=GPU),
        pytest.param("cuda", ["model=gpt"], [], 0.03, marks=GPU),
        pytest.param("cuda", ["model=gpt"], ["strategy=fsdp2"], 0.03, marks=GPU),
        pytest.param("cuda", ["model=gpt"], ["train.recompute=full"], 0.03, marks=GPU),
        pytest.param("cuda", BERT, [], 0.03, marks=GPU),
        pytest.param("cuda", BERT, ["strategy=fsdp2", "train.recompute=full"], 0.03, marks=GPU),
        pytest.param("cuda", [], FP8_HEAD, 0.25, marks=GPU),
        pytest.param("cuda", [], CASTING_ONCE, 0.25, marks=GPU),
        pytest.param("cuda", [], [*CASTING_ONCE, "train.recompute=full"], 0.25, marks=GPU),
        pytest.param("cuda", [], [*FP8_HEAD, "train.recompute=selective"], 0.25, marks=GPU),
        pytest.param(
            "cuda", [], [*FP8_HEAD, "strategy=fsdp2", "train.recompute=full"], 0.25, marks=GPU
        ),
        pytest.param("cuda", [], [], 0.03, marks=GPU),
        pytest.param("cuda", [], ["train.recompute=selective"], 0.03, marks=GPU),
        pytest.param("cuda", [], ["train.recompute=full", "optimizer=lean_adamw"], 0.03, marks=GPU),
        pytest.param("cuda", ["objective.mask_documents=true"], [], 0.03, marks=GPU),
        pytest.param("cuda", [], ["train.precision=fp8"], 0.25, marks=GPU),
        pytest.param("cuda", ["model=gpt"], ["train.precision=fp8"], 0.25, marks=GPU),
        pytest.param("cuda", [], [*FP8_HEAD, "optimizer=lean_adamw"], 0.25, marks=GPU),
        pytest.param("cuda", [], ["strategy=fsdp2"], 0.03, marks=GPU),
        pytest.param("cuda", [], ["strategy=fsdp2", "train.precision=fp8"], 0.25, marks=GPU),
    ],
)
def test_gradients_match_plain_fp32(device, model, options, tolerance):
    masked = "objective.mask_documents=true" in model
    plain = ["train.precision=fp32", "train.compile=false"]
    expected_loss, expected = gradients([*model, *plain], device, masked)
    loss, got = gradients([*model, *options], device, masked)
    assert loss == pytest.approx(expected_loss, rel=2e-3)
    for name, gradient in expected.items():
        assert (got[name] - gradient).norm() <= tolerance * gradient.norm(), name


@GPU
@pytest.mark.parametrize(
    ("model", "options", "tolerance"),
    [
        (["model=gpt"], [], 0.03),
        (BERT, ["strategy=fsdp2", "train.recompute=full"], 0.03),
        (["model.kv_heads=1"], [], 0.03),
        (["model.kv_heads=1"], [*FP8_HEAD, *ONCE], 0.25),
    ],
)
def test_gradients_match_with_our_attention(model, options, tolerance, monkeypatch):
    kernels, calls = attention_ops._kernels(), []
    monkeypatch.setattr(attention_ops, "_kernels", lambda: calls.append(1) or kernels)
    monkeypatch.setattr(attention_ops, "FEWEST_KEYS", 0)
    torch.compiler.reset()
    test_gradients_match_plain_fp32("cuda", [*model, "model.heads=2"], options, tolerance)
    assert calls


@GPU
@pytest.mark.parametrize(
    ("model", "options", "tolerance"),
    [
        (["model=gpt"], [], 0.03),
        ([], ["optimizer=lean_adamw", "train.recompute=full"], 0.03),
        ([], [*FP8_HEAD, "optimizer=lean_adamw"], 0.25),
        ([], CASTING_ONCE, 0.25),
        (MOE, [], 0.03),
    ],
)
def test_gradients_match_when_cuda_graphs_are_replayed(model, options, tolerance, monkeypatch):
    replay, replayed = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replayed.append(g) or replay(g))
    torch.compiler.reset()
    test_gradients_match_plain_fp32("cuda", model, [*options, "train.cuda_graphs=true"], tolerance)
    # Two blocks, each way. The first of the four passes warms up, and the others share graphs.
    assert (len(replayed), len(set(replayed))) == (12, 4)


@pytest.mark.parametrize(
    "layout",
    [
        ["launcher.devices=2", "strategy=ddp"],
        ["launcher.devices=4", "strategy=fsdp2", "strategy.tp=2"],
    ],
)
def test_bf16_on_several_ranks_follows_fp32(layout):
    expected = run(tiny.FILE, ["run.name=plain"])
    got = run(tiny.FILE, ["train.precision=bf16", "train.micro_batch=2", *layout])
    for name in ("train/loss", "train/grad_norm"):
        assert tiny.series(got, name) == pytest.approx(tiny.series(expected, name), rel=0.02)


def test_an_embeddings_bf16_total_keeps_the_many_small_gradients_of_a_common_token():
    """Added one by one, they would stop counting at 256."""
    layer, total = torch.nn.Embedding(5, 8).bfloat16(), torch.ones(5, 8).bfloat16()
    accumulating.adopt(layer, total)
    layer(torch.tensor([3, *[1] * 1023, 0, 3])).sum().backward()
    assert layer.weight.grad is None
    assert total.tolist() == [[value] * 8 for value in (2, 1024, 1, 3, 1)]


def test_compiled_tensor_parallel_blocks_follow_eager_ones():
    options = ["train.precision=bf16", "model.layers=1", "train.steps=3", "train.eval_tokens=0"]
    expected = run(tiny.FILE, [*options, "run.name=plain"])
    layout = ["launcher.devices=2", "strategy=tp", "train.recompute=selective"]
    got = run(tiny.FILE, [*options, *layout, "train.compile=true"])
    assert "uncompiled" not in got.log(0).read_text()
    for name in ("train/loss", "train/grad_norm"):
        assert tiny.series(got, name) == pytest.approx(tiny.series(expected, name), rel=0.02)


def test_compiled_blocks_add_to_whole_gradients_that_are_freed_between_steps():
    options = ["train.precision=bf16", "model.layers=1", "train.steps=3", "train.micro_batch=2"]
    expected = run(tiny.FILE, [*options, "run.name=plain"])
    got = run(tiny.FILE, [*options, *ONCE, "launcher.devices=2", "train.compile=true"])
    assert "uncompiled" not in got.log(0).read_text()
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert tiny.series(got, name) == pytest.approx(tiny.series(expected, name), rel=0.02)


def test_without_a_compiler_the_run_warns_and_goes_on(monkeypatch, tmp_path):
    broken = ["launcher.env.CXX=/no/such/compiler", "launcher.env.CUDA_VISIBLE_DEVICES="]
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    result = tiny.treadle("train", tiny.FILE, "train.compile=true", "train.steps=2", *broken)
    assert result.returncode == 0, result.stderr
    assert "goes on uncompiled" in result.stderr
