import json
import pickle
import random

import numpy as np
import pytest

from corpora import sentences
from tiny_tokenizers import BERT, GPT2, SAMPLES, SMOLLM2, llama2_like, llama3_like, real
from treadle_plugins.tokenizers import BPE, HF, Bytes, Extended, codec, segments

KINDS = {
    "bytes": lambda folder: Bytes().build(()),
    "bpe": lambda folder: BPE(vocab_size=300, bos=True).build(sentences(100)),
    "llama2": lambda folder: HF(path=llama2_like(folder)).build(()),
    "llama3": lambda folder: Extended(base=llama3_like(folder)).build(SAMPLES * 2),
    "gpt2": lambda folder: real(GPT2),
    "bert": lambda folder: real(BERT),
    "smollm2": lambda folder: real(SMOLLM2),
}


@pytest.fixture(scope="module", params=KINDS)
def each(request, tmp_path_factory):
    return KINDS[request.param](tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def reference_only(monkeypatch):
    monkeypatch.setenv("TREADLE_FASTOKENS", "0")


def test_transformers_and_we_reload_the_same_tokenizer(each, tmp_path):
    transformers = pytest.importorskip("transformers")
    each.save(tmp_path)
    family = "bert" if each.special.sep == 102 else "llama"
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(theirs) == each.size
    assert theirs.chat_template == each.definition.config.get("chat_template")
    assert (theirs.pad_token_id, theirs.mask_token_id) == (each.special.pad, each.special.mask)
    for text in SAMPLES:
        assert theirs(text, add_special_tokens=False).input_ids == each.encode(text)
    if family == "llama":
        start = [] if each.special.start is None else [each.special.start]
        assert theirs("a").input_ids == start + each.encode("a")
    again = HF(path=str(tmp_path)).build(())
    assert (again.fingerprint(), again.special) == (each.fingerprint(), each.special)


def test_the_text_of_a_special_token_stays_text(each):
    text = " a".join(each.vocabulary()[index] for index in each.special.all)
    assert not each.special.all & {*each.encode(text), *each.encode_batch([text])[0].tolist()}


def test_cutting_long_texts_changes_no_id(each, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT", 200)
    monkeypatch.setattr(codec, "SEGMENT", 200)
    noise = "".join(random.Random(0).choices([*"ab1 \n\n.,'s日", "  "], k=3000))
    texts = [" ".join(sentences(60)), "", noise, noise.replace(" ", ""), "short"]
    assert len(list(segments.segments(texts[0], each.encode))) > 5
    ids, lengths = each.encode_batch(texts)
    found = np.split(ids, np.cumsum(lengths)[:-1])
    assert [row.tolist() for row in found] == [each.encode(text) for text in texts]


def test_tokens_know_their_bytes_and_their_words(each):
    text = "the unbelievableness of gates"
    ids = each.encode(text)
    assert each.token_bytes()[ids].sum() - len(text) in (0, 1)  # Some put a space first.
    assert not each.token_bytes()[list(each.special.all)].any()
    assert np.count_nonzero(~each.continues_word()[ids[1:]]) == 3


def test_text_survives_unless_the_codec_says_otherwise(each):
    assert each.lossless == (each.size not in (30_522, 49_152))  # SmolLM2 lacks some bytes.
    if each.lossless:
        assert [each.decode(each.encode(text)) for text in SAMPLES] == SAMPLES


def test_bytes_are_their_own_ids_and_bert_has_its_tokens():
    for made in (Bytes().build(()), BPE(vocab_size=270).build(sentences(50))):
        made = pickle.loads(pickle.dumps(made))
        roles = made.special
        assert made.encode("é") == [0xC3, 0xA9]
        assert [roles.end, roles.pad, roles.mask, roles.cls, roles.sep] == [*range(256, 261)]


def test_bpe_is_deterministic_and_of_the_size_asked_for():
    texts = sentences(300)
    first, second = (BPE(vocab_size=320).build(order) for order in (texts, texts[::-1]))
    assert (first.size, first.fingerprint()) == (320, second.fingerprint())
    assert "too small" in BPE(vocab_size=5000).build(texts).notes[1]
