"""The layout planner, against real runs and against `check` with the overrides that it gives."""

import pytest

import tiny
import treadle
from commands_here import treadle as command
from counted_traffic import planned_and_counted
from treadle import Config, Plan
from treadle.contracts.hardware import Hardware
from treadle.contracts.strategy import Layout
from treadle_plugins.strategies.choices import layout_choices
from treadle_tools.planner import timing
from treadle_tools.planner.floor import MemoryFloor
from treadle_tools.planner.traffic import RECOMPUTE, Step

MOE = "model=llama_moe model.layers=4 model.width=64 model.heads=4 model.expert_ffn=32"
# Its state takes 32 GiB, so no L4 holds it whole.
LARGE = [
    "model.layers=4", "model.width=6144", "model.heads=48", "model.kv_heads=8", "model.ffn=24576",
    "train.seq_len=4096", "train.global_batch=16", "launcher.devices=4",
]  # fmt: skip


@pytest.mark.parametrize(
    "settings",
    [
        "strategy.tp=2 train.recompute=full",
        f"{MOE} strategy.pp=2 strategy.ep=2",
        "strategy.reshard=false strategy.sum_once=true",
    ],
    ids=["tp-fsdp2", "pp-ep", "summed-once"],
)
def test_the_bytes_are_those_that_a_real_run_sends(settings):
    planned, counted = planned_and_counted(settings, "counted")
    assert planned == pytest.approx(counted, rel=0.05)


def test_each_listed_layout_fits_when_its_overrides_are_pasted():
    asked = [*LARGE, "strategy.cp=2", "strategy.reshard=false", "train.recompute=full"]
    rows = treadle.check(tiny.FILE, asked, gpu="l4", layouts=True).layouts["fit"]
    assert len({row["layout"] for row in rows}) == len(rows) > 3
    assert [row["seconds"] for row in rows] == sorted(row["seconds"] for row in rows)
    assert not any(row["layout"].startswith("ddp") for row in rows)
    for row in rows:
        kept = asked if "strategy=fsdp2" in row["overrides"] else LARGE
        pasted = treadle.check(tiny.FILE, [*kept, *row["overrides"]], gpu="l4")
        assert not pasted.errors
        memory = pasted.plan["memory"]
        assert row["memory"] == memory["total"] <= memory["available"]
        assert all(row[key] == pasted.plan[key] for key in ("layout", "micro_batch"))


def test_a_layout_must_suit_every_phase():
    phase = "+train.phases.long={start:'50%',seq_len:32770,global_batch:2}"
    rows = treadle.check(tiny.FILE, [*LARGE, phase], gpu="a100-40gb", layouts=True).layouts["fit"]
    assert len(rows) > 1
    for row in rows:
        pasted = treadle.check(tiny.FILE, [*LARGE, phase, *row["overrides"]], gpu="a100-40gb")
        assert not pasted.errors
        memory = pasted.plan["memory"]
        assert memory["phase"] == "long"
        assert row["memory"] == memory["total"] <= memory["available"]


def test_slow_links_favour_a_pipeline():
    def best(speed):
        result = treadle.check(tiny.FILE, LARGE, gpu="l4", links=(speed, speed))
        return result.layouts["fit"][0]

    fast, slow = best(1000), best(0.1)
    assert slow["sent"] < fast["sent"] / 10
    assert slow["idle"] > 0 == fast["idle"]


def test_the_command_gives_a_way_out_of_a_layout_that_is_refused():
    arguments = ["check", tiny.FILE, *LARGE, "strategy.tp=3", "--gpu", "l4"]
    out = command(*arguments, "--layouts", expect=2).out
    assert "Times are estimates" in out
    command(*arguments, *out.split("Best: ")[1].splitlines()[0].split())


def test_when_nothing_fits_and_when_the_links_make_no_sense():
    arguments = ["check", tiny.FILE, *LARGE, "launcher.devices=1", "--gpu", "l4"]
    assert "No layout fits" in command(*arguments, "--layouts", expect=2).out
    for speed in ("0", "nan"):
        assert "--links" in command(*arguments, "--links", "300", speed, expect=2).err


def test_the_floor_never_rules_out_a_layout_that_fits():
    settings = [*MOE.split(), "model.dense_layers=1", "launcher.devices=4", "train.seq_len=256"]
    plan = Plan.of(Config.resolve(tiny.FILE, settings), assumed_hardware=Hardware.named("h100"))
    strategies = [strategy for _, strategy in layout_choices(plan)]
    floor = MemoryFloor(plan.replace(strategy=strategies[0]))
    assert len(strategies) > 20
    for index, strategy in enumerate(strategies):
        recompute = RECOMPUTE[index % 3]
        config = plan.config.override([f"train.recompute={recompute}"])
        other = plan.replace(
            strategy=strategy, train=config.build("train"), assumed_network=plan.network
        )
        passes = other.layout.passes(other.rank_batch)
        step = Step(layout=other.layout, recompute=recompute, passes=passes, tokens=256)
        assert 0 < floor.bytes(step) <= other.memory(1).total, other.layout


@pytest.mark.parametrize(("interleave", "idle"), [(1, 3 / 11), (2, 3 / 19)])
def test_a_pipeline_idles_while_it_fills_and_drains(interleave, idle):
    layout = Layout(name="pipeline", stages=4, stage_blocks=(1,) * 4 * interleave)
    assert timing.idle_share(Step(layout=layout, recompute="none", passes=8, tokens=1)) == idle
