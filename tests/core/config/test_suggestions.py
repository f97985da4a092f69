"""Wrong keys get the right one, overrides may be a dict, and a recipe prints as it was written."""

import random
import re

import pytest

import tiny
from manual import ROOT
from treadle import Config, Refused, conf
from treadle_plugins.optimizers import AdamW
from treadle_tools.other_tools_keys import translate


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (["trainer.max_steps=5"], "use train.steps"),
        (["train.max_steps=5"], "use train.steps"),
        (["--train-iters=5"], "use train.steps"),
        (["optimizer.learning_rate=1"], "use optimizer.lr"),
        (["model.optim.lr=1"], "use optimizer.lr"),
        (["schedule.min_lr=0"], "schedule.floor, which is a share"),
        (["data=blend", "data.paths=a"], "data.sources.NAME.paths"),
        (["optimizer.beta=1"], "Did you mean 'betas'"),
        (["model=llama", "model.experts=8"], "'experts' belongs to model=llama_moe."),
        (["strategy=ddp", "strategy.ep=2"], "belongs to strategy=auto or strategy=fsdp2."),
        (["model.num_experts=8"], "use model.experts, with model=llama_moe"),
    ],
)
def test_a_wrong_key_gets_ours(overrides, advice):
    with pytest.raises(Refused, match=re.escape(advice)):
        Config.resolve(tiny.recipe, overrides)


def test_a_blend_names_the_sources_that_have_the_key():
    blend = tiny.recipe.override("data=blend", "data.sources.web=text", "data.sources.x=synthetic")
    with pytest.raises(Refused, match=r"data\.sources\.NAME\.paths, where NAME is web\."):
        blend.override("data.paths=a")


def test_a_wrong_key_in_a_recipe_gets_ours():
    with pytest.raises(Refused, match=r"use optimizer\.lr"):
        conf(AdamW)(learning_rate=1)


def test_every_key_in_the_manuals_table_is_translated_to_its_row():
    rows = re.findall(r"(?m)^\|(.*)\|(.*)\|$", (ROOT / "docs/migrating.md").read_text())
    no_settings = {"AutoTokenizer", "interleave_datasets", "load_dataset", "map"}
    no_settings |= {"train_test_split", "save_pretrained"}
    seen = {}
    for theirs, ours in rows:
        own = re.findall(r"`\+?([\w.]+)", ours) or [ours.strip()]
        for key in set(re.findall(r"`([\w.-]+)`", theirs)) - no_settings:
            seen[key] = seen.get(key, False) or any(word in translate(key) for word in own)
    wrong = [key for key, is_right in seen.items() if not is_right]
    assert len(seen) > 100 and wrong == []


def test_a_dict_of_overrides_keeps_its_values():
    chance = random.Random(0)
    for _ in range(100):
        text = "".join(chance.choices("a1 '\"\\,=[]{}$~é.:-", k=chance.randint(1, 8)))
        rate = chance.random() * 10 ** chance.randint(-9, 0)
        given = {"run.group": text, "optimizer.lr": rate, "data.include": [text, "null"]}
        tree = Config.resolve(tiny.recipe, {"data": "text", "train.clip": None, **given}).tree
        assert (tree["run"]["group"], tree["optimizer"]["lr"]) == (text, rate)
        assert (tree["data"]["include"], tree["train"]["clip"]) == ([text, "null"], None)


def test_a_dict_names_the_same_run_as_lines():
    lines = ["optimizer.betas=0.8,0.9", "train.compile=false", "model.layers=1"]
    values = {"optimizer.betas": (0.8, 0.9), "train.compile": False, "model.layers": 1}
    assert Config.resolve(tiny.recipe, values).dir == Config.resolve(tiny.recipe, lines).dir
    assert repr(tiny.recipe.override(values)) == repr(tiny.recipe.override(*lines))


def test_a_recipe_prints_its_choices():
    lines = repr(tiny.recipe.override("optimizer=muon")).splitlines()
    assert "    data=Synthetic(tokens=1000, held_out_tokens=170)," in lines
    assert "    optimizer=muon()," in lines
    assert (
        "    train=Train(steps=10, seq_len=16, global_batch=8, log_every=1, eval_every=5)," in lines
    )
