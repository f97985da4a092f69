"""One process of one stage: `python -m treadle.stage STAGE RUN [I/N]`.

`prepare` does the whole stage, or with I/N only that share of the data. `train` is one rank. It
reads RANK, LOCAL_RANK, WORLD_SIZE and LOCAL_WORLD_SIZE, and meets the others through the file
TREADLE_RENDEZVOUS or else at MASTER_ADDR and MASTER_PORT. Any other stage is one process.

A rank that is started with TREADLE_STANDBY, set to the run's cache folder, only imports. It then
waits for a line on its input: a JSON object of variables to add. The run needn't exist until then.
"""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from treadle import parent
from treadle.ranks import signals


def main(arguments: Sequence[str]) -> int:
    stage, path, *shard = arguments
    if stage == "train":
        signals.install()  # Before the slow imports, during which SIGUSR1 would be fatal.
    with contextlib.nullcontext() if stage == "train" else signals.interrupting():
        signals.unblock()
        parent.die_with_supervisor()
        return _run(stage, path, *shard)


def _run(stage: str, path: str, *shard: str) -> int:
    from treadle.console import log, show_messages
    from treadle.errors import TreadleError
    from treadle.store.folder import RunFolder

    show_messages()
    folder = RunFolder(Path(path).absolute())
    try:
        if stage == "train":
            from treadle.job.rank import run_rank

            return run_rank(folder)
        from treadle.job.stages import run_stage

        run_stage(stage, folder, *shard)
    except TreadleError as error:
        log.error(str(error))
        return error.exit_status
    return 0


def leave(status: int) -> None:
    """Exit without tearing down process groups, which hangs when a peer is gone."""
    import atexit

    if status == 0:
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    leave(main(sys.argv[1:]))
