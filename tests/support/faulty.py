"""A tiny recipe with dropout, whose callbacks can make any rank fail in a chosen way."""

import ctypes
import json
import os
import resource
import shutil
import signal
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from treadle import Callback, Recipe, Train, conf
from treadle_plugins.datasets import Synthetic
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW

FILE = __file__


@dataclass(kw_only=True)
class Fault(Callback):
    """Calls its method `action`, or sends the signal of that name, after a step on one rank."""

    action: str | None = None
    step: int = 5
    rank: int = 0
    times: int = 1000
    """How often it strikes, over all attempts."""
    seconds: float = 0.0

    def on_start(self, ctx):
        self._notes = ctx.folder.path.parent
        (self._notes / f"pid-{ctx.rank}").write_text(str(os.getpid()))
        if self.step == 0:
            self.on_step_end(ctx)

    def on_step_end(self, ctx):
        if (note := Path(os.environ.get("FAULT_NOTE", "/nonexistent"))).exists():
            action, step = note.read_text().split()  # For commands that must stay the same.
            if ctx.step == int(step):
                note.unlink()
                self._strike(action, ctx)
        if not self.action or ctx.step != self.step:
            return
        ctx._saver.finish()  # So that tests know which checkpoints are complete.
        if self.action == "miss_a_sum_on_the_gpu" and ctx.rank != self.rank:
            _sum_unhurried(ctx)
        if ctx.rank != self.rank or len(list(self._notes.glob("struck-*"))) >= self.times:
            return
        (self._notes / f"struck-{os.getpid()}").touch()
        self._strike(self.action, ctx)

    def _strike(self, action, ctx):
        if action.startswith("SIG"):
            signal.raise_signal(signal.Signals[action])
        else:
            getattr(self, action)(ctx)

    def await_a_signal(self, ctx):
        from treadle.ranks import signals

        while not signals.received():
            time.sleep(0.02)

    def freeze(self, ctx):
        signal.raise_signal(signal.SIGSTOP)
        self.await_a_signal(ctx)  # So that tests know at which step it is seen.

    def stall_in_the_next_step(self, ctx):
        def stall(_block, _inputs):
            if ctx.step == self.step + 1:
                (self._notes / "stalled").touch()
                self.sleep_for_ever(ctx)

        ctx.engine.blocks[-1].register_forward_pre_hook(stall)

    def miss_a_sum_on_the_gpu(self, ctx):
        (self._notes / "stalled").touch()
        self.sleep_for_ever(ctx)

    def delete_the_cache(self, ctx):
        shutil.rmtree(ctx.plan.config.cache)

    def throw(self, ctx):
        raise ValueError("the first real error")

    def quit(self, ctx):
        sys.exit(0)

    def vanish(self, ctx):
        os._exit(3)

    def sleep_for_ever(self, ctx):
        time.sleep(10**6)

    def keep_the_gil(self, ctx):
        ctypes.PyDLL(None).sleep(10**6)

    def wait_in_a_collective(self, ctx):
        import torch

        with ctx.unhurried():
            torch.distributed.recv(torch.zeros(1), src=1 - ctx.rank, tag=7)

    def suspend_all(self, ctx):
        os.killpg(0, signal.SIGSTOP)

    def pause(self, ctx):
        while not (self._notes / "go").exists():
            time.sleep(0.02)

    def hold_the_save(self, ctx):
        writer = ctx._saver._writer
        write = writer._write
        writer._write = lambda *arguments: self.pause(ctx) or write(*arguments)

    def state_dict(self):
        return {"kept": getattr(self, "_kept", None)}

    def load_state_dict(self, state):
        pass

    def keep_an_object(self, ctx):
        self._kept = object()

    def keep_a_shard_alone(self, ctx):
        self._kept = next(iter(ctx.engine.parameters.values()))

    def keep_a_stray_shard(self, ctx):
        self._kept = replace(next(iter(ctx.engine.parameters.values())), name="stray")

    def limit_files(self, ctx):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    def spoil_gradient(self, ctx):
        gradients = ctx.engine.gradients

        def spoiled():
            found = gradients()
            if ctx.step == self.step + 1:
                next(iter(found.values())).view(-1)[0] = float("inf")
            return found

        ctx.engine.gradients = spoiled

    def spoil_loss(self, ctx):
        def spoil(_root, _inputs, output):
            loss, totals = output
            factor = float("nan") if ctx.step == self.step + 1 else 1.0
            return loss * factor, {name: total * factor for name, total in totals.items()}

        ctx.engine.root.register_forward_hook(spoil)

    def spoil_weight(self, ctx):
        next(iter(ctx.engine.parameters.values())).local.view(-1)[0] = float("nan")

    def dawdle(self, ctx):
        """Take `seconds` to compile, as long for the next save, and as long for the next sample."""
        import torch

        def backend(graph, _inputs):
            time.sleep(self.seconds)
            return graph

        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        _delay(ctx._saver._writer, "_write", [self.seconds])
        _delay(ctx.engine, "logits", [self.seconds / 8] * 8)


