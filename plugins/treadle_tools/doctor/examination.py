"""One run of `treadle doctor`: probe the ranks, and on a known failure try its remedies."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from treadle.console import log
from treadle.files import write_json
from treadle_tools.doctor import diagnoses
from treadle_tools.doctor.diagnoses import Diagnosis
from treadle_tools.doctor.report import problems

Start: TypeAlias = Callable[[Sequence[str], Mapping[str, str]], int]

_MOST_ATTEMPTS = 6


@dataclass(kw_only=True)
class Examination:
    """What `Launcher.examine` is given. It calls `run`, or else `elsewhere` and then `collect`."""

    folder: Path
    """Scratch space under `run.root`, which all nodes must see."""
    cache: Path
    environment: Mapping[str, str]
    seconds: float
    """How long a collective may take."""
    report: dict[str, Any] = field(default_factory=dict)
    """Empty in a process that ran no probes."""

    @property
    def status(self) -> int:
        return 0 if self.report.get("healthy") else 1

    def run(self, start: Start) -> int:
        """`start(command, environment)` runs every rank, as for `train`, and gives the status."""
        attempts: list[dict[str, Any]] = []
        ranks: list[dict[str, Any]] = []
        queue: list[dict[str, str]] = [{}]
        while queue and len(attempts) < _MOST_ATTEMPTS:
            settings = queue.pop(0)
            shown = f" with {_shown(settings)}" if settings else ""
            log.info(f"Trying collectives{shown}.")
            status, probed, text = self._attempt(start, settings)
            if status >= 128:
                return status
            ranks = probed if len(probed) >= len(ranks) else ranks
            found = diagnoses.diagnose(text) if status else None
            attempts.append(
                {
                    "environment": settings,
                    "passed": not status,
                    "diagnosis": asdict(found) if found else None,
                    "log": "\n".join(text.strip().splitlines()[-20:]) if status else "",
                }
            )
            if not status:
                break
            # Remedies add up only when one has uncovered another fault.
            earlier = {a["diagnosis"]["name"] for a in attempts[:-1] if a["diagnosis"]}
            if found and found.name not in earlier:
                queue[:0] = [settings | remedy for remedy in _remedies(found, ranks)]
        self.report = {"format": 1, "folder": str(self.folder.parent), "cache": str(self.cache)}
        self.report |= {"ranks": ranks, "attempts": attempts, "problems": problems(ranks)}
        self.report["healthy"] = attempts[0]["passed"] and not self.report["problems"]
        return self.status

    def elsewhere(self, overrides: Sequence[str]) -> tuple[Path, list[str]]:
        """A new folder, and a command for each node of an allocation that reports into it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="doctor-", dir=self.folder))
        options = [f"--timeout={self.seconds}", f"--into={folder}", f"--cache={self.cache}"]
        return folder, [sys.executable, "-P", "-m", "treadle", "doctor", *options, *overrides]

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / "report.json", self.report)

    def collect(self, folder: Path) -> bool:
        """Take the report that `elsewhere`'s command left, and say whether there was one."""
        if not (folder / "report.json").exists():
            return False
        self.report = json.loads((folder / "report.json").read_bytes())
        self.report["folder"] = str(self.folder.parent)
        shutil.rmtree(folder, ignore_errors=True)
        return True

    def _attempt(
        self, start: Start, settings: Mapping[str, str]
    ) -> tuple[int, list[dict[str, Any]], str]:
        """The status, what each rank found, and all that they logged."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as name:
            command = [
                sys.executable,
                "-P",
                "-m",
                "treadle_tools.doctor.probe",
                name,
                str(self.seconds),
            ]
            given = {**os.environ, **self.environment, "NCCL_DEBUG_FILE": ""}
            logging = diagnoses.logging_environment(Path(name), given)
            status = start(command, {**self.environment, **logging, **settings})
            ranks = []
            for file in Path(name).glob("rank-*.json"):
                with contextlib.suppress(ValueError):
                    ranks.append(json.loads(file.read_bytes()))
            ranks.sort(key=lambda rank: rank["rank"])
            return status, ranks, diagnoses.read_logs(Path(name), {})


def _remedies(found: Diagnosis, ranks: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, str]]:
    if found.remedy:
        yield dict(found.remedy)
    if not ranks:
        return
    one_host, gpus = len({rank["host"] for rank in ranks}) == 1, bool(ranks[0]["gpus"])
    if found.name == "timeout" and gpus:
        yield {"NCCL_P2P_DISABLE": "1"}
        if not one_host:
            yield {"NCCL_IB_DISABLE": "1"}
    if found.name in ("interface", "timeout"):
        for name, is_loopback in ranks[0]["interfaces"].items():
            everywhere = all(name in rank["interfaces"] for rank in ranks)
            if everywhere and is_loopback == one_host and not name.startswith(("docker", "veth")):
                yield {"GLOO_SOCKET_IFNAME": name} | ({"NCCL_SOCKET_IFNAME": name} if gpus else {})


def _shown(settings: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
