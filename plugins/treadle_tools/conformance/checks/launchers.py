"""Checks of a launcher. It launches from a process of its own, as it may handle signals."""

import json
import os
import sys
import time
from pathlib import Path

from treadle.config.resolved import Config
from treadle.console import show_messages
from treadle.job.job import Job
from treadle.store.folder import RunFolder
from treadle_tools.conformance.bench import SECONDS, Bench, on_cpu, partners
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.ranks import spawn
from treadle_tools.conformance.report import Fault, Skip

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TREADLE_RENDEZVOUS")
_NOTE_AND_FAIL = """
import json, os, sys, time
names = sys.argv[2:]
with open(sys.argv[1], "a") as file:
    file.write(json.dumps({name: os.environ.get(name) for name in names}) + "\\n")
for _ in range(200):
    if len(open(sys.argv[1]).readlines()) < 2:
        time.sleep(0.05)
sys.exit(int(os.environ.get("RANK") == "1"))
"""


class _Watched(Job):
    """Its ranks only note their environment, and the second then fails."""

    def command(self, stage: str) -> list[str]:
        if stage != "train":
            return super().command(stage)
        names = [*_RANK_VARIABLES, "MASTER_ADDR", "MASTER_PORT", "TREADLE_TRIAL"]
        return [sys.executable, "-c", _NOTE_AND_FAIL, f"{self.folder.path}.ranks", *names]


def starts_nothing_in_a_dry_run(bench: Bench) -> None:
    folder, status, output = _launched(bench, "dry")
    if status:
        raise Fault(f"it returned {status}:\n{output}")
    if folder.metrics() or Path(f"{folder.path}.ranks").exists():
        raise Fault("it started ranks although `job.dry_run` was set.")


def gives_ranks_their_environment(bench: Bench) -> None:
    ranks = _watched(bench)
    wanted = {"WORLD_SIZE": ["2", "2"], "LOCAL_WORLD_SIZE": ["2", "2"], "RANK": ["0", "1"]}
    for name, values in (wanted | {"LOCAL_RANK": ["0", "1"]}).items():
        if (got := sorted(str(rank[name]) for rank in ranks)) != values:
            raise Fault(f"with launcher.devices=2, its ranks had {name} = {got}, not {values}.")
    if not all(rank["TREADLE_TRIAL"] for rank in ranks):
        raise Fault("it doesn't pass `job.environment()` on to the ranks.")
    places = {(r["TREADLE_RENDEZVOUS"] or (r["MASTER_ADDR"] and r["MASTER_PORT"])) for r in ranks}
    if len(places) != 1 or not all(places):
        raise Fault("ranks need one TREADLE_RENDEZVOUS, or one MASTER_ADDR and MASTER_PORT.")


def reports_a_failed_rank(bench: Bench) -> None:
    _watched(bench)
    if (bench.folder / "watched.status").read_text() == "0":
        raise Fault("rank 1 exited with status 1, but `launch` returned 0.")


def trains(bench: Bench) -> None:
    folder, status, output = _launched(bench, "real")
    if status or folder.state() != "done":
        raise Fault(f"it returned {status}, and the run's state is '{folder.state()}':\n{output}")
    with bench.without("launcher."):
        reference = bench.train("reference", "launcher.devices=1", recipe=partners(True))
    runs.require_match(bench, reference, folder, "The launcher changed the run's results.")


def _watched(bench: Bench) -> list[dict[str, str | None]]:
    notes = bench.folder / "watched.ranks"
    if not (bench.folder / "watched.status").exists():
        overrides = ("launcher.devices=2", "strategy=ddp", "+launcher.env.TREADLE_TRIAL=yes")
        _launched(bench, "watched", *overrides)
    if not notes.exists():
        raise Skip("it didn't run `job.command('train')`.")
    return [json.loads(line) for line in notes.read_text().splitlines()]


def _launched(bench: Bench, name: str, *overrides: str) -> tuple[RunFolder, int, str]:
    if bench.plan.launcher.submits and name != "dry" and not bench.given:
        raise Skip("it submits jobs. To let it, give a Trial or overrides that say where.")
    job, log = bench.job(*overrides, name=name), bench.folder / f"{name}.log"
    job.check()
    [status] = spawn(_launch, 1, job.config, name, output=log, timeout=SECONDS)
    (bench.folder / f"{name}.status").write_text(str(status))
    return job.folder, status, log.read_text(errors="replace")[-2000:]


def _launch(config: Config, name: str) -> int:
    show_messages()
    for variable in _RANK_VARIABLES:
        del os.environ[variable]
    job = on_cpu(config, Job if name == "real" else _Watched, dry_run=name == "dry")
    status = job.plan.launcher.launch(job)
    waits = job.plan.launcher.submits and not job.dry_run and not status
    while waits and (state := job.plan.launcher.state(job.folder)):
        if state == "failed":
            return 1
        time.sleep(1)
    return status


CHECKS = (
    runs.passes_preflight,
    starts_nothing_in_a_dry_run,
    gives_ranks_their_environment,
    reports_a_failed_rank,
    trains,
)