def _sum_unhurried(ctx):
    """NCCL returns at once, so the wait is in `item`, where nothing shows a collective."""
    import torch

    with ctx.unhurried():
        total = torch.ones(1, device=ctx.fabric.device)
        torch.distributed.all_reduce(total)
        total.item()


def _delay(owner, name, delays):
    function = getattr(owner, name)

    def delayed(*arguments):
        time.sleep(delays.pop() if delays else 0)
        return function(*arguments)

    setattr(owner, name, delayed)


@dataclass(kw_only=True)
class Witness(Callback):
    """Writes down, beside the run, this rank's training rows and whether its weights are finite."""

    on: bool = False

    def on_start(self, ctx):
        def note(root, inputs):
            if root.training:
                self._write(ctx, rows=inputs[0].tokens.tolist())

        if self.on:
            ctx.engine.root.register_forward_pre_hook(note)

    def on_step_end(self, ctx):
        if self.on:
            shards = ctx.engine.parameters.values()
            self._write(
                ctx, weights=sum(shard.local.double().abs().sum().item() for shard in shards)
            )

    def _write(self, ctx, **facts):
        with Path(f"{ctx.folder.path}.witness").open("a") as file:
            file.write(json.dumps({"step": ctx.step, "rank": ctx.rank, **facts}) + "\n")


def witnessed(folder, fact):
    lines = Path(f"{folder.path}.witness").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if fact in entry]


@dataclass(kw_only=True)
class Average(Callback):
    """A moving average of the weights: state that is sharded as they are."""

    def __post_init__(self):
        self._means, self._count = {}, 0

    def on_step_end(self, ctx):
        self._count += 1
        for name, shard in ctx.engine.parameters.items():
            mean = self._means.setdefault(name, shard.like(shard.local.to("cpu", copy=True)))
            mean.local.lerp_(shard.local.cpu(), 0.25)

    def on_end(self, ctx):
        size = sum(mean.gather().double().square().sum().item() for mean in self._means.values())
        ctx.log_text("average", json.dumps([self._count, size]))

    def state_dict(self):
        return {"means": self._means, "count": self._count}

    def load_state_dict(self, state):
        self._means, self._count = state["means"], state["count"]


def fault(action, step=5, rank=0, **more):
    """The overrides for a `Fault`."""
    settings = {"action": action, "step": step, "rank": rank, **more}
    return [f"callbacks.fault.{name}={value}" for name, value in settings.items()]


# An epoch is 62 samples, so it ends within step 8.
recipe = Recipe(
    data=conf(Synthetic)(tokens=1000, held_out_tokens=170),
    tokenizer="bytes",
    model=conf(Llama)(layers=1, width=32, heads=4, kv_heads=2, dropout=0.1),
    optimizer=conf(AdamW)(lr=3e-3),
    callbacks={
        "wandb": None,
        "fault": conf(Fault)(),
        "witness": conf(Witness)(),
        "average": conf(Average)(),
    },
    train=Train(steps=12, seq_len=16, global_batch=8, log_every=1, eval_every=4),
)
