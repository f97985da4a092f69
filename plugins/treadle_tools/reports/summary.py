"""What listings and reports need of a run folder, whatever shape it is in."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.config.resolved import Config
from treadle.errors import Failed, Refused, TreadleError
from treadle.store.folder import RunFolder
from treadle_tools import scheduled
from treadle_tools.keys import flatten, is_under
from treadle_tools.reports import scanning

_PLACES = ("run.dir", "run.root", "run.cache", "run.name", "run.group", "launcher.env")
"""Keys that say where a run is, and not what it is."""
_DEPTH = 4


@dataclass(frozen=True)
class Phase:
    name: str
    first_step: int
    tokens_before: int
    global_batch: int
    seq_len: int

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> Phase:
        numbers = ("first_step", "tokens_before", "global_batch", "seq_len")
        return cls(str(entry["name"]), *(int(entry[key]) for key in numbers))


@dataclass(frozen=True)
class Summary:
    path: Path
    state: str
    """`created`, `queued`, `running`, `stopped`, `failed`, `done` or `damaged`."""
    message: str = ""
    step: int = 0
    steps: int | None = None
    created: str = ""
    group: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    best_loss: float | None = None
    """The lowest validation loss once training had begun, or without any, the training loss's."""
    first_step: int = 0
    """0, or the step of the parent that it branched from."""
    step_tokens: int = 0
    phases: Sequence[Phase] = ()
    """In order, with the stretches between them, which have no name. Empty for most runs."""
    recipe: str = ""
    overridden: Sequence[str] = ()
    """The keys that were given as overrides."""
    operational: Sequence[str] = ()
    """Keys that don't change results, besides those of the slots that never do."""

    def tokens_at(self, step: float) -> float:
        """How many tokens the run has been through at the end of `step`."""
        for phase in reversed(self.phases):
            if step >= phase.first_step - 1:
                steps = step - phase.first_step + 1
                return phase.tokens_before + steps * phase.global_batch * phase.seq_len
        return step * self.step_tokens

    @classmethod
    def read(cls, path: Path) -> Summary:
        try:
            return cls._read(RunFolder(path))
        except (TreadleError, OSError) as error:
            return cls(path, "damaged", str(error).splitlines()[0])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            return cls(path, "damaged", f"{path} holds an unexpected value: {error!r}")

    @classmethod
    def _read(cls, folder: RunFolder) -> Summary:
        if not folder.exists():
            raise Refused(f"{folder.path / 'manifest.json'} is missing.")
        manifest, config, status = folder.manifest(), folder.config(), folder.status()
        state, message = _state(folder, config)
        settings = flatten(config.tree)
        first_step = int(manifest["attempts"][0]["step"]) if manifest.get("attempts") else 0
        loss = "val/loss" if scanning.holds(folder.metrics_file, "val/loss") else "train/loss"
        return cls(
            path=folder.path,
            state=state,
            message=message,
            step=max(int(status.get("step", 0)), scanning.last_step(folder.metrics_file)),
            steps=int(status["steps"]) if "steps" in status else None,
            created=str(manifest.get("created", "")),
            group=settings.get("run.group"),
            settings={key: value for key, value in settings.items() if not is_under(key, _PLACES)},
            best_loss=scanning.lowest(folder.metrics_file, loss, after_step=first_step),
            first_step=first_step,
            step_tokens=int(settings["train.seq_len"]) * int(settings["train.global_batch"]),
            phases=[Phase.of(entry) for entry in manifest.get("phases", ())],
            recipe=str(config.source.name),
            overridden=[line.lstrip("+~").partition("=")[0] for line in config.source.overrides],
            operational=list(map(str, manifest.get("operational", ()))),
        )


def _state(folder: RunFolder, config: Config) -> tuple[str, str]:
    state, message = str(folder.state()), str(folder.status().get("message", ""))
    stages = config.tree["run"]["stages"]
    if folder.has_done(stages):
        return "done", message
    with contextlib.suppress(Failed):  # A scheduler that doesn't answer.
        state = scheduled.state_of(folder)
    message = str(folder.status().get("message", ""))
    if state == "done":
        left = [s for s in stages if s != "prepare" and s not in folder.status().get("stages", ())]
        message = f"Still to do: {', '.join(left)}. {message}".strip()
        return "running" if folder.is_held() else "stopped", message
    return state, message


def runs_in(root: Path) -> list[Path]:
    """The run folders at or under `root`, damaged ones too, or the trials of a sweep's folder."""
    return _trials_of(root) or list(_runs_under(root, _DEPTH))


def _runs_under(root: Path, depth: int) -> Iterator[Path]:
    marks = ("manifest.json", "config.yaml", "status.json", "metrics.jsonl", ".lease")
    if sum(os.path.lexists(root / name) for name in marks) > 1:
        yield root
    elif depth:
        with contextlib.suppress(OSError):
            for path in sorted(root.iterdir()):
                is_alias = path.is_symlink() and (root / "chain.json").exists()
                if path.is_dir() and not path.name.startswith(".") and not is_alias:
                    yield from _runs_under(path, depth - 1)


def _trials_of(sweep: Path) -> list[Path]:
    """They lie in the sweep's folder or beside it."""
    try:
        names = [Path(run).name for run in json.loads((sweep / "sweep.json").read_bytes())["runs"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    places = ([home / name for home in (sweep, sweep.parent)] for name in names)
    return [found for paths in places if (found := next(filter(Path.exists, paths), None))]
