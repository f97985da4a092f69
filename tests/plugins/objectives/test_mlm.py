import numpy as np
import pytest
import torch

import hf_models as hf
from tiny_tokenizers import real
from treadle import Refused, Sample
from treadle.nn import Batch, Head, Root
from treadle_plugins.models import Bert
from treadle_plugins.objectives import MLM

SPECIAL = hf.CODEC.special


def example(tokens, seed, seq_len=64, codec=hf.CODEC, **settings):
    sample = Sample(np.array(tokens, dtype=np.uint16), np.array([0]), "", 0)
    return MLM(**settings).example(sample, seq_len, codec, np.random.default_rng(seed))


def test_framing_and_the_shares_of_masking():
    tokens = np.random.default_rng(0).integers(256, size=62)
    tokens[[5, 40]] = SPECIAL.end
    examples = [example(tokens, seed) for seed in range(2000)]
    inputs, weights = (np.array([getattr(e, n) for e in examples]) for n in ("tokens", "weights"))
    framed = np.array([SPECIAL.cls, *tokens, SPECIAL.sep])
    assert all((e.targets == framed).all() and e.segments is None for e in examples)
    chosen, same = weights > 0, inputs == framed
    assert same[~chosen].all() and not chosen[:, [0, 6, 41, 63]].any()
    assert chosen.sum() / (2000 * 60) == pytest.approx(0.15, abs=0.002)
    assert np.delete(chosen.mean(0), [0, 6, 41, 63]) == pytest.approx(0.15, abs=0.035)
    masked = inputs == SPECIAL.mask
    assert masked[chosen].mean() == pytest.approx(0.8, abs=0.01)
    assert same[chosen].mean() == pytest.approx(0.1, abs=0.01)
    assert inputs[chosen & ~masked].max() < 256
    assert (example(tokens, 7).tokens == inputs[7]).all()


def test_whole_words():
    codec = real(hf.BERT)
    text = "unaffable transistors overclock the microarchitecture of a supercapacitor " * 4
    encoding = codec.reference.encode(text, add_special_tokens=False)
    words, total = np.array(encoding.word_ids), 0
    assert len(set(words)) < len(words) - 10
    for seed in range(100):
        chosen = example(encoding.ids, seed, len(words) + 2, codec, whole_words=True).weights[1:-1]
        assert (np.isin(words, words[chosen > 0]) == (chosen > 0)).all()
        total += chosen.sum()
    assert total / (100 * len(words)) == pytest.approx(0.15, abs=0.01)


@pytest.mark.parametrize("settings", [{}, {"rate": 0.4, "whole_words": True}, {"rate": 1.0}])
def test_the_loss_is_transformers_and_the_head_runs_only_where_needed(settings, tmp_path):
    theirs = hf.save("bert", tmp_path)
    network, rng = hf.load(Bert(pretrained=str(tmp_path))), np.random.default_rng(0)
    bodies = [rng.integers(256, size=n) for n in (62, 30, 1, 62)] + [[SPECIAL.end]]
    batch = Batch.of([example(body, seed, **settings) for seed, body in enumerate(bodies)])
    rows = []
    network.transform.register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    ours = Root(network, MLM(**settings), hf.CODEC.size)(batch)[1]["loss"] / batch.weights.sum()
    labels = torch.where(batch.weights > 0, batch.targets, -100)
    expected = theirs(batch.tokens, attention_mask=batch.targets != SPECIAL.pad, labels=labels).loss
    assert ours.item() == pytest.approx(expected.item(), abs=1e-5)
    assert rows == [np.ceil(62 * settings.get("rate", 0.15))]


def test_the_loss_reads_no_value_on_the_host():
    """The meta device has none to read."""
    batch = Batch.of([example(range(62), 0)]).map(lambda tensor: tensor.to("meta"))
    head = Head(weight=torch.empty(384, 8, device="meta"), vocab_size=261)
    assert MLM().loss(head, torch.empty(1, 64, 8, device="meta"), batch).shape == ()


def test_a_tokenizer_without_a_mask_token_is_refused():
    with pytest.raises(Refused, match="needs a mask token"):
        example(range(62), 0, codec=real(hf.GPT2))
