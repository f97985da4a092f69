"""The jobs that were last submitted for a run, kept in its folder as slurm/jobs.json."""

import json
from collections.abc import Sequence
from pathlib import Path

from treadle import Refused, RunFolder, write_json
from treadle_plugins.launchers.slurm import commands
from treadle_plugins.launchers.slurm.commands import Listing
from treadle_plugins.launchers.slurm.scripts import Script

FORMAT = 1


class Submission:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._file = folder, folder.path / "slurm" / "jobs.json"
        self.jobs: list[dict[str, str]] = []
        """The `stage`, `id` and `name` of each, in order."""
        try:
            stored = json.loads(self._file.read_bytes())
            if stored["format"] > FORMAT:
                raise Refused(f"{self._file} was written by a newer Treadle. Upgrade to open it.")
            self.jobs = [
                {"stage": str(job["stage"]), "id": str(int(job["id"])), "name": str(job["name"])}
                for job in stored["jobs"]
            ]
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (ValueError, TypeError, KeyError) as error:
            raise Refused(f"{self._file} is damaged ({error!r}). Delete it.") from None

    def listings(self) -> list[Listing]:
        if not commands.is_installed():
            return []
        return commands.listings({job["id"]: job["name"] for job in self.jobs})

    def state(self) -> str | None:
        if not (self.jobs and commands.is_installed()):
            return None
        listings = self.listings()  # Before the folder is read, which is then at least as new.
        if active := [listing for listing in listings if listing.is_active]:
            return "queued" if all(each.state == "PENDING" for each in active) else "running"
        state, done = self._folder.state(), self._folder.status().get("stages", [])
        if self._folder.prepared() is not None:
            done = [*done, "shards", "prepare"]
        if state == "running" or all(job["stage"] in done for job in self.jobs):
            return None
        gave_up = any(each.state not in ("CANCELLED", "COMPLETED") for each in listings)
        return None if state == "stopped" and not gave_up else "failed"

    def active(self) -> list[str]:
        """The ids of the jobs that are queued or running, in order."""
        ids = {listing.id for listing in self.listings() if listing.is_active}
        return [job["id"] for job in self.jobs if job["id"] in ids]

    def submit(self, scripts: Sequence[tuple[Script, Path]], after: Sequence[str] = ()) -> None:
        """Each after the one before it, and the first after the jobs `after`.

        If one is refused, none stays.
        """
        self.jobs = []
        try:
            for script, path in scripts:
                number = commands.submit(path, script.options, after)
                after = [number]
                name = str(script.options["job-name"])
                self.jobs.append({"stage": script.name, "id": number, "name": name})
                write_json(self._file, {"format": FORMAT, "jobs": self.jobs})
        except BaseException:
            commands.cancel([job["id"] for job in reversed(self.jobs)])
            raise

    def cancel(self) -> bool:
        active = self.active()
        commands.cancel(active[::-1])
        if active and self._folder.state() in ("created", "stopped", "failed"):
            self._folder.update_status(state="stopped", message="Cancelled.")
        return bool(active)
