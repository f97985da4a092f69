"""Loss spikes: the warning that every run gives, and the roll-backs of `spikes`."""

import json
import random
import shlex
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

import faulty
import tiny
from treadle import Config, Failed, Plan, RunFolder, Samples, Train, conf
from treadle.testing import run
from treadle_plugins.callbacks import Checkpoint
from treadle_plugins.callbacks.spike_detector import SpikeDetector
from treadle_plugins.datasets import Synthetic
from treadle_tools.conformance.ranks import run_job
from treadle_tools.provenance import replay

BATCH = 4


@dataclass(kw_only=True)
class Poisoned(Synthetic):
    """The batches at `poisoned`, counted from 1, are noise. Those at `missing` are left out."""

    poisoned: tuple[int, ...] = ()
    missing: tuple[int, ...] = ()

    def open(self, prepared, codec, split, window, seed):
        samples = super().open(prepared, codec, split, window, seed)
        return _Changed(samples, self) if split == "train" else samples


@dataclass
class _Changed(Samples):
    samples: Samples
    data: Poisoned

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        for batch in self.data.missing:
            if index // BATCH + 1 >= batch:
                index += BATCH
        sample = self.samples[index]
        if index // BATCH + 1 not in self.data.poisoned:
            return sample
        noise = np.random.default_rng(index).integers(256, size=len(sample.tokens))
        return replace(sample, tokens=noise)


recipe = faulty.recipe.replace(
    data=conf(Poisoned)(tokens=20_000, held_out_tokens=600, phrases=4),
    callbacks={"wandb": None, "progress": None, "fault": conf(faulty.Fault)()},
    train=Train(steps=70, seq_len=16, global_batch=BATCH, log_every=7, eval_every=0),
).override("optimizer.lr=1e-2", "model.dropout=0")
GUARDED = ["data.poisoned=40,41", "+callbacks.spikes=spikes", "callbacks.spikes.before=2"]


@pytest.fixture(scope="module")
def guarded():
    return run(recipe, [*GUARDED, "callbacks.checkpoint.every=1", "run.name=guarded"])


def assert_same(one, other):
    assert tiny.record(one) == tiny.record(other)
    theirs = tiny.final_weights(other)
    assert all(weight.equal(theirs[name]) for name, weight in tiny.final_weights(one).items())


def test_it_ends_as_a_run_whose_data_lacks_those_batches(guarded):
    [skip] = json.loads((guarded.path / "skips.json").read_text())["skips"]
    assert (skip["start"], skip["stop"]) == (37 * BATCH, 41 * BATCH)
    assert [attempt["step"] for attempt in guarded.manifest()["attempts"]] == [0, 37]
    assert_same(guarded, run(recipe, ["data.missing=38,39,40,41"]))


def test_the_path_depends_on_no_checkpoint_stop_or_later_callback(guarded):
    # Stopped within the spike, so that the only checkpoint is one to undo.
    assert run(recipe, [*GUARDED, *faulty.fault("SIGTERM", step=40)]).state() == "stopped"
    assert run(recipe, [*GUARDED, *faulty.fault("SIGTERM", step=50)]).status()["step"] == 50
    assert_same(guarded, run(recipe, ["data.poisoned=40,41"]))


def test_two_ranks_take_the_same_decision(guarded):
    layout = ["strategy=fsdp2", "launcher.devices=2", "callbacks.checkpoint.every=10"]
    two = run(recipe, [*GUARDED, *layout])
    [skip] = json.loads((two.path / "skips.json").read_text())["skips"]
    assert (skip["start"], skip["stop"]) == (37 * BATCH, 41 * BATCH)
    assert tiny.series(two, "val/loss") == pytest.approx(tiny.series(guarded, "val/loss"), rel=1e-3)


def test_a_replay_follows_the_record(guarded, monkeypatch):
    monkeypatch.setattr(replay, "launch", lambda job: int(run_job(job).state() != "done"))
    verdict = replay.replay(guarded, None)
    assert verdict.identical and verdict.step == 70


