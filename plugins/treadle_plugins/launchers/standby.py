"""Starts the ranks' processes early, so that they import while the launcher checks and prepares."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from treadle import Job, Supervisor

_DEVICES = Path("/dev")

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
        dismiss(command)


def likely_gpus() -> int:
    """How many GPUs torch will see, without the seconds that it takes to import.

    A wrong guess only wastes the early start: ranks of another world size are never released.
    """
    present = len(list(_DEVICES.glob("nvidia[0-9]*")))
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, sum(name not in ("", "-1") for name in listed.split(",")))


def dismiss(command: Sequence[str]) -> None:
    """Kill the processes that still wait to run `command`."""
    for key in [key for key in _waiting if key[0] == tuple(command)]:
        process, _ = _waiting.pop(key)
        process.kill()
        process.communicate()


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
