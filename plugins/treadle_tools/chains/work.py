"""Does a step that merges, evaluates or exports. A scheduler's job runs `python -m` this FOLDER.

The step's folder has `step.json`, which says what to do, and `result/`, which appears whole or not
at all. `done.json` holds the stamp of what the result was made from.
"""

from __future__ import annotations

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle import tools
from treadle.config.identity import digest
from treadle.console import log, show_messages
from treadle.errors import Refused, TreadleError
from treadle.files import write_json
from treadle.ranks import signals
from treadle.store import lease
from treadle.store.folder import RunFolder
from treadle_tools.chains import steps
from treadle_tools.chains.steps import Evaluate, Export, Merge, Work

FORMAT = 1


@dataclass(frozen=True)
class Order:
    folder: Path
    step: Work
    models: dict[str, str]
    """By the name that the step has for it, each model's path or name on the hub."""
    needs: dict[str, str]
    """By name, the folders of the earlier steps that it uses."""

    @property
    def result(self) -> Path:
        return self.folder / "result"

    @property
    def files(self) -> list[Path]:
        """What it reads on this machine, besides the earlier steps."""
        named = [name for name, model in self.models.items() if name == model]
        named += self.step.tasks if isinstance(self.step, Evaluate) else []
        paths = [Path(name) for name in named if name.startswith("/")]
        return [p if p.exists() else p.with_name(p.name.partition(":")[0]) for p in paths]

    def write(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        record = {"format": FORMAT, "kind": type(self.step).__name__, "settings": vars(self.step)}
        write_json(self.folder / "step.json", record | {"models": self.models, "needs": self.needs})

    @classmethod
    def read(cls, folder: Path) -> Order:
        stored = json.loads((folder / "step.json").read_bytes())
        if stored["format"] > FORMAT:
            raise Refused(f"{folder} was written by a newer Treadle. Upgrade to open it.")
        step = getattr(steps, stored["kind"])(**stored["settings"])
        return cls(folder, step, stored["models"], stored["needs"])

    def is_done(self) -> bool:
        return self.result.is_dir() and _stamp_of(self.folder) == self._stamp()

    def _stamp(self) -> str:
        """It changes when an earlier step is made from other contents, or a file is edited."""
        earlier = {name: _stamp_of(Path(folder)) for name, folder in self.needs.items()}
        files = [each for p in self.files for each in (sorted(p.iterdir()) if p.is_dir() else [p])]
        states = [(f.name, f.stat().st_size, f.stat().st_mtime) for f in files if f.is_file()]
        return digest({"earlier": earlier, "files": states})

    def carry_out(self) -> None:
        with lease.hold(self.folder) as held:
            if self.is_done():
                return
            stamp, draft = self._stamp(), self.folder / "unfinished"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            self._make(draft / "result")
            held.check()
            (self.folder / "done.json").unlink(missing_ok=True)
            if self.result.exists():
                self.result.rename(draft / "outdated")
            (draft / "result").rename(self.result)
            write_json(self.folder / "done.json", {"format": FORMAT, "stamp": stamp})
            shutil.rmtree(draft)

    def _make(self, out: Path) -> None:
        step = self.step
        if isinstance(step, Merge):
            models = [self.models[name] for name in step.models]
            add, subtract = (name and self.models[name] for name in (step.add, step.subtract))
            weights = ",".join(map(repr, step.weights)) or None
            tools.load("merge")(models, out, weights, add, subtract, step.scale)
        elif isinstance(step, Export):
            from treadle_tools.api.export import export

            model, checkpoint = model_and_checkpoint(self.models[step.model])
            export(model, out, checkpoint=checkpoint, dtype=step.dtype, format=step.format)
        else:
            from treadle_tools.chains.comparison import compare

            models_by_name = {name: model_and_checkpoint(self.models[name]) for name in step.models}
            runs = {name: RunFolder(Path(self.needs[name])) for name in step.held_out}
            compare(step, models_by_name, runs, out)


def model_and_checkpoint(text: str) -> tuple[str, str]:
    """Splits `RUN:CHECKPOINT`."""
    run, _, checkpoint = text.rpartition(":")
    return (run, checkpoint) if run and RunFolder(Path(run)).exists() else (text, "last")


def _stamp_of(folder: Path) -> Any:
    """What a finished step was made from, or None."""
    if (run := RunFolder(folder)).exists():
        return [run.manifest()["id"], run.manifest()["fingerprints"]]
    try:
        return json.loads((folder / "done.json").read_bytes())["stamp"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def main(folder: str) -> int:
    show_messages()
    try:
        with signals.interrupting():
            Order.read(Path(folder)).carry_out()
    except TreadleError as error:
        log.error(str(error))
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
