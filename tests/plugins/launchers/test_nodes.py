"""Nodes as clusters really have them: unlike each other, badly named, and short of cores."""

import contextlib
import functools
import json
import os
import resource
import shutil
import subprocess

import pytest

import surroundings
from forked import Command
from treadle import Hardware
from treadle.contracts import hardware
from treadle_plugins.launchers.external import too_few_cores


def train_on_two(site, befores, *overrides, address="127.0.0.1", expect=0):
    """Returns what the first of two pods printed."""
    with contextlib.ExitStack() as stack:
        pods = []
        for index, before in enumerate(befores):
            environment = {"RANK": str(index), "WORLD_SIZE": "2", "MASTER_ADDR": address}
            arguments = ("train", site.recipe, *site.overrides, *overrides)
            pod = Command(*arguments, environment=environment, before=before)
            pods.append(stack.enter_context(pod))
        assert [pod.wait() for pod in pods] == [expect] * 2, [pod.output for pod in pods]
        return pods[0].output


@pytest.fixture
def debian_nodes(tmp_path):
    """Two private networks with a cable between them. Each node's name stands for loopback."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 node-a node-b\n")
    with contextlib.ExitStack() as stack:
        pids = []
        for name in ("node-a", "node-b"):
            script = (
                f"hostname {name}; mount --bind hosts /etc/hosts; ip link set lo up; "
                # Like Docker's bridge: the same address on both, which leads nowhere.
                "ip link add bridge0 type veth peer name bridge1; ip link set bridge1 up; "
                "ip address add 10.0.0.1/24 dev bridge0; ip link set bridge0 up; echo up; exec cat"
            )
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", script]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            keeper = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, **pipes))
            if keeper.stdout.readline() != b"up\n":
                pytest.skip("needs the right to make namespaces")
            pids.append(keeper.pid)

        def ip(pid, line):
            subprocess.run(
                ["nsenter", f"--net=/proc/{pid}/ns/net", "ip", *line.split()], check=True
            )

        ip(pids[0], f"link add cable type veth peer name cable netns {pids[1]}")
        for number, pid in enumerate(pids, 1):
            ip(pid, f"address add 192.0.2.{number}/24 dev cable")
            ip(pid, "link set cable up")
        yield [functools.partial(surroundings.on_node, pid) for pid in pids]


def test_nodes_whose_names_stand_for_loopback_train(site, debian_nodes, matches_local, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    train_on_two(site, debian_nodes, address="node-a")
    matches_local(site.run)


def test_each_node_has_its_own_compile_cache_and_all_its_files(site, monkeypatch):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:512")
    train_on_two(site, [surroundings.with_few_files] * 2, "train.steps=1")
    seen = [json.loads((site.switches / f"node-{n}.json").read_text()) for n in range(2)]
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        assert seen[0][name] != seen[1][name]
    assert seen[0]["PYTORCH_CUDA_ALLOC_CONF"] is None
    assert seen[0]["files"] == resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def test_nodes_that_disagree_on_auto_are_refused_with_advice_that_works(site):
    befores = [None, surroundings.with_little_memory]
    output = train_on_two(site, befores, "strategy=ddp", expect=2)
    assert "train.micro_batch: `auto` became 4 on rank 0" in output
    assert not site.run.metrics()
    train_on_two(site, befores, "strategy=ddp", "train.micro_batch=1", "train.steps=10")


def test_if_one_node_cannot_compile_none_does(site):
    befores = [surroundings.with_a_quick_compiler, surroundings.without_a_compiler]
    output = train_on_two(site, befores, "train.compile=true", "train.steps=1")
    assert "doesn't work on rank 1, so training goes on uncompiled" in output


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        ("0::/pod/task", {"pod/cpu.max": "250000 100000", "pod/task/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
    ],
)
def test_a_cpu_quota_limits_the_cores(tmp_path, monkeypatch, listing, files, cores):
    for name, text in {"own": listing, "cpu,cpuacct/cpu.cfs_period_us": "100000", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert Hardware.host_cores() == cores


@pytest.mark.parametrize(("bound_to", "warns"), [(1, True), (15, True), (16, False)])
def test_ranks_that_are_bound_to_few_cores_are_warned_of(monkeypatch, bound_to, warns):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(Hardware, "host_cores", lambda: bound_to)
    findings = list(too_few_cores(Hardware.named("h100", 8), 8))
    assert ["--cpus-per-task" in finding.message for finding in findings] == [True] * warns
