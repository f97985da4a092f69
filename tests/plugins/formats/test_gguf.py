"""GGUF exports, run by real llama.cpp beside transformers."""

import json
import random
from dataclasses import replace

import gguf
import pytest
import torch

import hf_models
import treadle
from llama_cpp import needs_llama_cpp, serving
from tiny_tokenizers import real
from treadle.testing import sample_documents
from treadle_plugins.formats import gguf_tokenizer
from treadle_plugins.tokenizers import BPE, Bytes, Extended
from treadle_plugins.tokenizers.codec import JsonCodec

CHANCE = random.Random(0)
PIECES = [
    "the",
    " wire",
    "'s",
    "'LL",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "4",
    "2048",
    "é",
    "芯片",
    "🙂",
]
PIECES += ["_", "=>", " 0x1F", ".", "Ba", "bada"]
TEXTS = [*sample_documents(5), *("".join(CHANCE.choices(PIECES, k=30)) for _ in range(40))]


def trained(cuts=None, **model):
    """A fitted BPE, with other rules for cutting text if they are given."""
    definition = BPE(vocab_size=500).build([*TEXTS, *TEXTS]).definition
    spec = {**definition.spec, "model": definition.spec["model"] | model}
    if cuts:
        byte_level = spec["pre_tokenizer"] | {"use_regex": cuts["type"] == "Digits"}
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [cuts, byte_level]}
    return JsonCodec(replace(definition, spec=spec))


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


CASES = {
    "llama": lambda: trained(split(gguf_tokenizer._LLAMA3), ignore_merges=True),
    "mistral": trained,
    "qwen2": lambda: trained(split(gguf_tokenizer._LLAMA3.replace("{1,3}", ""))),
    "qwen3": lambda: Bytes().build(()),
}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        *((kind, None) for kind in CASES),
        ("qwen3", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}),
        ("qwen3", {"rope_type": "linear", "factor": 4.0}),
    ],
)
def test_llama_cpp_gives_the_same_tokens_and_probabilities(kind, rope, tmp_path):
    codec, changes = CASES[kind](), {"rope_parameters": rope} if rope else {}
    theirs = hf_models.save(kind, tmp_path / "model", codec, **changes)
    treadle.export(tmp_path / "model", tmp_path / "out", format="gguf", dtype="fp32")
    prompt = codec.encode(TEXTS[0])[:60]
    with torch.no_grad():
        expected = theirs(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    with serving(tmp_path / "out/model.gguf") as ask:
        for text in TEXTS:
            assert ask("tokenize", content=text)["tokens"] == codec.encode(text), text
        answer = ask(
            "completion",
            prompt=prompt,
            n_predict=1,
            n_probs=8,
            temperature=0,
            logit_bias=[[65, 99]],
        )
    likeliest = answer["completion_probabilities"][0]["top_logprobs"]
    assert [each["id"] for each in likeliest] == expected.topk(8).indices.tolist()
    assert [each["logprob"] for each in likeliest] == pytest.approx(
        expected.topk(8).values.tolist(), abs=1e-3
    )


@needs_llama_cpp
def test_an_extended_smollm2_tokenizer_keeps_its_ids_and_template(tmp_path):
    base, folder = real(hf_models.SMOLLM2), tmp_path / "base"
    folder.mkdir()
    base.save(folder)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    codec = Extended(base=str(folder), new_tokens=50).build([*TEXTS, *TEXTS])
    assert codec.size > base.size
    hf_models.save("qwen2", tmp_path / "model", codec)
    treadle.export(tmp_path / "model", tmp_path / "out", format="gguf", dtype="q8_0")
    with serving(tmp_path / "out/model.gguf") as ask:
        for text in TEXTS:
            assert ask("tokenize", content=text)["tokens"] == codec.encode(text), text
        prompt = ask("apply-template", messages=[{"role": "user", "content": "Hi"}])["prompt"]
    assert prompt.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(("dtype", "error"), [("bf16", 2**-8), ("fp16", 2**-11), ("q8_0", 1 / 200)])
def test_each_type_holds_the_weights_to_its_precision(dtype, error, tmp_path):
    weights = hf_models.save("qwen3", tmp_path / "model").state_dict()
    treadle.export(tmp_path / "model", tmp_path / "out", format="gguf", dtype=dtype)
    stored = {each.name: each for each in gguf.GGUFReader(tmp_path / "out/model.gguf").tensors}
    up, expected = stored["blk.1.ffn_up.weight"], weights["model.layers.1.mlp.up_proj.weight"]
    assert up.tensor_type.name == {"fp16": "F16"}.get(dtype, dtype.upper())
    values = torch.tensor(gguf.dequantize(up.data, up.tensor_type))
    assert (values - expected).abs().max() <= error * expected.abs().max()


def test_what_gguf_cannot_express_is_refused_and_leaves_nothing(tmp_path):
    hf_models.save("gpt2", tmp_path / "gpt2")
    hf_models.save("llama", tmp_path / "cuts", trained(split(r"\w+")))
    hf_models.save("llama", tmp_path / "lower")
    spec = json.loads((file := tmp_path / "lower/tokenizer.json").read_text())
    file.write_text(json.dumps(spec | {"normalizer": {"type": "Lowercase"}}))
    for name, cause in (("gpt2", "'gpt2' model"), ("cuts", "cutting text"), ("lower", "Lowercase")):
        with pytest.raises(treadle.Refused, match=cause):
            treadle.export(tmp_path / name, tmp_path / "out", format="gguf")
        assert not (tmp_path / "out").exists()
