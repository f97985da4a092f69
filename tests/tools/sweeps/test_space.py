import random

import pytest

import tiny
from treadle import Refused
from treadle_tools.sweeps import search
from treadle_tools.sweeps.capacity import Capacity
from treadle_tools.sweeps.options import Options
from treadle_tools.sweeps.results import TrialResult
from treadle_tools.sweeps.space import Interval, Space


def space(*lines):
    return Space.parse(tiny.recipe, lines)


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("optimizer.lr=1e-4,3e-4", ["1e-4", "3e-4"]),
        ("optimizer.lr=range(0.1,0.35,0.1)", ["0.1", "0.2", "0.3"]),
        ("optimizer.lr=sort(3,1,2)", ["1", "2", "3"]),
        ("model.layers=range(2,5)", ["2", "3", "4"]),
        ("model.layers=shuffle(range(2,5))", ["2", "3", "4"]),
        ("optimizer=adamw,muon", ["adamw", "muon"]),
        ("optimizer=glob(*adamw)", ["adamw", "lean_adamw"]),
        ("optimizer.betas=[0.9,0.95],[0.9,0.99]", ["[0.9,0.95]", "[0.9,0.99]"]),
        ("schedule.warmup=5%,10", ["5%", "10"]),
        ("run.name=choice(1.10,'a,b',é)", ["1.10", "'a,b'", "é"]),
        ("train.clip=null,1", ["null", "1"]),
    ],
)
def test_axes(line, values):
    assert [text for point in space(line).grid() for text in point.values()] == values


@pytest.mark.parametrize(
    "line", ["optimizer.betas=0.9,0.95", "run.name='a,b'", "run.name=try(1)", "~callbacks.progress"]
)
def test_single_values(line):
    assert space(line) == Space((line,), {})


def test_a_swapped_slot_gives_its_settings_their_types(tmp_path):
    (folder := tmp_path / "a,b").mkdir()
    found = space(
        "data.split=60,20,20", "data.paths=choice(a,b)", "data=text", f"run.root={folder}"
    )
    assert list(found.axes) == ["data.paths"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("optimizer.lr=1,,2", "empty"),
        ("optimizer.lr=interval(2,1)", "low to high"),
        ("optimizer.lr=tag(log,interval(0,1))", "above 0"),
        ("optimizer.lr=tag(lg,interval(1,2))", "'lg' is no tag"),
        ("optimizer.lr=interval(1", "can't read"),
        ("model.layers=range(5,2)", "no values"),
        ("model.layers=range(1,5,0)", "can't read"),
        ("model.layers=range(1,10000000000)", "over 100,000"),
        ("model.layers=interval(1.2,1.8)", "whole numbers"),
        ("optimizer.lrr=1,2", "Did you mean 'lr'"),
        ("run.dir=a,b", "one value"),
    ],
)
def test_refusals(line, words):
    with pytest.raises(Refused, match=words):
        space(line)


def test_draws_stay_within_their_intervals_and_spread_over_them():
    chance = random.Random(0)
    for _ in range(200):
        low = 10 ** chance.uniform(-8, 3)
        axis = Interval(low, low * (1 + 10 ** chance.uniform(-3, 3)), log=chance.random() < 0.5)
        drawn = [axis.at(share / 100) for share in range(100)]
        assert all(text in axis for text in drawn) and len(set(drawn)) == 100
    assert (
        space("optimizer.lr=tag(log,interval(1e-4,1e-2))").axes["optimizer.lr"].at(0.5) == "0.001"
    )
    layers = space("model.layers=interval(1,4)").axes["model.layers"]
    assert "".join(layers.at((n + 0.5) / 8) for n in range(8)) == "11223344"


def test_random_search_runs_out_of_a_small_space_without_repeating():
    small, tried = space("model.layers=range(1,4)", "optimizer=adamw,muon"), []
    while point := search.random_point(small, 0, len(tried), tried):
        tried.append(point)
    assert sorted(map(str, tried)) == sorted(map(str, small.grid()))


@pytest.mark.parametrize("mode", ["min", "max"])
def test_tpe_moves_toward_the_goal(mode):
    pytest.importorskip("optuna")
    box, past = space("optimizer.lr=interval(0,1)", "optimizer=adamw,muon"), []
    for _ in range(30):
        point = search.tpe_point(box, Options(method="tpe", mode=mode), 30, past)
        past.append(TrialResult(point, None, "done", float(point["optimizer.lr"])))
    late = sum(result.value for result in past[-10:]) / 10
    assert late < 0.25 if mode == "min" else late > 0.75


def test_trials_get_gpus_of_their_own():
    capacity = Capacity(4, ["4", "5", "6", "7"])
    assert [capacity.take(n, 2)["CUDA_VISIBLE_DEVICES"] for n in "ab"] == ["4,5", "6,7"]
    assert capacity.take("c", 1) is None
    capacity.release("a")
    assert capacity.take("c", 1)["CUDA_VISIBLE_DEVICES"] == "4"
    crowded = Capacity(3, ["0", "1"], share_gpus=True)
    assert [crowded.take(n, 1)["CUDA_VISIBLE_DEVICES"] for n in "abc"] == ["0", "1", "0"]
    assert crowded.take("d", 1) is None
