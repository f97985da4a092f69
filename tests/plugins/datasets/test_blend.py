import json
import random
from collections import Counter
from dataclasses import asdict, replace

import numpy as np
import pytest

import tiny
from corpora import Listed, prepare, sentences, write_jsonl
from treadle import Refused, Window, Workspace, conf, train
from treadle_plugins.datasets import Blend, Synthetic, Text


def opened(blend, cache, split="train"):
    codec, prepared = prepare(blend, cache)
    prepared = replace(prepared, details=json.loads(json.dumps(asdict(prepared)))["details"])
    return blend.open(prepared, codec, split, Window(33, 1), 0)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_shares_hold_in_every_stretch(tmp_path, count):
    chance = random.Random(count)
    weights = {f"s{number}": chance.uniform(0.02, 1) for number in range(count)}
    samples = opened(Blend(sources=dict.fromkeys(weights, Synthetic()), weights=weights), tmp_path)
    for origin in (0, 10**13):
        names = np.array([samples[origin + index].source for index in range(500)])
        for name, weight in weights.items():
            excess = np.cumsum((names == name) - weight / sum(weights.values()))
            assert np.ptp(excess) <= (count - 1).bit_length()


def test_a_source_is_seen_whole_before_it_repeats_and_its_epochs_are_reported(tmp_path):
    sources = {"small": Listed(texts=sentences(30), split=(1, 0)), "large": Synthetic(tokens=32001)}
    samples = opened(Blend(sources=sources, weights={"small": 0.75, "large": 0.25}), tmp_path)
    size = len(samples.sources()["small"])
    drawn = [samples[index] for index in range(4 * size)]
    seen = Counter(tuple(each.tokens) for each in drawn if each.source == "small")
    assert list(seen.values()) == [3] * size
    assert samples.epochs(4 * size) == {"large": size / 1000, "small": 3}


def test_each_source_is_validated_under_its_name(tmp_path):
    inner = Blend(sources={"a": Synthetic(), "b": Synthetic(seed=1)})
    sources = {"mix": inner, "watched": Synthetic(), "none": Synthetic(held_out_tokens=0)}
    blend = Blend(sources=sources, weights={"mix": 1, "watched": 0, "none": 1})
    parts = opened(blend, tmp_path, "validation").sources()
    assert [(name, part[0].source) for name, part in parts.items()] == [
        (name, name) for name in ("mix/a", "mix/b", "watched")
    ]
    train = opened(blend, tmp_path)
    assert Counter(train[i].source for i in range(8)) == {"mix/a": 2, "mix/b": 2, "none": 4}


def test_sizes_are_estimated_before_preparing_unless_a_source_is_unknown(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a" * 987] * 4)  # 4,000 bytes
    sources = {"a": Text(paths=[path], split=(3, 1)), "b": Synthetic(tokens=9, held_out_tokens=2)}
    blend = Blend(sources=sources, weights={"a": 1, "b": 3})
    assert blend.estimate(4.0) == {"a": (0.25, 750, 250), "b": (0.75, 9, 2)}
    assert Blend(sources={**sources, "c": Listed(texts=[])}).estimate(4.0) == {}


def test_the_fingerprint_covers_shares_but_not_their_scale_or_order(tmp_path):
    def fingerprint(**weights):
        blend = Blend(sources=dict.fromkeys(weights, Synthetic()), weights=weights)
        return prepare(blend, tmp_path)[1].fingerprint

    assert fingerprint(a=0.7, b=0.3) == fingerprint(b=30, a=70) != fingerprint(a=0.3, b=0.7)


def test_a_tokenizer_can_learn_from_some_sources_only(tmp_path):
    sources = {name: Listed(texts=[name], split=(1, 0)) for name in "ab"}
    for fit_on, expected in [((), ["a", "b"]), (("b",), ["b"])]:
        sample = Blend(sources=sources, fit_on=fit_on).fit_sample(Workspace(cache=tmp_path), 100)
        assert list(sample.documents()) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"chips": 1}}, "Did you mean 'chip'"),
        ({"weights": {"chip": 0}}, "above 0"),
        ({"sources": {}}, r"data\.sources"),
        ({}, r"data\.sources\.chip\.paths=corpus"),
    ],
)
def test_mistakes_name_the_key(tmp_path, settings, message):
    with pytest.raises(Refused, match=message):
        prepare(Blend(**{"sources": {"chip": Text()}, **settings}), tmp_path)


def test_the_validation_loss_weighs_the_sources_as_training_does(tmp_path):
    sources = {name: conf(Synthetic)(seed=seed) for seed, name in enumerate(("a", "b", "watched"))}
    sources["b"] = conf(Synthetic)(seed=1, held_out_tokens=33)  # Two whole sequences.
    data = conf(Blend)(sources=sources, weights={"a": 3, "b": 1, "watched": 0})
    folder = train(tiny.recipe.replace(data=data), "train.eval_tokens=480")
    last = {name: tiny.series(folder, f"val/loss/{name}")[-1] for name in sources}
    assert len(set(last.values())) == 3
    assert tiny.series(folder, "val/loss")[-1] == pytest.approx((3 * last["a"] + last["b"]) / 4)
