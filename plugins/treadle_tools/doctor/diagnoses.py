"""The common failures of NCCL and Gloo, known by what they log."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

_TAIL_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    name: str
    cause: str
    advice: str
    remedy: Mapping[str, str] = field(default_factory=dict)
    """Environment variables that are known to avoid it."""
    harmless: bool = False
    """Whether the remedy costs so little that a run may adopt it unasked."""
    evidence: str = ""
    """The line that gave it away."""

    def __str__(self) -> str:
        attempt = f"\n  Try: {as_overrides(self.remedy)}" if self.remedy else ""
        return f"Diagnosis: {self.cause}\n  The log says: {self.evidence}\n  {self.advice}{attempt}"


# Causes come before their effects: whatever fails on one rank times out on the others.
_KNOWN = {
    r"nvls\.cc:\d+.*Cuda failure|Failed to bind NVLink SHARP": Diagnosis(
        name="nvls",
        cause="NVLink SHARP (NVLS) is broken on this host, as when Fabric Manager was restarted "
        "without a reset of the GPUs.",
        advice="Ask its administrator to reset the GPUs and restart Fabric Manager, or to reboot.",
        remedy={"NCCL_NVLS_ENABLE": "0"},
        harmless=True,
    ),
    r"Duplicate GPU detected|Multiple Ranks are using the same GPU": Diagnosis(
        name="duplicate-gpu",
        cause="two ranks are on one GPU.",
        advice="Start no more ranks on a node than it has GPUs, and let every rank see all of "
        "them: don't set CUDA_VISIBLE_DEVICES for each rank.",
    ),
    r"Error while creating shared memory segment|failed to extend /dev/shm"
    r"|NCCL WARN Call to posix_fallocate failed|/dev/shm/nccl-.*No space left": Diagnosis(
        name="shared-memory",
        cause="/dev/shm is too small for NCCL.",
        advice="Enlarge it: `docker run --shm-size=16g`, or on Kubernetes an emptyDir with "
        "`medium: Memory` at /dev/shm. Doing without it is slower.",
        remedy={"NCCL_SHM_DISABLE": "1"},
    ),
    r"Call to ibv_(reg_|create_)\w+ failed($|.*Cannot allocate memory)": Diagnosis(
        name="locked-memory",
        cause="InfiniBand may not lock enough memory.",
        advice="`ulimit -l` must say `unlimited` inside the job: with Docker, add `--ulimit "
        "memlock=-1`; with Slurm, `launcher.sbatch.propagate=NONE`. Doing without it is slower.",
        remedy={"NCCL_IB_DISABLE": "1"},
    ),
    r"NET/IB ?: Got (completion|CQE) (from peer|with error)|Call to ibv_\w+ failed": Diagnosis(
        name="infiniband",
        cause="an InfiniBand or RoCE transfer failed: a link is down, NCCL chose an adapter that "
        "doesn't reach the other nodes, or the peer had died.",
        advice="Look at the peer's log, and at `ibstat` on both nodes. Name the adapters that work "
        "in NCCL_IB_HCA. Doing without them is slower.",
        remedy={"NCCL_IB_DISABLE": "1"},
    ),
    r"no (socket|NCCL_SOCKET_IFNAME) interface found|is neither AF_INET"
    r"|NCCL WARN.*([Cc]onnect to \S+|Call to connect) failed ?: (?!Connection refused)"
    r"|WARN \w*[Ss]ocketPollConnect: .*(No route to host|Network is unreachable|timed out)"
    r"|Unable to find (an )?(address|interface) for|Gloo connectFullMesh failed": Diagnosis(
        name="interface",
        cause="the ranks use a network interface that is missing or doesn't reach the others.",
        advice="Name one that all nodes share (see `ip -brief address`) in NCCL_SOCKET_IFNAME and "
        "GLOO_SOCKET_IFNAME. `treadle doctor` tries each.",
    ),
    r"Watchdog caught collective operation timeout| in try_(devices|links)\n[\s\S]*?No progress"
    r"|^Timeout \(\d+:\d\d:\d\d|Timed out waiting \d+ms for (recv|send) operation": Diagnosis(
        name="timeout",
        cause="a rank stopped answering, or the ranks wait in different collectives.",
        advice="Compare the ranks' stacks in their logs: the one that differs holds up the rest. "
        "If the very first collective hangs, `treadle doctor` looks for the link at fault.",
    ),
}


def diagnose(log: str) -> Diagnosis | None:
    """The known failure that `log` shows."""
    for pattern, diagnosis in _KNOWN.items():
        if match := re.search(pattern, log, re.MULTILINE):
            line = log[log.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
            return replace(diagnosis, evidence=line.strip()[:300])
    return None


def as_overrides(environment: Mapping[str, str]) -> str:
    return " ".join(f"+launcher.env.{name}={value}" for name, value in environment.items())


def logging_environment(folder: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Has NCCL write its warnings into `folder`, unless `given` sends them elsewhere."""
    level = given.get("NCCL_DEBUG", "")
    return {
        "NCCL_DEBUG": level if level.upper() in ("INFO", "TRACE") else "WARN",
        "NCCL_DEBUG_FILE": given.get("NCCL_DEBUG_FILE") or f"{folder}/nccl-%h-%p.log",
    }


def log_sizes(folder: Path) -> dict[Path, int]:
    files = (*folder.glob("rank-*.log"), *folder.glob("nccl-*.log"))
    return {file: file.stat().st_size for file in sorted(files)}


def read_logs(folder: Path, since: Mapping[Path, int]) -> str:
    """What the ranks and NCCL have logged in `folder` since `log_sizes` gave `since`."""
    texts = []
    for path, size in log_sizes(folder).items():
        with path.open("rb") as file:
            file.seek(max(since.get(path, 0), size - _TAIL_BYTES))
            texts.append(file.read().decode(errors="replace"))
    return "\n".join(texts)
