"""Runs with an adapter or frozen weights: layouts, resumes, parents, refusals and memory."""

import shutil

import pytest
import torch

import adapted
import hf_models as hf
import tiny
import treadle
from adapted import LORA, assert_close, last_logits, train
from treadle import Config, Hardware, Plan, Refused, RunFolder
from treadle_tools.conformance.comparison import differences

TWO = "launcher.devices=2"


def interrupted_copy(run, path):
    copy = RunFolder(shutil.copytree(run.path, path))
    copy.checkpoints.select("last").delete()
    copy.update_status(state="stopped", step=2, stages=[])
    return f"run.dir={path}"


@pytest.mark.parametrize(
    ("base", "tied", "layout"),
    [
        ("bf16", True, [TWO, "strategy=ddp"]),
        ("bf16", True, [TWO, "strategy=tp", "train.recompute=selective"]),
        ("fp8", True, ["launcher.devices=3", "strategy=fsdp2", "train.recompute=full"]),
        ("nf4", False, ["launcher.devices=4", "strategy=fsdp2", "strategy.tp=2"]),
        ("bf16", False, [TWO, "strategy=fsdp2", "strategy.cp=2"]),
        ("nf4", True, [TWO, "strategy.pp=2"]),
    ],
)
def test_a_layout_matches_one_process_and_resumes_exactly(base, tied, layout, tmp_path):
    start = adapted.pretrained(tmp_path, extended=True, tie_word_embeddings=tied, **adapted.WIDE)
    settings = [*start, *LORA, f"model.adapter.base={base}"]
    one, several = train(*settings, "run.name=one"), train(*settings, *layout)
    for name in ("train/loss", "train/grad_norm"):
        assert tiny.series(several, name) == pytest.approx(tiny.series(one, name), rel=2e-4)
    saved = several.checkpoints.select("last").manifest["shapes"]
    assert all("lora" in name or name.endswith("new_rows") for name in saved)
    assert len(saved) == 2 * 14 + (1 if tied else 2)
    resumed = train(*settings, *layout, interrupted_copy(several, tmp_path / "copy"))
    assert differences(several, resumed) == {}


def test_new_rows_first_and_then_everything(tmp_path):
    start = adapted.pretrained(tmp_path, extended=True, tie_word_embeddings=False)
    first = train(*start, "model.freeze=*")
    assert set(tiny.final_weights(first)) == {"embedding.new_rows", "head.new_rows"}
    treadle.export(first, tmp_path / "end")
    treadle.export(first, tmp_path / "start", checkpoint="start")
    before, after = (hf.stored_tensors(tmp_path / each) for each in ("start", "end"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"model.embed_tokens.weight", "lm_head.weight"}
    second = train(*start, f"run.parent={first.path}", "train.steps=6", "optimizer.lr=1e-12")
    assert_close(last_logits(second), last_logits(first))


def test_freeze_keeps_what_it_names_and_trains_the_rest(tmp_path):
    start = adapted.pretrained(tmp_path)
    run = train(*start, "model.freeze=embedding,blocks.0,norm", TWO, "strategy=fsdp2")
    treadle.export(run, tmp_path / "end")
    before, after = (hf.stored_tensors(tmp_path / each) for each in ("base", "end"))
    kept = {name for name in before if torch.equal(before[name], after[name])}
    frozen = ("model.embed_tokens", "model.layers.0.", "model.norm")
    assert kept == {name for name in before if name.startswith(frozen)}


def test_a_chain_of_parents_loses_nothing(tmp_path):
    start = adapted.pretrained(tmp_path)
    full = train(*start)
    child = ["run.inherit=weights", *LORA]
    first = train(*start, *child, f"run.parent={full.path}")
    assert_close(last_logits(first, "start"), last_logits(full))
    still = [*start, *child, f"run.parent={first.path}", "optimizer.lr=1e-12"]
    same, other = train(*still), train(*still, "model.adapter.rank=2")
    for run, continues in ((same, True), (other, False)):
        assert_close(last_logits(run), last_logits(first))
        assert (tiny.final_weights(run)["blocks.0.out.lora_b_0"].norm() > 1e-6) == continues

    full.checkpoints.select("last").delete()
    with pytest.raises(Refused, match="step-00000004 is gone or has changed"):
        treadle.train(tiny.FILE, [*still, interrupted_copy(same, tmp_path / "copy")])


def test_a_changed_base_is_refused(tmp_path):
    start = adapted.pretrained(tmp_path)
    run = train(*start, *LORA)
    model = hf.auto_class("llama").from_pretrained(tmp_path / "base")
    model.model.norm.weight.data = model.model.norm.weight.data + 1
    model.save_pretrained(tmp_path / "changed")
    shutil.move(tmp_path / "changed/model.safetensors", tmp_path / "base/model.safetensors")
    with pytest.raises(Refused, match="weights changed"):
        treadle.train(tiny.FILE, [*start, *LORA, interrupted_copy(run, tmp_path / "copy")])
    with pytest.raises(Refused, match="pretrained weights have changed"):
        treadle.export(run, tmp_path / "out")
    with pytest.raises(Refused, match="pretrained weights have changed"):
        treadle.train(tiny.FILE, [*start, f"run.parent={run.path}", "run.inherit=weights"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            [*LORA, "model.adapter.targets=q_proj,query"],
            r"targets: 'query' matches nothing.*k_proj",
        ),
        ([*LORA, "model.adapter.targets=[]"], "model.adapter.targets"),
        (["model.freeze=blocks.7"], r"model.freeze: 'blocks.7' matches nothing.*blocks.\*.out"),
        (["model.freeze=*"], "model.freeze: this leaves nothing to train"),
        ([*LORA, "train.precision=fp8"], "model.adapter.base=fp8"),
        ([*LORA, "train.precision=fp8", "train.fp8_head=true"], "base=fp8 train.fp8_head=false"),
        ([*LORA, "model.adapter.base=nf4", "model.width=64", TWO, "strategy=tp"], "each 64 inputs"),
    ],
)
def test_mistakes_are_refused_before_ranks_start(overrides, message, tmp_path):
    with pytest.raises(Refused, match=message):
        treadle.train(tiny.FILE, [*overrides, f"run.dir={tmp_path / 'run'}"])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("base", "bytes_each"), [("bf16", 2), ("fp8", 1), ("nf4", 0.5 + 2 / 64)])
def test_the_estimate_counts_an_8b_base_once(base, bytes_each):
    sizes = ["layers=32", "width=4096", "heads=32", "kv_heads=8", "ffn=14336", "tied=false"]
    overrides = [*(f"model.{size}" for size in sizes), "model.adapter=lora"]
    config = Config.resolve(tiny.FILE, [*overrides, f"model.adapter.base={base}"])
    gpu = Hardware(kind="cuda", name="GPU", memory=80 * 2**30, capability=(9, 0))
    plan = Plan.of(config, assumed_hardware=gpu, assumed_vocab_size=128_256)
    adapter, by_token = 41_943_040, 2 * 128_256 * 4096
    assert (plan.parameter_count, plan.trained_count) == (8_030_261_248, adapter)
    memory = plan.memory()
    frozen = (plan.parameter_count - by_token) * bytes_each + 2 * by_token
    assert memory.weights == pytest.approx(frozen + 6 * adapter, rel=1e-3)
    assert (memory.gradients, memory.optimizer) == (4 * adapter, 8 * adapter)
    assert memory.checkpoint == 12 * adapter
