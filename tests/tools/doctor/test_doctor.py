import pytest

import probes
import tiny
from cluster_recipe import NVLS_LINE
from treadle import Examination, testing
from treadle_tools.doctor import report
from treadle_tools.doctor.diagnoses import diagnose

WATCHDOG = (
    "[rank2]:[E ProcessGroupNCCL.cpp:616] [Rank 2] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000)"
)
PREFIX = "node3:10:12 [1] "


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (NVLS_LINE, "nvls"),
        (PREFIX + "transport/nvls.cc:158 NCCL WARN Cuda failure 'invalid argument'", "nvls"),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA", "nvls"),
        ("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1b000", "duplicate-gpu"),
        (PREFIX + "NCCL WARN Error: failed to extend /dev/shm/nccl-q to 9 bytes", "shared-memory"),
        ("Error while creating shared memory segment /dev/shm/nccl-q (size 9)", "shared-memory"),
        (PREFIX + "bootstrap.cc:45 NCCL WARN Bootstrap : no socket interface found", "interface"),
        (PREFIX + "NCCL WARN socketStartConnect: Connect to 172.17.0.1<4> failed : Software caused "
         "connection abort", "interface"),
        (PREFIX + "NCCL WARN Multiple Ranks are using the same GPU/Partition.", "duplicate-gpu"),
        (PREFIX + "os/linux.cc:221 NCCL WARN ncclOsSocketPollConnect: connect to 10.0.0.2<4> "
         "returned No route to host, exceeded error retry count after 35 attempts", "interface"),
        (PREFIX + "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
         "locked-memory"),
        (PREFIX + "misc/ibvwrap.cc:268 NCCL WARN Call to ibv_create_cq failed", "locked-memory"),
        (PREFIX + "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Bad address", "infiniband"),
        (PREFIX + "NCCL WARN NET/IB: Got completion from peer 10.0.0.2<4> with "
         "status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) hca mlx5_0", "infiniband"),
        (WATCHDOG, "timeout"),
    ],
)  # fmt: skip
def test_logs_are_diagnosed_by_their_cause(line, name):
    found = diagnose(f"step 3/10\n{WATCHDOG}\n{line}\nConnection closed by peer\n")
    assert (found.name, found.evidence) == (name, line)


@pytest.mark.parametrize(
    "line",
    [
        PREFIX + "NCCL INFO NVLS multicast support is available on dev 1",
        PREFIX + "NCCL INFO transport/nvls.cc:203 -> 1",
        PREFIX + "transport/p2p.cc:275 NCCL WARN Cuda failure 'invalid argument'",
        PREFIX + "NCCL WARN socketStartConnect: Connect to 10.0.0.2<4> failed : Connection refused",
        "OSError: [Errno 28] No space left on device: 'checkpoints/step-00000010'",
    ],
)
def test_other_lines_are_not(line):
    assert diagnose(line) is None


def examine(tmp_path, seconds=120, **environment):
    def start(command, added):
        failed = any(testing.spawn(probes.probe, 2, *command[-2:], environment=added))
        return int(failed)

    examination = Examination(
        folder=tmp_path, cache=tmp_path, environment={"FAULT": "", **environment}, seconds=seconds
    )
    assert examination.run(start) == 1
    assert not list(tmp_path.iterdir())
    return "\n".join(report.lines(examination.report))


@pytest.mark.parametrize(
    ("fault", "cause", "remedy"),
    [
        ({"FAULT": "nvls"}, "NVLink SHARP", "NCCL_NVLS_ENABLE=0"),
        ({"FAULT": "shm"}, "/dev/shm is too small", "NCCL_SHM_DISABLE=1"),
        ({"GLOO_SOCKET_IFNAME": "nosuch0"}, "the ranks use a network", "GLOO_SOCKET_IFNAME=lo"),
        (
            {"FAULT": "nvls", "GLOO_SOCKET_IFNAME": "nosuch0"},
            "NVLink SHARP",
            "GLOO_SOCKET_IFNAME=lo +launcher.env.NCCL_NVLS_ENABLE=0",
        ),
    ],
)
def test_it_says_which_remedy_worked(tmp_path, fault, cause, remedy):
    text = examine(tmp_path, **fault)
    assert f"Diagnosis: {cause}" in text
    assert text.endswith(f"This worked. Add it to your runs: +launcher.env.{remedy}")


def test_a_hang_is_cut_short(tmp_path):
    text = examine(tmp_path, seconds=1, FAULT="hang")
    assert "Diagnosis: a rank stopped answering" in text and "worked" not in text


def test_an_unknown_failure_shows_the_log(tmp_path):
    assert "| RuntimeError: A collective gave wrong values." in examine(
        tmp_path, FAULT="wrong values"
    )


def test_problems_of_the_machines():
    versions = {"torch": "2.11.0", "cuda": "12.8", "driver": "570"}
    sound = {"versions": versions, "gpus": [{}, {}], "shm_free_bytes": 2**34, "compiler": "gcc"}
    assert report.problems([sound | {"host": "a"}, sound | {"host": "b"}]) == []
    found = report.problems(
        [
            sound | {"host": "a", "gpus": []},
            sound | {"host": "b", "shm_free_bytes": 2**26, "compiler": None},
            sound | {"host": "c", "versions": versions | {"torch": "2.12.0"}},
        ]
    )
    expected = ["a has NVIDIA's", "b has only 64.0 MiB", "b has no C", "The nodes differ in torch"]
    assert [text[: len(start)] for text, start in zip(found, expected, strict=True)] == expected


def test_the_command_on_this_machine(tmp_path):
    done = tiny.treadle("doctor", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "all_reduce" in done.stdout and done.stdout.endswith("All is well.\n")
    assert not list(tmp_path.iterdir())
