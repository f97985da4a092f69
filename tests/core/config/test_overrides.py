"""Overrides, on recipes that need no files."""

import random

import pytest

import tiny
from treadle import Config, Refused


def value(key, *overrides, recipe=tiny.FILE):
    found = Config.resolve(recipe, overrides).tree
    for part in key.split("."):
        found = found[part]
    return found


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("train.steps", "1e3", 1000),
        ("optimizer.lr", "1", 1.0),
        ("optimizer.betas", "0.8,0.9", [0.8, 0.9]),
        ("optimizer.betas", "[0.8, 0.9]", [0.8, 0.9]),
        ("train.micro_batch", "auto", "auto"),
        ("train.clip", "null", None),
        ("train.compile", "false", False),
        ("schedule.warmup", "5%", "5%"),
        ("schedule.warmup", "2e3", 2000),
        ("run.name", "1.10", "1.10"),
        ("run.name", "'quoted, text'", "quoted, text"),
        ("run.stages", "train", ["train"]),
        ("run.stages", "prepare,train,export", ["prepare", "train", "export"]),
        ("launcher.env.NCCL_DEBUG", "010", "010"),
    ],
)
def test_values_are_read_by_the_type_of_their_key(key, text, expected):
    got = value(key, f"{key}={text}")
    assert (got, type(got)) == (expected, type(expected))


def test_any_name_survives_the_command_line_and_config_yaml(tmp_path):
    chance = random.Random(0)
    pieces = [*" ,=()[]{}~+:#\\*!%@芯é", "${x}", "1.10", "null", "'", '"', "true", "\n"]
    for _ in range(60):
        name = "n" + "".join(chance.choices(pieces, k=chance.randint(1, 6)))
        config = Config.resolve(tiny.recipe, [f"run.name={name}"])
        (tmp_path / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
        assert Config.read(tmp_path).run.name == name


def test_paths_work_as_typed_and_are_relative_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = tmp_path / "a b,c=${d} 芯"
    odd.mkdir()
    (odd / "x.jsonl").touch()
    for text, expected in {
        f"{odd.name}/x.jsonl": [odd / "x.jsonl"],
        f"{odd.name}/*.jsonl": [odd / "*.jsonl"],
        "a.jsonl,é.jsonl": [tmp_path / "a.jsonl", tmp_path / "é.jsonl"],
        "['a,b.jsonl', it's.txt]": [tmp_path / "a,b.jsonl", tmp_path / "it's.txt"],
    }.items():
        assert value("data.paths", "data=text", f"data.paths={text}") == list(map(str, expected))
    url = "s3://bucket/a.jsonl"
    assert value("data.paths", "data=text", f"data.paths={url}") == [url]


def test_a_swap_resets_its_slot_and_comes_first():
    model = value("model", "model.width=64", "model=gpt")
    assert (model["_plugin_"], model["width"], model["layers"]) == ("treadle:gpt", 64, None)


def test_one_length_clears_the_others():
    train = value("train", "train.epochs=2")
    assert (train["steps"], train["tokens"], train["epochs"]) == (None, None, 2)


def test_callbacks_are_added_and_dropped():
    added = ["callbacks.s.every=5", "+callbacks.s=samples", "~callbacks.progress"]
    callbacks = value("callbacks", *added)
    assert (list(callbacks), callbacks["s"]["every"]) == (["checkpoint", "s"], 5)


def test_a_dropped_filter_takes_its_settings_with_it():
    added = ["data=text", "data.paths=corpus", "+data.filters.s=length", "+data.filters.s2=length"]
    added += ["data.filters.s.min_chars=5", "data.filters.s2.min_chars=7"]
    filters = value("data.filters", *added, "~data.filters.s")
    assert (list(filters), filters["s2"]["min_chars"]) == (["s2"], 7)
    with pytest.raises(Refused, match=r"no such filter. Choose from: s, s2"):
        value("data", *added, "~data.filters.length")


@pytest.mark.parametrize("text", ["length", "[length,redact]"])
def test_filters_without_names_are_shown_the_form(text):
    with pytest.raises(Refused, match=r"a name of your choice.*\+data.filters.NAME=PLUGIN"):
        value("data", "data=text", "data.paths=corpus", f"data.filters={text}")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimiser.lr=1", ["optimiser", "'optimizer'"]),
        ("steps=5", ["'train.steps'"]),
        ("lr=5", ["'optimizer.lr'"]),
        ("--seq-len=5", ["KEY=VALUE", "'train.seq_len'"]),
        ("train.step=5", ["train.step", "'steps'"]),
        ("model.layer=5", ["model.layer", "'layers'"]),
        ("model=lama", ["'lama'", "'llama'"]),
        ("optimizer.lr=abc", ["optimizer.lr", "'abc'", "number"]),
        ("optimizer.lr=true", ["optimizer.lr", "true"]),
        ("optimizer.lr=1,2", ["optimizer.lr", "treadle sweep"]),
        ("optimizer.lr.x=1", ["optimizer.lr.x"]),
        ("train.steps=1.5", ["train.steps", "1.5"]),
        ("train.steps=0", ["train.steps"]),
        ("train.precision=fp16", ["train.precision", "'bf16'"]),
        ("schedule.warmup=0.05", ["schedule.warmup", "5%"]),
        ("callbacks.samples.every=5", ["+callbacks.samples=samples"]),
        ("~callbacks.progres", ["'progress'"]),
        ("~train.phases.ramp", ["no such phase"]),
        ("train=5", ["train"]),
        ("callbacks=5", ["callbacks"]),
        ("train.steps", ["KEY=VALUE"]),
    ],
)
def test_mistakes_are_named(override, words):
    with pytest.raises(Refused) as caught:
        Config.resolve(tiny.FILE, [override])
    assert all(word in str(caught.value) for word in words), caught.value
