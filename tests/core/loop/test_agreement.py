"""The ranks agree on rows and totals, whatever each of them was told."""

import math
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import tiny
from treadle import Callback, Failed, Refused, Samples, conf
from treadle.testing import run
from treadle_plugins.datasets import Synthetic

TWO = ["launcher.devices=2", "strategy=ddp"]


@dataclass(kw_only=True)
class Lopsided(Callback):
    """Only rank 0 logs, each rank reports other totals, and every `on_log` has a collective."""

    def on_start(self, ctx):
        def add_totals(_root, _inputs, output):
            own = {"a": 1.0, "b": 2.0} if ctx.is_main else {"nan": math.nan, "b": 30.0}
            return output[0], output[1] | {name: torch.tensor(v) for name, v in own.items()}

        ctx.engine.root.register_forward_hook(add_totals)

    def on_step_end(self, ctx):
        if ctx.is_main and ctx.step == 2:
            ctx.log({"main/alone": 7})

    def on_log(self, ctx):
        sums = ctx.fabric.all_gather(torch.tensor(sum(ctx.metrics.values()), dtype=torch.float64))
        assert sums[0] == sums[1]

    def on_end(self, ctx):
        ctx.log({"main/at_the_end": 9})


def test_rows_are_rank_0s_and_totals_go_by_name():
    recipe = tiny.recipe.replace(callbacks={"wandb": None, "lopsided": conf(Lopsided)()})
    folder = run(recipe, [*TWO, "train.log_every=5", "train.timeout=60"])
    rows = tiny.record(folder)
    assert rows[1] == {"step": 2, "main/alone": 7}
    assert rows[-1] == {"step": 10, "main/at_the_end": 9}
    assert (rows[2]["train/a"], rows[2]["train/b"]) == (1 / 8, 32 / 8)
    assert "train/nan" not in rows[2] and folder.state() == "done"
    assert "val/loss" in folder.checkpoints.select("last").metrics


@dataclass(kw_only=True)
class Vanishing(Synthetic):
    """Once a file named for a split exists beside `marks`, one of that split's samples is gone."""

    marks: str = ""

    def open(self, prepared, codec, split, window, seed):
        samples = super().open(prepared, codec, split, window, seed)
        return _Vanishing(samples, Path(self.marks, split), 8 * 6 + 1 if split == "train" else 1)


@dataclass
class _Vanishing(Samples):
    samples: Samples
    mark: Path
    lost: int

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        if index == self.lost and self.mark.exists():
            raise Refused("a sample is gone.")
        return self.samples[index]


@dataclass(kw_only=True)
class Mark(Callback):
    file: str = ""
    step: int = 0

    def on_step_end(self, ctx):
        if ctx.step == self.step:
            Path(self.file).touch()
            ctx.fabric.barrier()


@pytest.mark.parametrize(
    ("split", "marked", "saved"), [("train", 1, 6), ("validation", 1, 5), ("validation", 6, 10)]
)
def test_data_that_one_rank_cannot_read_stops_all_with_a_save(split, marked, saved, tmp_path):
    recipe = tiny.recipe.replace(
        data=conf(Vanishing)(tokens=1000, held_out_tokens=170, marks=str(tmp_path)),
        callbacks={"wandb": None, "mark": conf(Mark)(file=str(tmp_path / split))},
    )
    straight = run(recipe, [*TWO, "run.name=straight"])
    with pytest.raises(Failed, match="a sample is gone"):
        run(recipe, [*TWO, f"callbacks.mark.step={marked}"])
    (tmp_path / split).unlink()
    resumed = run(recipe, TWO)
    assert resumed.manifest()["attempts"][-1]["step"] == saved
    assert tiny.record(resumed) == tiny.record(straight)
    assert resumed.checkpoints.select("last").manifest["final"]
