import random
from collections import Counter
from itertools import pairwise

import pytest

from corpora import sentences
from tiny_tokenizers import BERT, SAMPLES, llama2_like, llama3_like, real
from treadle import Refused
from treadle_plugins.tokenizers import HF, Extended
from treadle_plugins.tokenizers.merges import learn_merges

TERMS = [
    "always_ff",
    "posedge",
    "netlist",
    "gate",
    "flipflop",
    "µs",
    "\n",
    "16'h00",
    "<s>",
    "<0x41>",
]


def domain(seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(TERMS, k=20)) for _ in range(40)]


@pytest.mark.parametrize("make", [llama2_like, llama3_like])
def test_new_tokens_shorten_the_domain_and_disturb_nothing(tmp_path, make):
    path = make(tmp_path)
    base = HF(path=path).build(())
    codec = Extended(base=path, new_tokens=30).build(domain(0))
    assert (codec.size, codec.special) == (base.size + 30, base.special)
    assert codec.vocabulary()[: base.size] == base.vocabulary()
    assert codec.definition.added == base.definition.added
    noise = [
        "".join(random.Random(seed).choices("".join(TERMS) + "  ", k=80)) for seed in range(50)
    ]
    for text in [*domain(1), *SAMPLES, *sentences(50), *noise]:
        ids = codec.encode(text)
        assert codec.decode(ids) == text
        spelled = [piece for i in ids for piece in base.pieces(codec.vocabulary()[i])]
        assert base.decode(spelled) == text
        assert len(ids) <= len(base.encode(text))
    size = len("".join(domain(0)).encode())
    before, after = (sum(len(each.encode(text)) for text in domain(0)) for each in (base, codec))
    assert after < 0.7 * before
    assert f"{before / size:.4f} before, {after / size:.4f} after" in codec.notes[0]
    again = Extended(base=path, new_tokens=30).build(domain(0)[::-1])
    assert again.fingerprint() == codec.fingerprint()


@pytest.mark.parametrize("seed", range(5))
def test_each_merge_is_the_most_frequent_pair_by_a_plain_count(seed):
    chance = random.Random(seed)
    words = Counter(tuple(chance.choices("aab", k=chance.randint(1, 9))) for _ in range(80))
    spelled = [" " + "  ".join(word) + " " for word in words.elements()]
    made = {"bb"}
    for pair, saved in learn_merges(words, lambda token: token != "bb"):
        counts = Counter(each for word in spelled for each in pairwise(word.split()))
        assert pair == min((-n, each) for each, n in counts.items() if "".join(each) not in made)[1]
        old = " {}  {} ".format(*pair)
        assert saved == sum(word.count(old) for word in spelled)
        spelled = [word.replace(old, " {}{} ".format(*pair)) for word in spelled]
        made.add("".join(pair))
    assert len(made) > 10


def test_the_cache_key_follows_the_base_and_not_its_place(tmp_path):
    here, there = llama2_like(tmp_path / "a"), llama2_like(tmp_path / "b")
    key = Extended(base=here).fit_key()
    assert key == Extended(base=there).fit_key() != Extended(base=there, bos=False).fit_key()
    assert key != Extended(base=llama3_like(tmp_path / "a")).fit_key()


def test_word_piece_is_refused():
    real(BERT)
    with pytest.raises(Refused, match=r"tokenizer\.base.*can't be extended"):
        Extended(base=BERT).build(["text"])
