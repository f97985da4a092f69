"""The limits and environment variables that a rank sets before it imports torch."""

import contextlib
import os
import resource
import socket
import tempfile
from pathlib import Path

from treadle.ranks import flight_recorder
from treadle.store.folder import RunFolder

_COMPILED = "TORCHINDUCTOR_CACHE_DIR"


def set_up_process(folder: RunFolder, cache: Path) -> None:
    """Calling it again changes nothing."""
    _allow_many_files()
    flight_recorder.switch_on(folder.logs)
    _place_compiled_code(cache / "compiled")
    # Huge pages for large tensors on the host, which are otherwise slow to touch the first time.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # The newer name, which the older would hide.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def _allow_many_files() -> None:
    """A rank has two or three sockets for each other rank, and a shell allows 1,024 in all."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _place_compiled_code(folder: Path) -> None:
    """Nodes that compile into one folder of a network file system trip over each other's files."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if per_node < ranks or "SLURM_JOB_ID" in os.environ:  # Other jobs share the cache too.
        folder /= f"node-{int(os.environ.get('RANK', 0)) // per_node}-{socket.gethostname()}"
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
    if _COMPILED not in os.environ or _is_torchs_default(Path(os.environ[_COMPILED])):
        os.environ[_COMPILED] = str(folder)


def _is_torchs_default(folder: Path) -> bool:
    """Importing torch's compiler exports its default, which a rank may then inherit."""
    temporary = (Path(tempfile.gettempdir()), Path("/tmp"))  # A job's may not be its launcher's.
    return folder.name.startswith("torchinductor_") and folder.parent in temporary
