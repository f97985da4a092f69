"""Starts the ranks' processes early, so that they import while the launcher checks and prepares."""

from __future__ import annotations

import contextlib
import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from treadle import Job, Supervisor

_Key: TypeAlias = tuple[tuple[str, ...], str, str]

_waiting: dict[_Key, tuple[subprocess.Popen[bytes], Mapping[str, str]]] = {}
"""Each process, with the environment that it was started in."""


@contextlib.contextmanager
def standing_by(job: Job, environments: Sequence[Mapping[str, str]]) -> Iterator[None]:
    """In here, a process waits for `release` in each environment. Any that is left is killed."""
    command = job.command("train")
    try:
        with Supervisor(lambda: ()).starting() as tie:
            for environment in environments:
                own = {**environment, **tie}
                process = subprocess.Popen(
                    command,
                    env=own | {"TREADLE_STANDBY": str(job.config.cache)},
                    stdin=subprocess.PIPE,
                )
                _waiting[_key(command, own)] = (process, own)
        yield
    finally:
        for environment in environments:
            if left := _waiting.pop(_key(command, environment), None):
                left[0].kill()
                left[0].communicate()


def release(command: Sequence[str], wanted: Mapping[str, str]) -> subprocess.Popen[bytes] | None:
    """The process that waits to be this rank, if any, which now goes on in `wanted`."""
    if (found := _waiting.pop(_key(command, wanted), None)) is None:
        return None
    process, given = found
    assert process.stdin is not None
    news = {name: value for name, value in wanted.items() if given.get(name) != value}
    try:
        with process.stdin:
            process.stdin.write(json.dumps(news).encode() + b"\n")
    except BrokenPipeError:  # It died while it waited.
        process.wait()
        return None
    return process


def _key(command: Sequence[str], environment: Mapping[str, str]) -> _Key:
    return tuple(command), environment["RANK"], environment.get("WORLD_SIZE", "")
