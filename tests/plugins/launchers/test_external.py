import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from clusters import until
from forked import Command
from treadle import Refused
from treadle_plugins.launchers.platforms import detect


@pytest.fixture
def start_pod(site):
    """Starts `treadle train` as one of two pods of a PyTorchJob."""
    with contextlib.ExitStack() as stack:

        def start(index, *overrides, **environment):
            environment |= {"RANK": str(index), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
            arguments = ("train", site.recipe, *site.overrides, *overrides)
            return stack.enter_context(Command(*arguments, environment=environment))

        yield start


def end_with(status, *commands):
    assert [c.wait() for c in commands] == [status] * len(commands), [c.output for c in commands]


@pytest.fixture
def private_network():
    """A prefix for commands. torchrun's own store listens on every interface that it sees."""
    if not (shutil.which("unshare") and shutil.which("ip") and shutil.which("nsenter")):
        pytest.skip("needs unshare, nsenter and ip")
    keep = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(keep, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        if keeper.stdout.readline() != b"up\n":
            pytest.skip("needs the right to make a network namespace")
        yield ["nsenter", f"--net=/proc/{keeper.pid}/ns/net"]


def test_two_torchrun_agents_stop_resume_and_match_the_local_run(
    site, private_network, matches_local, tmp_path
):
    log = tmp_path / "torchrun.log"

    @contextlib.contextmanager
    def agents():
        torchrun = [*private_network, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        train = ["--master-addr=127.0.0.1", "-m", "treadle", "train", site.recipe, *site.overrides]
        with log.open("a") as output:
            started = [
                subprocess.Popen(
                    [*torchrun, f"--node-rank={n}", *train], stdout=output, stderr=output
                )
                for n in range(2)
            ]
            try:
                yield started
            finally:
                for agent in started:
                    agent.terminate()
                    agent.wait()

    (site.switches / "pause").touch()
    with agents() as started:
        until(lambda: (site.switches / "paused").exists() or started[0].poll() is not None, 500)
        for agent in started:
            agent.terminate()
        for agent in started:
            agent.wait()
    assert site.run.status()["message"] == "Stopped by SIGTERM at step 5.", log.read_text()
    with agents() as started:
        assert [agent.wait() for agent in started] == [0, 0], log.read_text()
    matches_local(site.run)
    assert log.read_text().count("Finished: 10 steps") == 1


def test_pods_wait_for_one_preparer_start_their_own_ranks_and_restart_together(
    site, start_pod, matches_local
):
    for name in ("slow-prepare", "crash"):
        (site.switches / name).touch()
    settings = ["launcher=external", "launcher.devices=2", "launcher.restarts=1"]
    pods = [start_pod(n, *settings, TREADLE_LEASE_SECONDS="4") for n in (1, 0)]
    pods[1].until((site.switches / "preparing").exists)
    time.sleep(5)  # Longer than silence would be borne.
    assert not pods[0].children() and pods[0].poll() is None
    (site.switches / "slow-prepare").unlink()
    end_with(0, *pods)
    assert (site.switches / "preparing").read_text() == f"{pods[1].pid}\n"
    assert "a cosmic ray" in pods[1].output and "Restarting (1 of 1)" in pods[1].output
    assert json.loads((site.switches / "rank-3.json").read_text())["shape"] == [2, 2]
    assert not (site.run.path / ".copies").exists()
    matches_local(site.run)


def test_a_dead_preparer_is_noticed_and_the_next_job_ignores_what_it_left(site, start_pod):
    (site.switches / "slow-prepare").touch()
    leader, follower = (start_pod(n, TREADLE_LEASE_SECONDS="2") for n in (0, 1))
    leader.until((site.switches / "preparing").exists)
    leader.signal_all(signal.SIGKILL)
    end_with(1, follower)
    assert "Copy 0 died" in follower.output and "preparing" in follower.output

    (site.switches / "slow-prepare").unlink()
    (site.switches / "pause").touch()
    pods = [start_pod(1), start_pod(0)]
    pods[1].until((site.switches / "paused").exists)
    listening = [
        connection.laddr.ip
        for pod in pods
        for rank in pod.children()
        for connection in rank.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}

    twins = [start_pod(0), start_pod(1)]
    end_with(2, *twins)
    assert all("is in use" in twin.output for twin in twins)
    for pod in pods:
        pod.signal_all(signal.SIGTERM)
    end_with(143, *pods)


def test_a_failed_prepare_ends_every_copy(site, start_pod, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{oops\n')
    pods = [start_pod(n, "data.paths=bad.jsonl") for n in (0, 1)]
    end_with(2, *pods)
    assert all("bad.jsonl" in pod.output for pod in pods)
    assert not site.run.path.exists()


def test_a_run_folder_that_is_not_shared(start_pod, tmp_path):
    brief = ["launcher=external", "launcher.patience=1"]
    pods = [start_pod(n, *brief, f"run.dir={tmp_path}/disk-{n}") for n in (0, 1)]
    end_with(2, *pods)
    assert all("don't share that folder" in pod.output for pod in pods)


def test_a_cache_that_is_not_shared(site, tmp_path):
    # Each process's /proc/self/cwd is one path, and another folder.
    pods = []
    for index in range(2):
        (tmp_path / f"disk-{index}").mkdir()
        with contextlib.chdir(tmp_path / f"disk-{index}"):
            arguments = ("train", site.recipe, *site.overrides, "run.cache=/proc/self/cwd/cache")
            pods.append(Command(*arguments, environment={"RANK": str(index), "WORLD_SIZE": "2"}))
    end_with(2, *pods)
    assert all("run.cache: copy 1" in pod.output for pod in pods)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("launcher.nodes=4", "launcher.nodes=4", "4 are asked for, but PyTorchJob has started 2"),
        ("launcher.devices=1", "launcher.devices=2", "disagree on ranks on a node"),
        ("optimizer.lr=1e-3", "optimizer.lr=2e-3", "disagree on optimizer.lr: 0.002 on copy 1"),
        ("launcher=slurm", "launcher=slurm", "Try: launcher=external"),
    ],
)
def test_a_mismatch_is_an_error_on_every_copy(start_pod, first, second, message):
    pods = [start_pod(0, first), start_pod(1, second)]
    end_with(2, *pods)
    assert all(message in pod.output for pod in pods), [pod.output for pod in pods]


def variables(text):
    return dict(pair.split("=") for pair in text.split())


SRUN = "SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=2 SLURM_NODEID=1 "
SHELL = "SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=4000 "
SHELL += "SLURM_NODEID=0 SLURM_LOCALID=0 SLURM_PROCID=0 "
TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 "


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", None),
        ("RANK=0 WORLD_SIZE=1", None),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0", None),  # A batch script, without srun.
        (TORCHRUN + "TREADLE_LEASE=1", None),
        (TORCHRUN, ("torchrun", 5, 8, 2, 1)),
        (TORCHRUN + SRUN + "SLURM_STEP_NUM_TASKS=2", ("torchrun", 5, 8, 2, 1)),
        (SRUN + "SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0", ("srun", 1, 2, 2, None)),
        (SRUN + "SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=2 SLURM_PROCID=5", ("srun", 6, 8, 2, 1)),
        ("PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8 RANK=1 WORLD_SIZE=16",
         ("PyTorchJob", 1, 2, 2, 8)),
        ("NGC_ARRAY_SIZE=4 NGC_ARRAY_INDEX=3", ("NGC", 3, 4, 4, None)),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
         "OMPI_COMM_WORLD_LOCAL_RANK=1", ("mpirun", 3, 4, 2, 1)),
        ("PMI_SIZE=4 PMI_RANK=3 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1", ("mpirun", 3, 4, 2, 1)),
        ('SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2', ("SageMaker", 1, 2, 2, None)),
        # What pyxis and enroot add in an NGC image changes nothing.
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 RANK=0 LOCAL_RANK=0 WORLD_SIZE=1",
         None),
        (SRUN + "SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_PROCID=1 RANK=1 LOCAL_RANK=0 "
         "WORLD_SIZE=2", ("srun", 1, 2, 2, None)),
        (SRUN + "SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=2 SLURM_PROCID=10 RANK=10 LOCAL_RANK=2 "
         "WORLD_SIZE=16", ("srun", 10, 16, 2, 1)),
        (SHELL + "PMI_SIZE=8 RANK=0 LOCAL_RANK=0 WORLD_SIZE=8", None),
        (SHELL + f"SLURM_TASK_PID={os.getpid()}", ("srun", 0, 8, 1, 1)),  # An srun from that shell.
    ],
)  # fmt: skip
def test_platforms_are_recognised(environment, expected):
    place = detect(variables(environment))
    found = place and (place.platform, place.index, place.count, place.nodes, place.ranks)
    assert found == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("RANK=2 WORLD_SIZE=2", "number 2 of 2"),
        ("RANK=one WORLD_SIZE=2", "RANK is 'one'"),
        ("PET_NNODES=2:4 PET_RDZV_ENDPOINT=job-worker-0:23456", "torchrun -m treadle"),
        ("PMI_SIZE=4 PMI_RANK=3", "MPI_LOCALNRANKS is not set"),
        ("NGC_ARRAY_SIZE=2", "NGC_ARRAY_INDEX is not set"),
        ("RANK=5 LOCAL_RANK=1 WORLD_SIZE=8", "Set LOCAL_WORLD_SIZE"),
        (SRUN + "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=3,1", "--ntasks-per-node"),
    ],
)
def test_a_confused_environment_is_refused(environment, message):
    with pytest.raises(Refused, match=message):
        detect(variables(environment))
