"""Judges what the probes found, and puts it into words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle_tools.doctor.diagnoses import Diagnosis, as_overrides
from treadle_tools.preflight.resources import ENOUGH_SHARED_MEMORY, size


def problems(ranks: Sequence[Mapping[str, Any]]) -> list[str]:
    """What is wrong with the machines, whether or not the collectives pass."""
    found = []
    hosts = {rank["host"]: rank for rank in ranks}
    for host, facts in hosts.items():
        versions, gpus, shared = facts["versions"], facts["gpus"], facts["shm_free_bytes"]
        if "driver" in versions and not gpus:
            why = (
                f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {versions['cuda']}."
                if "cuda" in versions
                else "Install a build of torch with CUDA."
            )
            found.append(f"{host} has NVIDIA's driver, but torch sees no GPU. {why}")
        if len(gpus) > 1 and shared is not None and shared < ENOUGH_SHARED_MEMORY:
            found.append(f"{host} has only {size(shared)} free in /dev/shm. NCCL may need more.")
        if gpus and not facts["compiler"]:
            found.append(f"{host} has no C compiler. Install gcc, or use train.compile=false.")
    for name in dict.fromkeys(name for rank in ranks for name in rank["versions"]):
        kinds = {facts["versions"].get(name, "none"): host for host, facts in hosts.items()}
        if len(kinds) > 1 and name != "driver":
            listed = ", ".join(f"{kind} on {host}" for kind, host in kinds.items())
            found.append(f"The nodes differ in {name}: {listed}.")
    return found


def lines(report: Mapping[str, Any]) -> Iterator[str]:
    ranks, attempts = report["ranks"], report["attempts"]
    alike: dict[tuple[str, ...], list[str]] = {}
    for host, facts in {rank["host"]: rank for rank in ranks}.items():
        alike.setdefault(tuple(_machine(facts)), []).append(host)
    for description, hosts in alike.items():
        yield ", ".join(hosts)
        yield from description
    if ranks and len(ranks) == ranks[0]["size"]:
        yield f"Files: all {len(ranks)} rank(s) can write in {report['folder']}"
    said = set()
    for attempt in attempts:
        settings = " ".join(f"{name}={value}" for name, value in attempt["environment"].items())
        verdict = "passed" if attempt["passed"] else "FAILED"
        yield f"Collectives{' with ' * bool(settings)}{settings}: {verdict}"
        if attempt["passed"]:
            yield from _speeds(ranks)
        elif not attempt["diagnosis"]:
            yield "This is no failure that Treadle knows. The logs end with:"
            yield from (f"  | {line}" for line in attempt["log"].splitlines())
        elif attempt["diagnosis"]["name"] not in said:
            said.add(attempt["diagnosis"]["name"])
            yield str(Diagnosis(**attempt["diagnosis"] | {"remedy": {}}))
    yield from (f"Problem: {problem}" for problem in report["problems"])
    if report["healthy"]:
        yield "All is well."
    elif attempts[-1]["passed"] and attempts[-1]["environment"]:
        yield f"This worked. Add it to your runs: {as_overrides(attempts[-1]['environment'])}"


def _machine(facts: Mapping[str, Any]) -> Iterator[str]:
    gpus = [f"{gpu['name']} ({size(gpu['bytes'])})" for gpu in facts["gpus"]]
    counted = ", ".join(f"{gpus.count(gpu)} × {gpu}" for gpu in dict.fromkeys(gpus))
    yield "  Versions  " + ", ".join(f"{name} {v}" for name, v in facts["versions"].items())
    yield f"  GPUs      {counted or 'none'}"
    yield f"  Host      {facts['cpus']} CPUs, {size(facts['memory_bytes'])} of memory"
    if facts["shm_free_bytes"] is not None:
        yield f"  /dev/shm  {size(facts['shm_free_bytes'])} free"
    yield f"  Network   {', '.join(facts['interfaces'])}"


def _speeds(ranks: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    backend = "NCCL" if ranks[0]["gpus"] else "Gloo"
    for name, result in ranks[0]["collectives"].items():
        rates = [rank["collectives"][name]["bus_gb_per_s"] for rank in ranks]
        speed = f"{min(rates):,.2f} GB/s on the bus" if len(ranks) > 1 else "no link to measure"
        yield f"  {name:<15} {backend}, {len(ranks)} rank(s), {size(result['bytes'])}: {speed}"
