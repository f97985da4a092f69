"""Mirrors a run to Weights & Biases."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import re
import shlex
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from treadle import Callback, Context, Failed, Finding, Plan, Refused, RunFolder, write_json
from treadle_plugins.callbacks.wandb_process import MirrorProcess

log = logging.getLogger("treadle")

_FORMAT = 1


@dataclass(kw_only=True)
class WandB(Callback):
    """Mirrors the config, metrics.jsonl and samples to one W&B run for each run folder.

    It is online if you are logged in, and otherwise writes to `wandb/` in the run folder. The
    client runs in a process of its own, so nothing that goes wrong with it holds training up.
    """

    project: str | None = None
    """The default is `$WANDB_PROJECT`, or `treadle`."""
    entity: str | None = None
    """The user or team. The default is `$WANDB_ENTITY`, or your default one."""
    name: str | None = None
    """The default is `$WANDB_NAME`, or the run folder's name."""
    group: str | None = None
    """The default is `$WANDB_RUN_GROUP`, or `run.group`, which a sweep sets."""
    tags: Sequence[str] = ()
    """Labels to filter by."""
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows `$WANDB_MODE`. A run that can't go online is written offline."""
    x_axis: Literal["steps", "tokens"] = "steps"
    """What charts are drawn against."""
    artifacts: Sequence[Literal["recipe", "export"]] = ()
    """What to upload besides: the recipe's files with config.yaml, and the exported model."""
    wait: Annotated[float, Field(ge=0)] = 20.0
    """Seconds that the last upload may take once training is over."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        if self.project and (len(self.project) > 128 or re.search(r"[/\\#?%:]", self.project)):
            key = plan.key_of(self)
            message = f"'{self.project}' must have at most 128 characters, and none of / \\ # ? % :"
            yield Finding("error", f"{key}.project", message)
        for tag in self.tags:
            if not 1 <= len(tag) <= 64:
                message = f"'{tag}' must have 1 to 64 characters, or W&B won't take the run."
                yield Finding("error", f"{plan.key_of(self)}.tags", message)

    def on_start(self, ctx: Context) -> None:
        self._mirror: MirrorProcess | None = None
        if ctx.is_main and not self._is_disabled():
            with _never_fatal(ctx.folder):
                self._mirror = self._start(ctx.folder, ctx.plan, _announcer(ctx.folder))

    def on_log(self, ctx: Context) -> None:
        if self._mirror:
            self._mirror.send(row=self._row({"step": ctx.step, **ctx.metrics}, ctx.tokens))

    def on_text(self, ctx: Context, name: str, text: str) -> None:
        if mirror := getattr(self, "_mirror", None):  # Another's `on_start` may precede ours.
            mirror.send(text={"step": ctx.step, "name": name, "text": text})

    def on_close(self, ctx: Context) -> None:
        if self._mirror:
            with ctx.unhurried():
                _close(self._mirror, ctx.folder, int(ctx.error is not None), self.wait)

    def on_export(self, folder: RunFolder, plan: Plan, path: Path) -> None:
        if "export" in self.artifacts and not self._is_disabled():
            with _never_fatal(folder):
                mirror = self._start(folder, plan, _announcer(folder), export=path)
                size = sum(file.stat().st_size for file in path.rglob("*"))
                _close(mirror, folder, 0, self.wait + 10 + size / 5e6)  # 5 MB/s at least.

    def sync(self, folder: RunFolder, plan: Plan) -> str:
        offline = os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        mode = "offline" if offline else "online"
        mirror = self._start(folder, plan, lambda _: None, folder.path / "export", mode)
        if not mirror.close(int(folder.state() == "failed"), math.inf):
            error = mirror.replies.get("error", "its process ended early")
            if error == "not logged in":
                raise Refused(
                    "You aren't logged in to W&B. Run `wandb login`, and then this again."
                )
            raise Failed(f"W&B didn't take the run: {error} See {folder.logs / 'wandb.log'}")
        if warning := mirror.replies.get("warning"):
            log.warning(warning)
        place = mirror.replies["place"]
        return f"{place} (offline, as WANDB_MODE says)" if offline else place

    def _is_disabled(self) -> bool:
        return (os.environ.get("WANDB_MODE") if self.mode == "auto" else self.mode) == "disabled"

    def _start(
        self,
        folder: RunFolder,
        plan: Plan,
        on_reply: Callable[[dict[str, str]], None],
        export: Path | None = None,
        only_mode: str | None = None,
    ) -> MirrorProcess:
        """A mirror that has been sent all that the folder holds so far."""
        group = self.group or os.environ.get("WANDB_RUN_GROUP") or plan.run.group
        init = {
            **self._address(folder, plan),
            "name": self.name or os.environ.get("WANDB_NAME") or folder.path.name,
            "group": group,
            "tags": list(self.tags) or None,
            "dir": str(folder.path),
            "config": plan.config.tree | {"launcher": _without_env(plan.config.tree["launcher"])},
        }
        settings = {
            "init": init,
            "mode": only_mode or (None if self.mode == "auto" else self.mode),
            "online_only": only_mode == "online",
            "x_axis": "step" if self.x_axis == "steps" else "train/tokens",
            "pid": os.getpid(),
            "address_file": str(_address_file(folder)),
        }
        mirror = MirrorProcess(settings, folder.logs / "wandb.log", on_reply)
        for row in folder.iter_metrics():
            mirror.send(row=self._row(row, plan.tokens_at(row["step"]) if plan.steps else 0))
        for text in folder.texts():
            mirror.send(text=text)
        if "recipe" in self.artifacts:
            paths = [str(folder.path / name) for name in ("config.yaml", "recipe")]
            mirror.send(artifact={"kind": "recipe", "paths": paths})
        if "export" in self.artifacts and export and export.is_dir():
            mirror.send(artifact={"kind": "export", "paths": [str(export)]})
        return mirror

    def _row(self, row: dict[str, Any], tokens: int) -> dict[str, Any]:
        return {"train/tokens": tokens} | row if self.x_axis == "tokens" else row

    def _address(self, folder: RunFolder, plan: Plan) -> dict[str, str | None]:
        """Which W&B run this folder is. It is remembered, for resumes in other environments."""
        file = _address_file(folder)
        stored: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            stored = json.loads(file.read_bytes())
        env = os.environ.get
        given = {"id": None if plan.run.group else env("WANDB_RUN_ID")}
        given |= {"project": env("WANDB_PROJECT"), "entity": env("WANDB_ENTITY")}
        chosen = {"project": self.project, "entity": self.entity}
        defaults = {
            "id": folder.manifest().get("id") or uuid.uuid4().hex[:12],
            "project": "treadle",
        }
        # Under `wandb agent` the client takes the agent's choice, whatever it is told.
        order = [chosen, stored, given, defaults]
        if env("WANDB_SWEEP_ID"):
            order.insert(0, given)
        address = {key: next((s[key] for s in order if s.get(key)), None) for key in given}
        file.parent.mkdir(exist_ok=True)
        write_json(file, {"format": _FORMAT, **address})
        return address


def _without_env(launcher: dict[str, Any]) -> dict[str, Any]:
    """In case someone has put a secret there after all."""
    return {name: value for name, value in launcher.items() if name != "env"}


def _address_file(folder: RunFolder) -> Path:
    return folder.path / "wandb" / "treadle.json"


def _sync_command(folder: RunFolder) -> str:
    return f"`treadle sync {shlex.quote(str(folder.path))}`"


def _announcer(folder: RunFolder) -> Callable[[dict[str, str]], None]:
    def announce(reply: dict[str, str]) -> None:
        later = f"To send the run later: {_sync_command(folder)}"
        if "error" in reply:
            cause = reply["error"].rstrip(". ")
            log.warning(f"W&B has stopped, which doesn't affect training: {cause}. {later}")
        elif "warning" in reply:
            log.warning(reply["warning"])
        elif reply["mode"] == "online":
            log.info(f"W&B: {reply['place']}")
        elif reply.get("why"):
            log.info(f"W&B is offline ({reply['why'].rstrip('.')}). {later}")

    return announce


def _close(mirror: MirrorProcess, folder: RunFolder, status: int, seconds: float) -> None:
    if not mirror.close(status, seconds) and "error" not in mirror.replies:
        log.warning(f"W&B may lack the end of this run. To send it: {_sync_command(folder)}")


@contextlib.contextmanager
def _never_fatal(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(f"W&B couldn't start: {error}. To send the run later: {_sync_command(folder)}")
