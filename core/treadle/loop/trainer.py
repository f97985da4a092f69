"""The training loop."""

from __future__ import annotations

import math
import random
import signal
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.console import log
from treadle.contracts.optimizer import Update
from treadle.errors import Failed
from treadle.loop import weights
from treadle.loop.context import Context
from treadle.loop.evaluation import evaluate
from treadle.loop.feed import Feed, Share
from treadle.loop.meter import Meter
from treadle.loop.restore import restore
from treadle.loop.saver import Saver
from treadle.plan import manifest
from treadle.plan.plan import Plan
from treadle.ranks import signals
from treadle.ranks.peers import Peers
from treadle.ranks.watchdog import Watchdog
from treadle.store import rows
from treadle.store.folder import RunFolder
from treadle.store.lease import Lease


class Trainer:
    def __init__(
        self, plan: Plan, folder: RunFolder, peers: Peers, lease: Lease, watchdog: Watchdog
    ) -> None:
        assert plan.steps is not None
        self.plan, self.folder, self.peers = plan, folder, peers
        self.lease, self.watchdog = lease, watchdog
        self.fingerprints = folder.manifest()["fingerprints"]
        self.device = peers.fabric.device
        self.engine, root = weights.build_engine(plan, peers.fabric)
        root.register_forward_hook(lambda *_: watchdog.beat())
        frozen = {name for name, p in plan.network.named_tensors().items() if not p.requires_grad}
        trainable = {n: shard for n, shard in self.engine.parameters.items() if n not in frozen}
        self.updater = plan.optimizer.build(trainable, plan.network, plan.run.seed)
        self.ctx = Context(
            plan=plan, folder=folder, fabric=peers.fabric, engine=self.engine, steps=plan.steps,
            _trainer=self,
        )  # fmt: skip
        self.saver, self.meter = Saver(self), Meter(plan, self.device)
        self.validation = plan.samples("validation")
        self.position = 0
        """The index of the next training sample."""
        self._bad_step = torch.zeros((), dtype=torch.int64, device=self.device)
        self._started: list[str] = []

    def run(self) -> int:
        """Train until done or stopped, and return the exit status."""
        ctx = self.ctx
        try:
            with self.watchdog.excused():
                resumed = restore(self)
                self._begin()
            if not resumed and not self.peers.max([signals.received()])[0]:
                self._validate()
                self._write_row()
            stopped_by = 0 if ctx.finished else self._train()
            self._end(stopped_by)
            return 128 + stopped_by if stopped_by else 0
        except BaseException as error:
            ctx.error = error
            raise
        finally:
            self._close()

    def _train(self) -> int:
        """Returns the signal that stopped it, or 0."""
        ctx, plan, batch = self.ctx, self.plan, self.plan.train.global_batch
        if early := int(self.peers.max([signals.received()])[0]):
            return early
        firsts = range(self.position, self.position + (ctx.steps - ctx.step) * batch, batch)
        feed = Feed(plan, plan.samples("train"), plan.run.seed, self.engine.data_rank, self.device)
        self.meter.restart(ctx.tokens)
        for share in feed.shares(range(first, first + batch) for first in firsts):
            ctx.step, ctx.tokens = ctx.step + 1, ctx.tokens + plan.step_tokens
            self.position += batch
            ctx.metrics = {}
            results = self._step(share)
            self.call("on_step_end")
            if ctx.is_log_step:
                self._read(results)
            validated = ctx.step == ctx.steps or (
                plan.eval_every and ctx.step % plan.eval_every == 0
            )
            if validated:
                self._validate()
            self._write_row()

            stopped_by, stop, save = self._agree()
            if stop or ctx.step == ctx.steps:
                if not validated:
                    self._read(results)
                    self._validate()
                    self._write_row()
                ctx.finished, stopped_by = True, 0
                self.call("on_end")
                save |= self._agree()[2]
            if save or stopped_by:
                self._check_finite(weights_too=True)
                self.saver.start()
            if ctx.finished or stopped_by:
                self.saver.finish()
                return stopped_by
            if "val/loss" in ctx.metrics:
                self.meter.restart(ctx.tokens)
        return 0

    def _step(self, share: Share) -> dict[str, Tensor | float]:
        """One update. Its results stay on the device: nothing here waits for the GPU."""
        plan, engine, step = self.plan, self.engine, self.ctx.step
        self._seed(step)
        targets = self.peers.sum([share.targets])[0] * plan.layout.data_ranks / self.peers.size
        per_target, per_sequence = 1 / (targets or 1), 1 / plan.train.global_batch
        totals = engine.forward_backward(
            [b.replace(target_scale=per_target, sequence_scale=per_sequence) for b in share.batches]
        )
        gradients = engine.gradients()
        owned = [grad for name, grad in gradients.items() if engine.parameters[name].owner]
        local = [*totals.values(), _squared_norm(owned).to(self.device, non_blocking=True)]
        *sums, squares = summed = self.peers.sum_on_device(torch.stack([t.double() for t in local]))
        norm = squares.sqrt().float()

        # Once a step is bad, it and all later ones are skipped until the host notices.
        is_bad = ~summed.float().isfinite().all()
        self._bad_step += (is_bad & (self._bad_step == 0)) * step
        skip = self._bad_step > 0
        over = (norm + 1e-6) / plan.train.clip if plan.train.clip else torch.ones_like(norm)
        home = next(iter(gradients.values())).device
        lr = plan.optimizer.lr * plan.schedule.factor(step, self.ctx.steps)
        update = Update(
            step=step,
            lr=lr,
            gradients=gradients,
            divisor=torch.where(skip, 1.0, over.clamp(min=1.0)).to(home),
            skip=skip.float().to(home),
            copies=engine.working_copies(),
        )
        self.updater.step(update)
        engine.weights_updated(update.copies.keys())
        self.watchdog.beat()
        means = {
            f"train/{name}": total * (per_target if name == "loss" else per_sequence)
            for name, total in zip(totals, sums, strict=True)
        }
        return {**means, "train/grad_norm": norm, "train/lr": lr}

    def _seed(self, step: int) -> None:
        """Randomness follows from the step, so a checkpoint needs no generator's state."""
        seed = weights.derive_seed(self.plan.run.seed, "step", step, self.peers.rank)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _read(self, results: dict[str, Tensor | float]) -> None:
        if "train/loss" not in self.ctx.metrics:
            self._check_finite()
            self.ctx.metrics |= {name: float(value) for name, value in results.items()}
            self.ctx.metrics |= {"train/tokens": self.ctx.tokens} | self.meter.read(self.ctx.tokens)

    def _validate(self) -> None:
        tokens = self.plan.train.eval_tokens
        if tokens == 0 or not len(self.validation):
            return
        found = evaluate(self.plan, self.engine, self.peers, self.validation, tokens, "val")
        if not all(map(math.isfinite, found.values())):
            self._diverged("The validation loss at", self.ctx.step)
        self.ctx.metrics |= {"train/tokens": self.ctx.tokens} | found
        self.call("on_eval")

    def _write_row(self) -> None:
        ctx = self.ctx
        logged, ctx._logged = {name: float(value) for name, value in ctx._logged.items()}, {}
        ctx.metrics |= {name: value for name, value in logged.items() if math.isfinite(value)}
        if ctx.metrics:
            if ctx.is_main:
                self.lease.check()
                row = {"step": ctx.step, **ctx.metrics}
                rows.append(self.folder.metrics_file, row, self.lease.check)
            self.call("on_log")

    def _agree(self) -> tuple[int, bool, bool]:
        """Whether any rank has a signal, or wants to stop or save. Commits a finished save."""
        ctx = self.ctx
        mine = [signals.received(), ctx._stop_reason is not None, ctx._wants_save]
        stopped_by, stop, save, writing = self.peers.max([*mine, self.saver.is_writing])
        ctx._wants_save = False
        if stop:
            ctx._stop_reason = next(r for r in self.peers.gather(ctx._stop_reason) if r is not None)
        if not writing:
            self.saver.finish()
        return int(stopped_by), bool(stop), bool(save)

    def _check_finite(self, weights_too: bool = False) -> None:
        if step := int(self._bad_step):
            self._diverged("The loss or its gradient at", step)
        if weights_too:
            norm = _squared_norm(shard.local for shard in self.engine.parameters.values())
            if self.peers.max([not norm.isfinite()])[0]:
                self._diverged("A weight after", self.ctx.step)

    def _diverged(self, what: str, step: int) -> None:
        self.saver.finish()
        if self.ctx.is_main:
            self.lease.check()
            self.folder.update_status(step=step, diverged=True)
        branch = f"; to go on from a checkpoint, add run.parent={self.folder.path}"
        raise Failed(
            f"{what} step {step} is not finite, so the run has stopped. No checkpoint is affected. "
            "Try a lower optimizer.lr or a longer schedule.warmup"
            + (branch if self.folder.checkpoints.list() else ".")
        )

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.plan.callbacks.values():
            getattr(callback, hook)(self.ctx, *arguments)

    def _begin(self) -> None:
        ctx = self.ctx
        if ctx.is_main:
            self.lease.check()
            manifest.record_attempt(self.folder, self.plan, ctx.step)
            self.folder.update_status(
                state="running", step=ctx.step, steps=ctx.steps, message="", diverged=False
            )
        self._seed(0)
        for name, callback in self.plan.callbacks.items():
            self._started.append(name)
            callback.on_start(ctx)
        self.saver.snapshot()  # State that can't be saved is refused now, not half an hour in.

    def _end(self, stopped_by: int) -> None:
        ctx = self.ctx
        if not ctx.is_main:
            return
        self.lease.check()
        if stopped_by:
            message = f"Stopped by {signal.Signals(stopped_by).name} at step {ctx.step}."
            self.folder.update_status(state="stopped", step=ctx.step, message=message)
            log.info(f"{message} The same command resumes the run.")
        else:
            message = ctx._stop_reason or ""
            self.folder.update_status(
                state="done", step=ctx.step, message=message, stages=["train"]
            )
            if message:
                log.info(f"Ended at step {ctx.step}: {message}")

    def _close(self) -> None:
        for name in () if self.lease.is_replaced() else self._started:
            try:
                self.plan.callbacks[name].on_close(self.ctx)
            except Exception as error:
                log.warning(f"callbacks.{name} failed to close: {error!r}")


def _squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    if not (filled := [tensor for tensor in tensors if tensor.numel()]):
        return torch.zeros((), dtype=torch.float64)
    # A CPU sums in order, which in fp32 would make the norm depend on the layout.
    dtype = torch.float32 if filled[0].is_cuda else torch.float64
    return torch.stack(torch._foreach_norm(filled, 2, dtype=dtype)).double().square().sum()
