"""Makes several copies of one command act as one, through a folder that they share.

Copy 0 leads: it calls the roll, does all that needs doing once, and orders each start of the ranks.
The others only start their ranks when told to. No process group exists in between.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import shutil
import socket
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle import Failed, Job, Refused, TreadleError, holds_secret, write_json
from treadle_plugins.launchers import network
from treadle_plugins.launchers.attempts import Start
from treadle_plugins.launchers.noticeboard import Notice, Watch, names_in, read
from treadle_plugins.launchers.platforms import Placement
from treadle_plugins.launchers.processes import Outcome, run_processes

log = logging.getLogger("treadle")

_POLL_SECONDS = 0.2
_TRAINING_LENIENCY = 4.0
"""A stalled file system should not end ranks that are getting on without it."""


@dataclass(frozen=True, kw_only=True)
class Copy:
    place: Placement
    ranks: int
    """How many each copy starts."""
    folder: Path
    cache: Path
    settings: Mapping[str, Any]
    """What all copies must agree on."""
    job: Job | None = None
    """What the ranks train, if they do."""

    def run(self, lead: Callable[[Start], int]) -> int:
        """Call `lead` on copy 0. Every copy returns its status."""
        return _Leader(self).run(lead) if self.place.index == 0 else _Follower(self).run()

    @property
    def board(self) -> Path:
        return self.folder / ".copies"

    def facts(self) -> dict[str, Any]:
        shape = {"copies": self.place.count, "ranks on a node": self.place.per_node * self.ranks}
        where = {"host": socket.gethostname(), "addresses": network.addresses()}
        return {**where, "agreed": {**shape, **self.settings}}

    def start_ranks(self, order: Mapping[str, Any], abandon: Callable[[], bool]) -> Outcome:
        per_node, first = self.place.per_node * self.ranks, self.place.index * self.ranks
        shared = order["environment"] | {
            "WORLD_SIZE": str(self.place.count * self.ranks),
            "LOCAL_WORLD_SIZE": str(per_node),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        if self.job:
            shared = {**self.job.plan.launcher.env, **shared}
        if nodes := order["nodes"]:
            shared |= network.between_nodes({**os.environ, **shared}, *nodes)
        own = [
            shared | {"RANK": str(rank), "LOCAL_RANK": str(rank % per_node)}
            for rank in range(first, first + self.ranks)
        ]
        names_in(self.folder)
        return run_processes([sys.executable, *order["arguments"]], own, self.job, abandon)

    def wait_for(self, arrived: Callable[[], bool], what: Callable[[], str]) -> None:
        began, said = time.monotonic(), False
        while not arrived():
            waited = time.monotonic() - began
            if waited > self.place.patience:
                raise Refused(
                    f"run.dir: {what()} did not appear in {self.folder} within "
                    f"{self.place.patience:g} s. Either the copies don't share that folder (put "
                    "run.root on a shared file system), or their recipes or overrides differ, or "
                    "one started late or never (launcher=external launcher.patience=SECONDS)."
                )
            if waited > 10 and not said:
                said = True
                log.info(f"Waiting for {what()} in {self.folder}, which all must share.")
            time.sleep(_POLL_SECONDS)


class _Leader:
    def __init__(self, copy: Copy) -> None:
        self._copy, self._name = copy, uuid.uuid4().hex
        self._room = copy.board / self._name
        self._others = {i: Watch(self._room / str(i)) for i in range(1, copy.place.count)}
        self._round, self._polled = 0, 0.0
        self._addresses = network.addresses()

    def run(self, lead: Callable[[Start], int]) -> int:
        self._room.mkdir(parents=True)
        end: dict[str, Any] = {"status": 1, "message": "it failed."}
        try:
            with Notice(self._room / "0", cache=str(self._copy.cache)) as self._notice:
                try:
                    self._call_roll()
                    end = {"status": lead(self._start)}
                except TreadleError as error:
                    end = {"status": error.exit_status, "message": str(error)}
                    raise
                except SystemExit as stop:
                    end = {"status": stop.code, "message": "it was stopped."}
                    raise
                finally:
                    self._notice.update(end=end)
                    self._wait_until_others_leave()
        finally:
            shutil.rmtree(self._room, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._copy.board.rmdir()
                self._copy.folder.rmdir()  # Only if a refusal has left it empty.
        return int(end["status"])

    def _call_roll(self) -> None:
        copy = self._copy
        invitation, token = copy.board / "leader", copy.cache / f".copies-{self._name}"

        def missing() -> list[int]:
            names_in(self._room)
            return [i for i, watch in self._others.items() if "agreed" not in watch.look()]

        copy.cache.mkdir(parents=True, exist_ok=True)
        token.touch()
        write_json(invitation, {"room": self._name})
        try:
            copy.wait_for(lambda: not missing(), lambda: f"copy {_listed(missing())}")
        finally:
            token.unlink(missing_ok=True)
            invitation.unlink(missing_ok=True)
        mine = json.loads(json.dumps(copy.facts()["agreed"]))
        for index, watch in self._others.items():
            theirs, who = watch.notice["agreed"], self._who(index)
            if keys := [key for key in mine | theirs if mine.get(key) != theirs.get(key)]:
                there, here = (side.get(keys[0], "the default") for side in (theirs, mine))
                raise Refused(
                    f"launcher: the copies disagree on {keys[0]}: {there} on {who}, and {here} "
                    "on copy 0. Start all with the same command, on nodes that are alike."
                )
            if not watch.notice["sees_cache"]:
                raise Refused(
                    f"run.cache: {who} doesn't share {copy.cache} with copy 0. Set "
                    "run.cache or TREADLE_CACHE to one folder on a shared file system."
                )

    def _start(self, command: Sequence[str], environment: Mapping[str, str]) -> Outcome:
        self._poll(leniency=1.0)
        self._round += 1
        # An order is a file. Each copy has the secret variables from its own command.
        environment = {k: v for k, v in environment.items() if not holds_secret(k, v)}
        order = {
            "round": self._round,
            "arguments": command[1:],  # Each copy has its own Python.
            "environment": {**self._rendezvous(), **environment},
            "nodes": self._two_nodes(),
        }
        self._notice.update(order=order)

        def one_failed() -> bool:
            if time.monotonic() - self._polled > self._pause:
                self._poll(_TRAINING_LENIENCY)
            if failed := any(outcome.failed for outcome in self._outcomes()):
                self._notice.update(abandon=self._round)
            return failed

        mine = self._copy.start_ranks(order, one_failed)
        if mine.failed:
            self._notice.update(abandon=self._round)
        while len(self._outcomes()) < len(self._others):
            time.sleep(self._pause)
            self._poll(leniency=1.0)
        return Outcome.of_all([mine, *self._outcomes()])

    def _rendezvous(self) -> dict[str, str]:
        place = self._copy.place
        hosts = {watch.notice["host"] for watch in self._others.values()}
        alone = hosts <= {socket.gethostname()} and not self._two_nodes()
        address = place.address or socket.gethostname()
        if alone and not (place.address and place.nodes > 1):
            address = "127.0.0.1"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = place.port or probe.getsockname()[1]
        found = {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        on_loopback = address in ("127.0.0.1", "localhost") and not self._two_nodes()
        if on_loopback and "GLOO_SOCKET_IFNAME" not in os.environ:
            found["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        return found

    def _two_nodes(self) -> tuple[list[str], list[str]] | None:
        """The addresses of this node and of another, if there is another."""
        others = (watch.notice["addresses"] for watch in self._others.values())
        return next(((self._addresses, each) for each in others if each != self._addresses), None)

    @property
    def _pause(self) -> float:
        return max(_POLL_SECONDS, len(self._others) / 100)

    def _poll(self, leniency: float) -> None:
        self._polled = time.monotonic()
        for index, watch in self._others.items():
            if watch.look().get("left") or watch.is_dead(leniency):
                raise Failed(f"{self._who(index)} has died, or lost the shared file system.")

    def _outcomes(self) -> list[Outcome]:
        notices = (watch.notice for watch in self._others.values())
        return [Outcome(**n["outcome"]) for n in notices if n.get("round") == self._round]

    def _wait_until_others_leave(self) -> None:
        """Give the others time to read the end before their folder goes."""
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and any(
            watch.look() and not (watch.notice.get("left") or watch.is_dead())
            for watch in self._others.values()
        ):
            time.sleep(_POLL_SECONDS / 2)

    def _who(self, index: int) -> str:
        return f"copy {index} ({self._others[index].notice['host']})"


class _Follower:
    def __init__(self, copy: Copy) -> None:
        self._copy, self._looked = copy, 0.0

    def run(self) -> int:
        self._copy.wait_for(self._join, lambda: "copy 0")
        with self._notice:
            return self._serve()

    def _invitation(self) -> str | None:
        for folder in (self._copy.folder.parent, self._copy.folder, self._copy.board):
            names_in(folder)
        return read(self._copy.board / "leader").get("room")

    def _join(self) -> bool:
        if (name := self._invitation()) is None:
            return False
        self._room = self._copy.board / name
        self._leader = Watch(self._room / "0")
        # Only a leader that is seen to be alive: the invitation may be from an earlier job.
        before = self._leader.look()
        for _ in range(10):
            if self._leader.look() != before:
                break
            time.sleep(_POLL_SECONDS)
        else:
            return False
        if "end" in self._leader.notice:
            return False
        try:
            self._notice = Notice(self._room / str(self._copy.place.index))
        except OSError:
            return False
        return True

    def _serve(self) -> int:
        self._notice.update(**self._copy.facts(), sees_cache=self._sees_cache())
        done = 0
        while "end" not in (notice := self._leader.look()):
            if self._leader.is_dead():
                doing = "the ranks ran" if done else "it was preparing the run"
                raise Failed(
                    f"Copy 0 died, or lost the shared file system, while {doing}. Its log may "
                    "say why. The same command goes on from where it stopped."
                )
            if (order := notice.get("order")) and order["round"] > done:
                done = order["round"]
                outcome = self._copy.start_ranks(order, self._is_abandoned)
                self._notice.update(round=done, outcome=dataclasses.asdict(outcome))
            time.sleep(_POLL_SECONDS)
        if message := notice["end"].get("message"):
            log.error(f"copy 0: {message.splitlines()[0]}")
        return int(notice["end"]["status"])

    def _is_abandoned(self) -> bool:
        if time.monotonic() - self._looked > 1:
            self._looked = time.monotonic()
            self._leader.look()
        notice = self._leader.notice
        over = "end" in notice or notice.get("abandon") == notice["order"]["round"]
        return over or self._leader.is_dead(_TRAINING_LENIENCY)

    def _sees_cache(self) -> bool:
        cache = Path(self._leader.notice["cache"])
        for _ in range(15):
            if f".copies-{self._room.name}" in names_in(cache):
                return True
            time.sleep(_POLL_SECONDS)
        return False


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers[:8])) + (", …" if len(numbers) > 8 else "")
