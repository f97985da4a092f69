"""The training loop."""

from __future__ import annotations

import math
import signal
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from treadle import tools
from treadle.console import log
from treadle.contracts.callback import StepLoss
from treadle.contracts.strategy import Engine
from treadle.errors import Failed
from treadle.loop import weights
from treadle.loop.context import Context, RollBack, call_hooks
from treadle.loop.evaluation import evaluate
from treadle.loop.feed import Feed, Share, Unreadable
from treadle.loop.frozen_models import FrozenModels
from treadle.loop.meter import Meter
from treadle.loop.restore import restore
from treadle.loop.saver import Saver
from treadle.loop.state import Rank, TrainState
from treadle.loop.step import Stepper, StepResult, seed_generators, squared_norm
from treadle.nn import Root
from treadle.plan.plan import Plan
from treadle.ranks import signals
from treadle.store import rows


@dataclass(frozen=True)
class _Agreed:
    """What at least one rank wants. All ranks have the same, and so take the same path."""

    signal: int
    stop: bool
    save: bool
    row: bool


class Trainer:
    def __init__(self, plan: Plan, rank: Rank) -> None:
        def build(plan: Plan) -> tuple[Engine, Root]:
            engine, root = weights.build_engine(plan, rank.peers.fabric)
            root.register_forward_hook(lambda *_: rank.watchdog.beat())
            return engine, root

        engine, root = build(plan)
        with rank.watchdog.unhurried():
            self._frozen = FrozenModels(plan, engine, root, build, rank.peers)
        self.rank, self.peers = rank, rank.peers
        self.state = TrainState(plan, engine)
        self.saver = Saver(self.state, rank, lambda: call_hooks(self.ctx, "on_checkpoint"))
        self.ctx = Context(self.state, rank, self.saver, root)
        self.meter = Meter(plan, rank.peers.fabric.device)
        self._validation = plan.samples("validation")
        self._unread: list[StepResult] = []
        """The steps whose losses are still on the device. `_latest` is the last step taken."""
        self._latest: StepResult | None = None
        self._started: list[str] = []

    def run(self) -> int:
        """Train until done or stopped, and return the exit status."""
        while True:
            try:
                return self._attempt()
            except RollBack:
                self._unread.clear()
                self.state.start_over()

    def _attempt(self) -> int:
        """From the newest checkpoint on."""
        try:
            with self.rank.watchdog.unhurried():
                resumed = restore(self.state, self.rank)
                self._frozen.remember_start(self.state.parent)
                self._begin()
            if not resumed and not self._agree().signal:
                self._validate()
                self._record()
            stopped_by = 0 if self.state.finished else self._train()
            self._end(stopped_by)
            return 128 + stopped_by if stopped_by else 0
        except RollBack:
            self.saver.finish()
            raise
        except BaseException as error:
            self.ctx.error = error
            raise
        finally:
            self._close()

    def _train(self) -> int:
        """Returns the signal that stopped it, or 0."""
        state, plan, first_step = self.state, self.state.plan, self.state.step
        if stopped_by := self._agree().signal:
            return stopped_by
        stepper = Stepper(state, self.peers, self._frozen)
        state.reading = tools.phases.Reading(plan, state.skips)
        try:
            if state.owes_validation:
                stopped_by = self._conclude_step()
            self.meter.restart(state.tokens)
            shares = self._shares()
            while not (stopped_by or state.finished):
                share = next(shares)
                state.advance(share.samples)
                self._latest = stepper.step(share)
                self._unread.append(self._latest)
                self.rank.watchdog.beat()
                call_hooks(self.ctx, "on_step_end")
                if self.ctx.is_log_step:
                    self._read_results()
                stopped_by = self._conclude_step()
        except Unreadable:  # Raised on all ranks, between steps, so the weights can be saved.
            if state.step > max(first_step, self.saver.last_step):
                self._save()
            self.saver.finish()
            raise
        self.saver.finish()
        return stopped_by

    def _shares(self) -> Iterator[Share]:
        """This rank's share of each step that is still to come."""
        state, plan = self.state, self.state.plan
        for stretch in (each for each in plan.stretches if each.last_step > state.step):
            if len(plan.stretches) > 1:
                self.rank.say(str(stretch))
            self.meter.expect(stretch.seq_len)
            sized = plan.sized(stretch.global_batch, stretch.seq_len)
            feed = Feed(sized, state.reading, plan.run.seed, state.engine.data_rank, self.peers)
            yield from feed.shares(state.remaining_samples(stretch.last_step, stretch.global_batch))

    def _conclude_step(self) -> int:
        """Validate, record, finish and save, as far as each is due. Returns any signal to stop."""
        state, every = self.state, self.state.plan.eval_every
        is_last = state.step == state.steps
        validated = is_last or state.owes_validation or (every and state.step % every == 0)
        if validated:
            self._validate()
        agreed = self._record()
        if agreed.stop and not validated:
            self._read_results()
            self._validate()
            self._record()
        if agreed.stop or is_last:
            agreed = self._finish()
        stopped_by = 0 if state.finished else agreed.signal
        if agreed.save or stopped_by:
            self._save()
        if validated:
            self.meter.restart(state.tokens)
        return stopped_by

    def _finish(self) -> _Agreed:
        state = self.state
        state.finished = True
        call_hooks(self.ctx, "on_end")
        written, state.metrics = state.metrics, {}
        agreed = self._record()  # Only what `on_end` has logged.
        state.metrics = written | state.metrics
        return agreed

    def _read_losses(self) -> None:
        """Wait for the device, show callbacks the new losses, and stop if one isn't finite."""
        if not self._unread:
            return
        results, self._unread = self._unread, []
        values = torch.stack([result.loss for result in results]).tolist()
        losses = [StepLoss(r.step, r.samples, v) for r, v in zip(results, values, strict=True)]
        call_hooks(self.ctx, "on_losses", losses)
        for each in losses:
            if not math.isfinite(each.loss):
                raise self._diverged("The loss or its gradient at", each.step)

    def _read_results(self) -> None:
        """Put the latest step's figures into its row."""
        self._read_losses()
        state, latest = self.state, self._latest
        if latest is None or "train/loss" in state.metrics:
            return
        means: Counter[str] = Counter()
        for own in self.peers.gather({name: float(t) for name, t in latest.means.items()}):
            means.update(own)
        balance = {name: float(value) for name, value in latest.balance.items()}
        if (balancer := state.plan.network.structure.balancer) and self.rank.is_main:
            for warning in balancer.warnings(latest.step, balance):
                log.warning(warning)
        figures = {
            "train/loss": float(latest.loss),
            **{f"train/{name}": mean for name, mean in {**means, **balance}.items()},
            "train/grad_norm": float(latest.grad_norm),
            "train/lr": latest.lr,
            "train/tokens": state.tokens,
        }
        state.metrics |= _finite(figures) | self.peers.from_main(self.meter.read(state.tokens))

    def _validate(self) -> None:
        state, tokens = self.state, self.state.plan.train.eval_tokens
        if tokens == 0 or not len(self._validation):
            return
        state.owes_validation = True
        found = evaluate(
            state.plan,
            state.engine,
            self.peers,
            self._validation,
            tokens,
            "val",
            self._frozen.annotate,
        )
        state.owes_validation = False
        if not math.isfinite(found.get("val/loss", 0)):
            raise self._diverged("The validation loss at", state.step)
        state.metrics |= {"train/tokens": state.tokens} | _finite(found)
        call_hooks(self.ctx, "on_eval")

    def _record(self) -> _Agreed:
        """Write this step's row, if it has one, and agree on what comes next."""
        state, agreed = self.state, self._agree()
        logged, state.requests.logged = state.requests.logged, {}
        if not agreed.row:
            return agreed
        own = {name: float(value) for name, value in logged.items()} if self.rank.is_main else {}
        state.metrics |= _finite(self.peers.from_main(own))
        if state.metrics:
            if self.rank.is_main:
                self.rank.lease.check()
                row = {"step": state.step, **state.metrics}
                rows.append(self.rank.folder.metrics_file, row, self.rank.lease.check)
            call_hooks(self.ctx, "on_log")
        return self._agree()

    def _agree(self) -> _Agreed:
        """Pool the ranks' requests. Once all have written a save, this also commits it."""
        requests = self.state.requests
        has_row = bool(self.state.metrics or (self.rank.is_main and requests.logged))
        own = [signals.received(), requests.stop_reason is not None, requests.save, has_row]
        received, stop, save, row, is_writing = self.peers.max([*own, self.saver.is_writing])
        if stop:
            reasons = self.peers.gather(requests.stop_reason)
            requests.stop_reason = next(reason for reason in reasons if reason is not None)
        if not is_writing:
            self.saver.finish()
        return _Agreed(int(received), bool(stop), bool(save), bool(row))

    def _save(self) -> None:
        """Start a save, unless the run has diverged."""
        self.state.requests.save = False
        self._read_losses()
        shards = self.state.engine.parameters
        norm = squared_norm(shards[name].local for name in self.state.engine.gradients())
        if self.peers.max([not norm.isfinite()])[0]:
            raise self._diverged("A weight after", self.state.step)
        self.saver.start()

    def _diverged(self, what: str, step: int) -> Failed:
        self.saver.finish()
        folder, branch = self.rank.folder, ""
        if self.rank.is_main:
            self.rank.lease.check()
            folder.update_status(step=step, diverged=True)
        if folder.checkpoints.list():
            branch = f" To go on from a checkpoint, also add {self.state.plan.config.branching()}"
        return Failed(
            f"{what} step {step} is not finite, so the run has stopped. No checkpoint is affected. "
            f"Try a lower optimizer.lr or a longer schedule.warmup.{branch}"
        )

    def _begin(self) -> None:
        state, folder = self.state, self.rank.folder
        if self.rank.is_main:
            self.rank.lease.check()
            tools.manifest.record_attempt(folder, state.plan, state.step)
            folder.update_status(
                state="running", step=state.step, steps=state.steps, message="", diverged=False
            )
        seed_generators(state.plan.run.seed, 0, self.peers)
        self._latest = None
        for name, callback in state.plan.callbacks.items():
            self._started.append(name)
            callback.on_start(self.ctx)
        self.saver.snapshot()  # State that can't be saved is refused now, not half an hour in.

    def _end(self, stopped_by: int) -> None:
        if not self.rank.is_main:
            return
        folder, step = self.rank.folder, self.state.step
        self.rank.lease.check()
        if stopped_by:
            message = f"Stopped by {signal.Signals(stopped_by).name} at step {step}."
            folder.update_status(state="stopped", step=step, message=message)
            log.info(f"{message} The same command resumes the run.")
        else:
            message = self.state.requests.stop_reason or ""
            folder.update_status(state="done", step=step, message=message, stages=["train"])
            if message:
                log.info(f"Ended at step {step}: {message}")

    def _close(self) -> None:
        started, self._started = self._started, []
        if self.rank.lease.is_replaced():
            return
        for name in started:
            try:
                self.state.plan.callbacks[name].on_close(self.ctx)
            except Exception as error:
                log.warning(f"callbacks.{name} failed to close: {error!r}")


def _finite(metrics: dict[str, float]) -> dict[str, float]:
    """JSON has no NaN, and a value that is only logged must not end the run."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
