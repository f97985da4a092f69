"""A rank's process that was started early, to import while its launcher checks and prepares."""

import contextlib
import json
import os
import select
import sys
from pathlib import Path

from treadle.store.folder import RunFolder
from treadle_tools.starting.imports import import_compiler_while, import_for_training
from treadle_tools.starting.variables import set_up_process


def stand_by_if_asked(folder: RunFolder) -> None:
    """See `treadle.stage`. Until it is released, this touches neither the run nor a GPU."""
    if (cache := os.environ.pop("TREADLE_STANDBY", None)) is None:
        return
    set_up_process(folder, Path(cache))
    with contextlib.suppress(Exception):  # The rank imports them again, and then says why it can't.
        import_for_training()
        if "triton" in sys.modules:  # Without it, a run is unlikely to compile.
            import_compiler_while(lambda: not select.select([sys.stdin], [], [], 0)[0])
    if not (release := sys.stdin.readline()):
        sys.exit(0)
    os.environ.update(json.loads(release))
