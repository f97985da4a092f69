from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np

from corpora import prepare
from treadle import Window
from treadle.data import SPLITS
from treadle_plugins.datasets import Synthetic
from treadle_plugins.tokenizers import BPE, Bytes


def opened(dataset, cache, window, split="train", tokenizer=None):
    codec, prepared = prepare(dataset, cache, tokenizer)
    return dataset.open(prepared, codec, split, window, 0)


def test_windows_are_cuts_of_one_framed_stream(tmp_path):
    dataset, framed = Synthetic(tokens=1003, document_tokens=40), Bytes(bos="<|cls|>")
    whole = opened(dataset, tmp_path, Window(2000), tokenizer=framed)[0]
    assert whole.starts.tolist() == np.flatnonzero(whole.tokens == 259).tolist()
    assert whole.starts[1:].tolist() == (np.flatnonzero(whole.tokens == 256) + 1).tolist()
    samples = opened(dataset, tmp_path, Window(14, 1), tokenizer=framed)
    expected = [whole.tokens[at : at + 14].tolist() for at in range(0, 1002, 13)]
    assert sorted(samples[i].tokens.tolist() for i in range(len(samples))) == sorted(expected)


def test_splits_differ_but_what_training_teaches_holds_in_validation(tmp_path):
    train, validation, test = (
        opened(Synthetic(tokens=10**12), tmp_path, Window(8000), split)[0].tokens.tolist()
        for split in SPLITS
    )
    assert train != validation != test
    followers = defaultdict(Counter)
    for token, following in pairwise(train):
        followers[token][following] += 1
    best = {token: counts.most_common(1)[0][0] for token, counts in followers.items()}
    assert np.mean([best.get(a) == b for a, b in pairwise(validation)]) > 0.3


def test_a_tokenizer_that_fits_works_too(tmp_path):
    tokens = opened(Synthetic(), tmp_path, Window(999), tokenizer=BPE(vocab_size=300))[0].tokens
    assert 261 < tokens.max() < 300
