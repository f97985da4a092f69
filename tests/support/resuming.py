"""Runs of the `faulty` recipe, and the uninterrupted runs that they must equal."""

import functools
import os
from pathlib import Path

import torch

import faulty
import forked
import tiny
from treadle import RunFolder

TWO = ("launcher.devices=2", "strategy=fsdp2")


class Subject(RunFolder):
    """A run folder to train in."""

    def start(self, *overrides, **options):
        return forked.Command("train", faulty.FILE, f"run.dir={self.path}", *overrides, **options)

    def train(self, *overrides, **options):
        return forked.finish("train", faulty.FILE, f"run.dir={self.path}", *overrides, **options)

    def stop_at(self, step, *overrides):
        return self.train(*overrides, *faulty.fault("SIGTERM", step), expect=143)

    def saved(self):
        return [checkpoint.step for checkpoint in self.checkpoints.list()]

    def has_struck(self):
        return any(self.path.parent.glob("struck-*"))

    def pid(self, rank):
        return int((self.path.parent / f"pid-{rank}").read_text())

    def contents(self):
        """Every file's bytes and time of change."""
        files = (file for file in self.path.rglob("*") if file.is_file())
        return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}

    def assert_identical_to(self, other):
        assert tiny.record(self) == tiny.record(other)
        assert self.texts() == other.texts()
        mine, theirs = tiny.final_weights(self), tiny.final_weights(other)
        assert mine.keys() == theirs.keys()
        assert [name for name in mine if not torch.equal(mine[name], theirs[name])] == []
        assert self.state() == "done"


@functools.cache
def uninterrupted(*overrides):
    home = Path(os.environ["TREADLE_CACHE"]) / f"uninterrupted-{abs(hash(overrides))}"
    run = Subject(home / "run")
    run.train(*overrides)
    return run
