"""A run as its launcher sees it: the steps between a config and the ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from treadle import tools
from treadle.config import secrets
from treadle.config.resolved import Config
from treadle.console import log
from treadle.contracts.dataset import Workspace
from treadle.contracts.hardware import Hardware
from treadle.errors import Refused
from treadle.files import write_json, write_text
from treadle.plan.inherited import Ready
from treadle.plan.plan import Plan
from treadle.store import errors, lease
from treadle.store.folder import REPAIR, RunFolder


class Job:
    """A launcher calls `prepare`, then inside `hold` it calls `record` and starts `command`s.

    A launcher that only submits calls `record` alone; the stages then do the rest themselves.
    """

    def __init__(
        self, config: Config, *, hardware: Hardware | None = None, dry_run: bool = False
    ) -> None:
        self.config = config
        self.plan = Plan.of(config, assumed_hardware=hardware)
        self.folder = RunFolder(config.dir)
        self.began_earlier = False
        """Whether an older Treadle read this run's inputs. The run then goes on as it began."""
        with contextlib.suppress(Refused):  # A damaged folder, which `check` repairs or refuses.
            self._go_on_as_it_began()
        self.dry_run = dry_run
        """Whether to stop short of starting or submitting anything."""
        self.fingerprints: dict[str, str] = {}
        self._reported: set[tuple[str, str]] = set()
        self._lease: lease.Lease | None = None
        self._log_sizes: dict[Path, int] = {}
        self._is_to_recover = not dry_run

    def _go_on_as_it_began(self) -> None:
        if not self.began_earlier and tools.manifest.began_earlier(self.folder, self.plan):
            self.plan = self.plan.replace(
                codec=self.plan.tokenizer.load(self.folder.tokenizer),
                model=self.plan.model.load(self.folder.path / "model"),
            )
            self.began_earlier = True

    @property
    def is_main(self) -> bool:
        """False in all but the first of several copies of one command."""
        return not self.plan.launcher.replica()

    @property
    def is_replaced(self) -> bool:
        """Whether another process has taken the run from `hold`, so that nothing may be written."""
        return self._lease is not None and self._lease.is_replaced()

    def check(self, slots: Sequence[str] | None = None) -> None:
        """Print new warnings, and refuse on errors. `slots` limits it to those components.

        The first whole check also repairs the run folder, and fetches the run from its remote.
        """
        if slots is None:
            if self._is_to_recover and not self._lease:
                tools.recovery.recover(self.config)
                self._go_on_as_it_began()
            self._is_to_recover = False
            self.check_folder()
        findings = tools.preflight.findings(self.plan, slots)
        if self.dry_run:  # It fills no disk, and is often tried far from the cluster's.
            findings = [
                dataclasses.replace(each, level="warning") if each.key == "run.root" else each
                for each in findings
            ]
        # The fix tells when an exact finding only repeats an estimated one.
        for finding in findings:
            known = (finding.key, finding.fix or finding.message)
            if finding.level != "error" and known not in self._reported:
                (log.warning if finding.level == "warning" else log.info)(str(finding))
        self._reported.update((each.key, each.fix or each.message) for each in findings)
        if found := [str(finding) for finding in findings if finding.level == "error"]:
            raise Refused("\n".join(found))

    def prepare_data(self, shard: tuple[int, int] | None = None) -> None:
        """Fit the tokenizer and encode the data, or share I of N of it, into the cache."""
        from treadle.data import prepare_data

        workspace = Workspace(cache=self.config.cache, workers=Hardware.host_cores(), shard=shard)
        plan, kept, began_on = self.plan, None, None
        if self.began_earlier:
            kept, began_on = plan.codec, self.folder.manifest()["fingerprints"].get("data")
        tokenizer = Ready(plan.inherited_codec) if plan.inherited_codec else plan.tokenizer
        codec, prepared = prepare_data(plan.data, tokenizer, workspace, kept, began_on)
        self.plan = self.plan.replace(codec=codec, prepared=prepared)
        for note in prepared.notes:
            log.info(note)

    def prepare(self) -> None:
        """Get the data and the starting weights into the cache, and check again."""
        self.prepare_data()
        assert self.plan.codec is not None and self.plan.prepared is not None
        self.fingerprints = {
            "tokenizer": self.plan.codec.fingerprint(),
            "data": self.plan.prepared.fingerprint,
        }
        if weights := self.plan.model.prepare(self.plan.codec):
            self.fingerprints["weights"] = weights
        self.fingerprints |= self.plan.prepare_frozen()
        self.check()

    def remaining_stages(self) -> list[str]:
        """Those of `run.stages` after `prepare` that aren't done yet."""
        done = self.folder.status().get("stages", [])
        training = ["train"] if "train" in self.config.run.stages else []
        return [stage for stage in (*training, *self.plan.stages) if stage not in done]

    def refuse_if_running(self) -> None:
        """Refuse if the run has a live writer, or another kind of launcher has queued it."""
        tools.scheduled.refuse_if_elsewhere(self.folder, self.config)
        lease.refuse_if_live(lease.Lease.newest(self.folder.path))

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Be the run folder's only writer, creating it if need be, and mirror it to its remote."""
        with lease.hold(self.folder.path) as self._lease:
            try:
                with tools.recovery.mirrored(self.config, self._lease):
                    yield
            finally:
                self._lease = None

    def record(self) -> None:
        """Write the config, the recipe's files and, once prepared, the data's and the tokenizer."""
        self.check_folder()
        if self._lease:
            self._lease.check()
        self.folder.logs.mkdir(parents=True, exist_ok=True)
        tools.manifest.record(self.folder, self.plan, self.fingerprints)
        self._copy_recipe()
        write_text(self.folder.path / "config.yaml", self.config.to_yaml())
        if self.plan.codec is not None and self.plan.prepared is not None:
            _save_once(self.folder.tokenizer, self.plan.codec.save)
            _save_once(self.folder.path / "model", self.plan.model.save)
            write_json(self.folder.path / "data.json", dataclasses.asdict(self.plan.prepared))
        errors.clear(self.folder)
        self._log_sizes = tools.diagnoses.log_sizes(self.folder.logs)

    def command(self, stage: str) -> list[str]:
        """Runs a stage from the run folder. See `treadle.stage` for what each process expects."""
        return [sys.executable, "-P", "-m", "treadle.stage", stage, str(self.folder.path)]

    def environment(self) -> dict[str, str]:
        """What to add to the environment of `command`."""
        held = {lease.ENVIRONMENT: str(self._lease.number)} if self._lease else {}
        given = self.plan.launcher.env
        logging = tools.diagnoses.logging_environment(self.folder.logs, {**os.environ, **given})
        return {**given, **logging, **held}

    def rank_errors(self) -> list[errors.RankError]:
        """Why ranks failed, the likeliest cause first. Each has a `rank`, `status` and `text`, and
        says if it was a `hang`, only `follows` from another's, or is `final`: no use retrying.
        """
        return errors.rank_errors(self.folder)

    def diagnose(self) -> tools.diagnoses.Diagnosis | None:
        """The known failure, if any, in what the ranks have logged since `record`."""
        texts = [error.text for error in self.rank_errors()]
        logged = tools.diagnoses.read_logs(self.folder.logs, self._log_sizes)
        return tools.diagnoses.diagnose("\n".join([logged, *texts]))

    def mark_failed(self, message: str) -> None:
        """Note a failure in the run's status. Once training is done, only the message changes."""
        if self.folder.exists() and not self.is_replaced:
            with contextlib.suppress(OSError):  # A full disk may be the failure.
                trained = "train" in self.folder.status().get("stages", [])
                self.folder.update_status(state="done" if trained else "failed", message=message)

    def check_folder(self) -> None:
        """Refuse a `run.dir` that holds anything but this run. `check` includes this."""
        path = self.folder.path
        if self.folder.has_lost_manifest():
            if self._is_to_recover:
                return
            raise Refused(f"{path / 'manifest.json'} is missing or damaged. {REPAIR}")
        if not self.folder.exists():
            if path.is_file() or any(
                not entry.name.startswith(".") and entry.name != "logs" for entry in path.glob("*")
            ):
                raise Refused(f"run.dir: {path} exists and is not a run folder. Choose another.")
            return
        stored = self.folder.manifest()
        if lines := tools.manifest.differences(stored, self.config):
            raise Refused(
                f"run.dir: {path} holds a different run:\n  " + "\n  ".join(lines) + "\n"
                "Choose another run.dir. To go on from that run with new settings, use run.parent."
            )
        known = stored.get("fingerprints", {})
        if changed := [key for key, new in self.fingerprints.items() if known.get(key, new) != new]:
            older = ""
            if self.began_earlier and "data" in changed:
                older = (
                    "If the files are the same, the older Treadle that began it read them "
                    "differently: `treadle prepare` with that version restores its tokens. "
                )
            raise Refused(
                f"The {' and the '.join(changed)} changed since the run in {path} began. {older}"
                "Restore what it used, or start a new run with another run.name or run.dir."
            )

    def _copy_recipe(self) -> None:
        origin, copy = self.config.sources_in, self.folder.path / "recipe"
        if origin is None or origin == copy:
            return
        for name in self.config.source.files:
            source, target = Path(origin, name).read_bytes(), copy / name
            text = os.fsencode(secrets.scrub(os.fsdecode(source)))
            if target.exists():
                if target.read_bytes() == text:
                    continue
                log.warning(f"{name} has changed since this run last started.")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(text)


def _save_once(folder: Path, save: Callable[[Path], None]) -> None:
    if not folder.exists():
        unfinished = folder.with_name(f".{folder.name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        save(unfinished)
        unfinished.rename(folder)
