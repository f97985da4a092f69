"""What listings and reports need of a run folder, whatever shape it is in."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.config.identity import OPERATIONAL_SLOTS
from treadle.config.keys import flatten, is_under
from treadle.config.resolved import Config
from treadle.errors import Failed, Refused, TreadleError
from treadle.store import scheduled
from treadle.store.folder import RunFolder

_PLACES = ("run.dir", "run.root", "run.cache", "run.name", "run.group", "launcher.env")
"""Keys that say where a run is, and not what it is."""
_DEPTH = 4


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
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    texts: list[dict[str, Any]] = field(default_factory=list)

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
        curves: dict[str, list[tuple[int, float]]] = {}
        rows = folder.metrics()
        for row in rows:
            for name, value in row.items():
                if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                    curves.setdefault(name, []).append((row["step"], value))
        state, message = _state(folder, config)
        settings = flatten(config.tree)
        return cls(
            path=folder.path,
            state=state,
            message=message,
            step=max(int(status.get("step", 0)), rows[-1]["step"] if rows else 0),
            steps=int(status["steps"]) if "steps" in status else None,
            created=str(manifest.get("created", "")),
            group=settings.get("run.group"),
            settings={key: value for key, value in settings.items() if not is_under(key, _PLACES)},
            curves=curves,
            texts=folder.texts(),
        )

    @property
    def best_loss(self) -> float | None:
        """The lowest validation loss, or without validation the lowest training loss."""
        curve = self.curves.get("val/loss") or self.curves.get("train/loss") or []
        return min((value for _, value in curve), default=None)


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
                if path.is_dir() and not path.name.startswith("."):
                    yield from _runs_under(path, depth - 1)


def _trials_of(sweep: Path) -> list[Path]:
    """They lie in the sweep's folder or beside it."""
    try:
        names = [Path(run).name for run in json.loads((sweep / "sweep.json").read_bytes())["runs"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    places = ([home / name for home in (sweep, sweep.parent)] for name in names)
    return [found for paths in places if (found := next(filter(Path.exists, paths), None))]


def differing_keys(runs: Sequence[Summary]) -> list[str]:
    """The keys that tell runs apart. One that only some components have must differ among those."""
    known = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in known for key in settings)

    def differs(key: str) -> bool:
        values = [json.dumps(s[key], default=str) for s in known if key in s]
        is_callback = key.startswith("callbacks.") and key.count(".") == 1
        return len(set(values)) > 1 or (is_callback and len(values) < len(known))

    # What can change results comes first, as a listing may have room for only a few.
    return sorted(filter(differs, keys), key=lambda key: key.split(".")[0] in OPERATIONAL_SLOTS)
