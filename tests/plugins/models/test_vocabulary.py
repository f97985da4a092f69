"""Rows follow their tokens into another tokenizer."""

import json
import random
import shlex

import pytest
import torch
import transformers

import hf_models as hf
import tiny
from treadle import Config, Plan, Refused
from treadle_plugins.models import HF, Bert, Llama
from treadle_plugins.tokenizers import BPE, Extended
from treadle_plugins.tokenizers import HF as HFTokenizer

GENERAL = ["the cat sat on the mat, and then the dog came in for its dinner"] * 20
DOMAIN = ["always_ff posedge clock begin counter <= counter + increment; end"] * 20


@pytest.fixture(scope="module")
def base():
    return BPE(vocab_size=290).build(GENERAL)


@pytest.mark.parametrize(("kind", "plugin"), [("llama", Llama), ("bert", Bert), ("roberta", HF)])
def test_new_rows_start_at_the_mean_of_their_pieces(kind, plugin, base, tmp_path):
    old = hf.save(kind, tmp_path / "in", base)
    codec = Extended(base=str(tmp_path / "in"), new_tokens=20).build(DOMAIN)
    model = plugin(pretrained=str(tmp_path / "in"))
    assert f"{base.size} tokens kept, 0 moved, 20 added" in str(model._rows(codec))
    network = hf.load(model, codec)
    assert not network.head_layer.weight[codec.size :].any()

    new = hf.auto_class(kind).from_pretrained(hf.export(model, network, codec, tmp_path / "out"))
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        pairs = zip(*(getattr(m, layer)().parameters() for m in (old, new)), strict=True)
        for before, after in pairs:
            assert len(after) == codec.size and torch.equal(after[: base.size], before)
            for index in range(base.size, codec.size):
                pieces = base.encode(codec.decode([index]))
                assert len(pieces) > 1
                torch.testing.assert_close(after[index], before[pieces].mean(0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode(DOMAIN[0], add_special_tokens=False) == codec.encode(DOMAIN[0])


def test_a_renumbered_tokenizer_gives_the_same_model(base, tmp_path):
    old = hf.save("llama", tmp_path / "in", base)
    (other := tmp_path / "other").mkdir()
    base.save(other)
    spec = json.loads((other / "tokenizer.json").read_text())
    order = random.Random(0).sample(range(base.size), base.size)
    spec["model"]["vocab"] = {token: order[i] for i, token in enumerate(base.vocabulary())}
    for token in spec["added_tokens"]:
        token["id"] = order[token["id"]]
    (other / "tokenizer.json").write_text(json.dumps(spec))
    codec, model = HFTokenizer(path=str(other)).build(()), Llama(pretrained=str(tmp_path / "in"))
    assert model._rows(codec).moved == sum(new != index for index, new in enumerate(order))

    network = hf.load(model, codec)
    ours = hf.logits(network, torch.tensor([codec.encode(GENERAL[0])]), codec.size)
    theirs = old(torch.tensor([base.encode(GENERAL[0])])).logits
    torch.testing.assert_close(ours[..., order], theirs, atol=1e-4, rtol=0)
    out = hf.export(model, network, codec, tmp_path / "out")
    for name in ("config.json", "generation_config.json"):
        assert json.loads((out / name).read_text())["eos_token_id"] == order[base.special.end]


def test_stored_padding_rows_are_dropped(tmp_path):
    hf.save("qwen2", tmp_path / "in", vocab_size=320)
    model = Llama(pretrained=str(tmp_path / "in"))
    out = hf.export(model, hf.load(model), hf.CODEC, tmp_path / "out")
    assert len(hf.stored_tensors(out)["model.embed_tokens.weight"]) == hf.CODEC.size


def test_tokenizers_that_do_not_fit_are_refused(base, tmp_path):
    hf.save("llama", tmp_path / "bare", tokenizer=False)
    assert Llama(pretrained=str(tmp_path / "bare")).prepare(hf.CODEC)
    with pytest.raises(Refused, match="have 261 rows"):
        Llama(pretrained=str(tmp_path / "bare")).prepare(base)
    base.save(tmp_path / "bare")
    with pytest.raises(Refused, match="only 261 rows"):
        Llama(pretrained=str(tmp_path / "bare")).prepare(base)

    hf.save("llama", tmp_path / "in", base)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"word{i}" for i in range(300))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    foreign = HFTokenizer(path=str(tmp_path / "vocab.txt")).build(())
    with pytest.raises(Refused, match="doesn't fit the weights"):
        Llama(pretrained=str(tmp_path / "in")).prepare(foreign)
    assert Llama(pretrained=str(tmp_path / "in"), min_shared_tokens=0).prepare(foreign)


def test_dropped_tokens_get_a_warning_whose_fix_works(base, tmp_path):
    hf.save("llama", tmp_path / "in", base)
    start = ["model=llama", f"model.pretrained={tmp_path / 'in'}"]

    def findings(*overrides):
        plan = Plan.of(Config.resolve(tiny.FILE, [*start, *overrides]))
        return list(plan.model.check(plan))

    (finding,) = findings()
    assert finding.level == "warning" and f"{base.size - 261} dropped" in finding.message
    assert not findings(*shlex.split(finding.fix))


@pytest.mark.parametrize(("kind", "plugin"), [("bert", Bert), ("roberta", HF)])
def test_an_encoders_export_frames_its_input_as_training_does(kind, plugin, base, tmp_path):
    hf.save(kind, tmp_path / "in", base)
    model = plugin(pretrained=str(tmp_path / "in"))
    out = hf.export(model, hf.load(model, base), base, tmp_path / "out")
    found = transformers.AutoTokenizer.from_pretrained(out)("a", "b")
    cls, sep = base.special.cls, base.special.sep
    assert found["input_ids"] == [cls, *base.encode("a"), sep, *base.encode("b"), sep]
    assert found["token_type_ids"] == [0, 0, 0, 1, 1]
    assert HFTokenizer(path=str(out)).build(()).fingerprint() == base.fingerprint()