def test_a_loss_that_is_not_finite_is_rolled_back_too():
    spoiled = faulty.fault("spoil_gradient", step=19, times=1)
    # The fault stays in the engine, so it strikes step 20 again, whatever the batch.
    with pytest.raises(Failed, match="stopped being finite at step 20, after 1 roll-back"):
        run(recipe, ["+callbacks.spikes=spikes", "callbacks.spikes.rollbacks=1", *spoiled])


def test_past_the_limit_it_fails_with_advice_that_works(tmp_path):
    command = [*GUARDED, "callbacks.checkpoint.every=10", f"run.dir={tmp_path / 'named'}"]
    with pytest.raises(Failed, match=r"raise callbacks\.spikes\.rollbacks") as failure:
        run(recipe, [*command, "callbacks.spikes.rollbacks=0"])
    advised = shlex.split(str(failure.value).partition(" add ")[2].partition(" to go on")[0])
    branch = run(recipe, [*command, "optimizer.lr=5e-3", *advised])
    assert branch.state() == "done" and branch.manifest()["attempts"][0]["step"] == 30
    assert run(recipe, command).state() == "done"


def test_without_it_a_run_warns_and_keeps_a_healthy_checkpoint():
    poisoned = f"data.poisoned={list(range(60, 71))}".replace(" ", "")
    folder = run(recipe, [poisoned, "callbacks.checkpoint.every=2"])
    assert [checkpoint.step for checkpoint in folder.checkpoints.list()] == [58, 68, 70]
    log = folder.log(0).read_text()
    assert "At step 60 the loss has jumped from" in log and "never came back" in log
    assert f"run.parent={folder.path}:58" in log


def test_the_healthy_checkpoint_is_kept_until_the_loss_is_back_where_it_was():
    plan = Plan.of(Config.resolve(tiny.FILE, ["train.steps=29"]))
    ctx = SimpleNamespace(is_main=False, plan=plan)
    # The noise is so wide that the detector no longer calls 5.0 high.
    losses = [3.2, 3.6] * 10 + [12.0] * 5 + [5.0, 12.0, 5.0, 3.5]
    state, needed = Checkpoint().state_dict(), []
    for step, loss in enumerate(losses, 1):
        resumed = Checkpoint()
        resumed.load_state_dict(json.loads(json.dumps(state)))
        resumed.on_losses(ctx, [SimpleNamespace(step=step, loss=loss)])
        state = resumed.state_dict()
        needed.append(resumed.needs_checkpoint_by())
    assert needed == [None] * 20 + [19] * 8 + [None]


def test_the_advice_after_a_divergence_works_with_a_named_folder(tmp_path):
    command = [f"run.dir={tmp_path / 'my run'}", "callbacks.checkpoint.every=4"]
    with pytest.raises(Failed, match="not finite") as failure:
        run(faulty.FILE, [*command, *faulty.fault("spoil_loss")])
    advised = shlex.split(str(failure.value).partition("also add ")[2])
    assert run(faulty.FILE, [*command, "optimizer.lr=1e-3", *advised]).state() == "done"
    assert RunFolder(Config.resolve(faulty.FILE, command).dir).status()["diverged"]


@pytest.mark.parametrize("seed", range(20))
def test_noise_is_no_spike_and_a_jump_is(seed):
    chance = random.Random(seed)
    start, end, noise = chance.uniform(5, 11), chance.uniform(0.5, 3), chance.uniform(0.001, 0.3)
    halving, detector = chance.uniform(5, 500), SpikeDetector()
    for step in range(1, 1000):
        loss = end + (start - end) * 0.5 ** (step / halving) + chance.gauss(0, noise)
        assert not detector.observe(step, loss)
    assert detector.observe(1000, loss + 1 + 16 * noise) and detector.first == 1000
