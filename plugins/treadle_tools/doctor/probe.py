"""One rank of `treadle doctor`: `python -m treadle_tools.doctor.probe FOLDER SECONDS`.

It describes its machine, tries real collectives, and leaves rank-N.json and rank-N.log in FOLDER.
"""

import datetime
import faulthandler
import ipaddress
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from treadle import parent
from treadle.contracts.hardware import Hardware, host_memory
from treadle.files import write_json
from treadle.ranks import signals
from treadle.stage import leave

_BYTES = {"cuda": 2**28, "cpu": 2**23}
_REPEATS = 5


def main(folder: Path, seconds: float) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signals.unblock()
    parent.die_with_supervisor()
    rank = int(os.environ["RANK"])
    log = os.open(folder / f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(600 + 4 * seconds, exit=True)  # A driver can hang, too.
    try:
        import torch

        found = {"rank": rank, "size": int(os.environ["WORLD_SIZE"]), **_machine()}
        write_json(folder / f"rank-{rank}.json", found)
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        found["collectives"] = _collectives(rank, found["size"], device, seconds)
        write_json(folder / f"rank-{rank}.json", found)
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _machine() -> dict[str, Any]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    versions = {name: version(name) for name in ("treadle", "lightning")}
    versions |= {"torch": str(torch.__version__), "python": platform.python_version()}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    if gpus:
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    if driver := _driver():
        versions["driver"] = driver
    shared = Path("/dev/shm")
    return {
        "host": socket.gethostname(),
        "versions": versions,
        "gpus": [{"name": gpu.name, "bytes": gpu.total_memory} for gpu in gpus],
        "cpus": Hardware.host_cores(),
        "memory_bytes": host_memory(),
        "shm_free_bytes": shutil.disk_usage(shared).free if shared.is_dir() else None,
        "compiler": shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang"),
        "interfaces": _interfaces(),
    }


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip().partition("\n")[0]


def _interfaces() -> dict[str, bool]:
    """Those that are up and have an IPv4 address, fastest first, and whether each is loopback."""
    states, found = psutil.net_if_stats(), {}
    for name, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if each.family == socket.AF_INET and name in states and states[name].isup:
                found[name] = ipaddress.ip_address(each.address).is_loopback
    return dict(sorted(found.items(), key=lambda item: -states[item[0]].speed))


def _collectives(rank: int, size: int, device: Any, seconds: float) -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    from treadle.ranks.rendezvous import open_store

    # Waits for slow starters, and only then starts the short clock.
    store = open_store(rank, size, long := datetime.timedelta(seconds=max(120, 4 * seconds)))
    store.set(f"here {rank}", "")
    store.wait([f"here {other}" for other in range(size)], long)
    faulthandler.dump_traceback_later(seconds, exit=True)  # It works while the GIL is held.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=long)
    dist.all_reduce(torch.ones(1))  # Training also talks on the host.

    each = _BYTES[device.type] // 4 // size
    whole = torch.full((size * each,), rank + 1.0, device=device)
    part = torch.full((each,), rank + 1.0, device=device)
    total, rows = size * (size + 1) / 2, whole.view(size, each)

    def gather() -> None:
        if device.type == "cuda":
            dist.all_gather_into_tensor(whole, part)
        else:
            dist.all_gather(list(rows), part)

    def measure(collective: Callable[[], object], right: Callable[[], Any], passes: int) -> Any:
        collective()
        if not right().all():
            raise RuntimeError("A collective gave wrong values.")
        began = time.perf_counter()
        for _ in range(_REPEATS):
            collective()
        whole[0].item()
        taken = (time.perf_counter() - began) / _REPEATS
        faulthandler.dump_traceback_later(seconds, exit=True)
        # The bus bandwidth, as nccl-tests defines it. One rank sends nothing.
        rate = passes * (size - 1) / size * whole.nbytes / taken / 1e9 if size > 1 else None
        return {"bytes": whole.nbytes, "seconds": taken, "bus_gb_per_s": rate}

    numbers = torch.arange(1, size + 1, device=device)[:, None]
    found = {"all_reduce": measure(lambda: dist.all_reduce(whole), lambda: whole == total, 2)}
    found["all_gather"] = measure(gather, lambda: rows == numbers, 1)
    if device.type == "cuda":
        found["reduce_scatter"] = measure(
            lambda: dist.reduce_scatter_tensor(part, whole), lambda: part == size * (rank + 1), 1
        )
    dist.all_reduce(torch.ones(1))
    faulthandler.cancel_dump_traceback_later()
    return found


if __name__ == "__main__":
    leave(main(Path(sys.argv[1]), float(sys.argv[2])))
