"""LoRA's loss, gradients and exports against PEFT's and transformers'."""

import peft
import pytest
import torch
import transformers
from torch.nn import functional

import adapted
import hf_models as hf
import tiny
import treadle
from adapted import LORA, assert_close
from tiny_tokenizers import real
from treadle import Config, Plan, Refused
from treadle.loop import origin
from treadle.nn import Batch, Root
from treadle_plugins.adapters.lora import peft_export


def test_smollm2s_loss_and_gradients_equal_pefts():
    codec = real(hf.SMOLLM2)
    model = ["model=llama", f"model.pretrained={hf.SMOLLM2}", "model.adapter=lora"]
    plan = Plan.of(
        Config.resolve(tiny.FILE, [*model, "tokenizer=hf", f"tokenizer.path={hf.SMOLLM2}"])
    )
    plan = plan.replace(codec=codec)
    network, start = (
        plan.build_network().to_empty(device="cpu"),
        origin.starting_weights(plan, None),
    )
    network.tie()
    torch.manual_seed(0)
    ours = network.named_tensors()
    for name, tensor in ours.items():
        tensor.data.copy_(torch.randn(tensor.shape) / 100 if "lora_b" in name else start(name))
    ids = torch.tensor(
        [plan.codec.encode("A latch is open while its clock is high, and then holds.")]
    )
    batch = Batch.of_tokens(ids[:, :-1])
    batch = batch.replace(targets=ids[:, 1:], weights=torch.ones_like(batch.weights))
    loss = Root(network, plan.objective, plan.vocab_size)(batch)[0]
    loss.backward()

    # In fp32, their own gradients are 2e-4 from these on some CPUs.
    base = transformers.AutoModelForCausalLM.from_pretrained(hf.SMOLLM2, dtype=torch.float64)
    theirs = peft.get_peft_model(
        base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    ).double()
    for name, (a, b) in peft_export.pairs_of(plan, ours.get).items():
        base.get_submodule(name).lora_A.default.weight.data.copy_(a)
        base.get_submodule(name).lora_B.default.weight.data.copy_(b)
    expected = functional.cross_entropy(theirs(ids[:, :-1]).logits[0], ids[0, 1:], reduction="sum")
    expected.backward()

    assert plan.trained_count == theirs.get_nb_trainable_parameters()[0]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, (a, b) in peft_export.pairs_of(plan, lambda name: ours[name].grad).items():
        assert_close(a, base.get_submodule(name).lora_A.default.weight.grad)
        assert_close(b, base.get_submodule(name).lora_B.default.weight.grad)
    assert all(ours[name].grad is None for name in ours.keys() & plan.unsaved)


@pytest.mark.parametrize(
    ("kind", "plugin", "tied", "more"),
    [
        ("llama", "llama", True, []),
        ("llama", "llama", False, ["model.adapter.targets=q_proj,v_proj,blocks.1.down"]),
        ("qwen2", "hf", False, []),
        ("gpt2", "gpt", True, []),
        ("gpt2", "hf", True, []),
    ],
)
def test_both_exports_give_the_logits_of_training(kind, plugin, tied, more, tmp_path):
    start = adapted.pretrained(tmp_path, kind, plugin, extended=True, tie_word_embeddings=tied)
    run = adapted.train(*start, *LORA, *more)
    expected = adapted.last_logits(run)
    assert (expected - adapted.last_logits(run, "start")).norm() > 1e-3 * expected.norm()
    treadle.export(run, tmp_path / "merged")
    treadle.export(run, tmp_path / "peft", format="peft")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for model in (merged, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")):
        with torch.no_grad():
            assert_close(model(adapted.tokens_of(expected.shape[1])).logits[:, -1], expected)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    for side in ("get_input_embeddings", "get_output_embeddings"):
        old, new = getattr(base, side)().weight, getattr(merged, side)().weight
        assert len(new) == len(old) + 20 and torch.equal(new[: len(old)], old)


@pytest.mark.parametrize(("base", "error"), [("fp8", 0.027), ("nf4", 0.092)])
def test_a_merge_is_into_the_quantised_base(base, error, tmp_path):
    start = adapted.pretrained(tmp_path, **adapted.WIDE)
    run = adapted.train(*start, *LORA, f"model.adapter.base={base}")
    treadle.export(run, tmp_path / "merged")
    merged, expected = (
        hf.auto_class("llama").from_pretrained(tmp_path / "merged"),
        adapted.last_logits(run),
    )
    with torch.no_grad():
        assert_close(merged(adapted.tokens_of(expected.shape[1])).logits[:, -1], expected)

    treadle.export(run, tmp_path / "start", checkpoint="start")
    name = "model.layers.0.self_attn.k_proj.weight"
    original, held = (hf.stored_tensors(tmp_path / each)[name] for each in ("base", "start"))
    assert ((held - original).norm() / original.norm()).item() == pytest.approx(error, rel=0.1)
    if base == "nf4":
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        theirs = dequantize_4bit(*quantize_4bit(original.bfloat16().float(), quant_type="nf4"))
        assert torch.equal(held, theirs)

    with pytest.raises(Refused, match=r"can't be exported as 'pefts'. Its adapter writes: peft"):
        treadle.export(run, tmp_path / "other", format="pefts")
