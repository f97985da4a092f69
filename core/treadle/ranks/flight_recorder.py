"""torch's record of the collectives that this rank has given to NCCL.

A call to NCCL returns at once, and the rank blocks later, wherever it next needs a result from the
GPU. So a stack doesn't show that a rank is waiting for the others, but this record does.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

_PREFIX = "nccl-trace-"


def switch_on(logs: Path) -> None:
    """Before NCCL starts. If its own timeout strikes, it then leaves the record in `logs` too."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    os.environ.setdefault("TORCH_FR_DUMP_TEMP_FILE", str(logs / _PREFIX))
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "1")


def unfinished() -> dict[str, int]:
    """The groups with a collective under way, each with the number of the last that finished."""
    return {
        name: int(group["last_completed_collective"])
        for name, group in _groups().items()
        if int(group["last_completed_collective"]) < int(group["last_enqueued_collective"])
    }


def save(logs: Path, rank: int) -> None:
    """In the format that `torchfrtrace` reads."""
    if _groups():
        record = _binding("_dump_nccl_trace")(includeStackTraces=False)
        (logs / f"{_PREFIX}{rank}").write_bytes(record)


def _groups() -> dict[str, dict[str, str]]:
    dump = _binding("_dump_nccl_trace_json")
    return json.loads(dump(includeCollectives=False)).get("pg_status", {}) if dump else {}


def _binding(name: str) -> Any:
    """None until torch is imported, and if it was built without NCCL."""
    return getattr(sys.modules.get("torch._C._distributed_c10d"), name, None)
