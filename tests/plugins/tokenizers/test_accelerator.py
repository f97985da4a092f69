import sys
from types import SimpleNamespace

import numpy as np
import pytest

from corpora import Listed, prepare, sentences, stored
from tiny_tokenizers import BERT, GPT2, SAMPLES, SMOLLM2, real
from treadle import Workspace
from treadle_plugins.tokenizers import BPE
from treadle_plugins.tokenizers.accelerator import Accelerator

TEXTS = [*sentences(200), *SAMPLES, "a <|endoftext|> b [SEP]", " " * 3000 + "\0\x04"]


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, BERT])
def test_stored_ids_are_those_of_the_reference(tmp_path, name):
    codec = real(name)
    prepared = Listed(texts=TEXTS, split=(1, 0)).prepare(codec, Workspace(cache=tmp_path))
    assert stored(prepared) == [[*codec.encode(text), codec.special.end] for text in TEXTS]


class Panic(BaseException):
    pass


def faked(monkeypatch, encode):
    def flat(texts, split_special_tokens):
        rows = [encode(text) for text in texts]
        ids = np.array([token for row in rows for token in row], "<u4")
        return ids.tobytes(), np.cumsum([0, *map(len, rows)]).astype("<u8").tobytes()

    loader = SimpleNamespace(from_json_str=lambda _: SimpleNamespace(encode_batch_flat=flat))
    monkeypatch.setitem(sys.modules, "fastokens", SimpleNamespace(Tokenizer=loader))
    monkeypatch.setattr(Accelerator, "_owner", None)
    return Accelerator("", lambda text: list(text.encode()), [])


def test_a_batch_that_raises_goes_to_the_reference_and_the_next_does_not(monkeypatch):
    def encode(text):
        if text == "hard":
            raise Panic
        return list(text.encode())

    accelerator = faked(monkeypatch, encode)
    assert accelerator.encode_batch(["hard"]) is None
    assert accelerator.encode_batch(["ab"])[0].tolist() == [97, 98]


@pytest.mark.parametrize("text", ["zz", "zz" * 5000])
def test_a_difference_ends_its_use(monkeypatch, capsys, text):
    accelerator = faked(monkeypatch, lambda text: list(text.replace("zz", "z").encode()))
    assert accelerator.encode_batch(["ab"]) is not None
    assert accelerator.encode_batch([text]) is None
    assert accelerator.encode_batch(["ab"]) is None
    assert "disagree" in capsys.readouterr().err


def test_it_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    codec = BPE(vocab_size=300).build(TEXTS)
    assert codec.encode_batch(["the gate"])[0].tolist() == codec.encode("the gate")


@pytest.mark.timeout(120)
def test_workers_do_not_hang_after_their_parent_has_encoded(tmp_path):
    texts = sentences(3000)
    BPE(vocab_size=300).build(texts).encode_batch(texts)
    dataset = Listed(texts=texts, split=(1, 0))
    codec, prepared = prepare(dataset, tmp_path, BPE(vocab_size=300), workers=2)
    assert [codec.decode(ids) for ids in stored(prepared)] == texts
