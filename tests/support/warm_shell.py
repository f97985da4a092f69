"""A real bash in which `treadle` and `python` start at once, forked from a server that has torch.

`pip install` there builds for real, and installs into a folder of the shell's own.
"""

import atexit
import contextlib
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

_CLIENT = """#!{python} -IS
import json, os, signal, socket, sys
arguments = {prefix} + [a for a in sys.argv[1:2] if a != "-P"] + sys.argv[2:]
ours = arguments[:1] == ["-m"] and arguments[1].startswith("treadle")
if not (ours or "".join(arguments[:1]).endswith(".py")):
    os.execv({python!r}, [{python!r}, *sys.argv[1:]])
server = socket.socket(socket.AF_UNIX)
server.connect({address!r})
request = json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\\n"
socket.send_fds(server, [b"."], [0, 1, 2])
server.sendall(request)
stopping = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
for number in stopping:
    signal.signal(number, lambda number, _: server.send(bytes([number])))
signal.pthread_sigmask(signal.SIG_UNBLOCK, stopping)
sys.exit(server.recv(1)[0])
"""
_PIP = """#!/bin/bash
[ "$1" = install ] || exec {python} -m pip "$@"
for word in "${{@:2}}"; do [ "$word" = -e ] || words+=("$word"); done
exec {python} -m pip install --quiet --no-deps --no-build-isolation --no-index --no-compile \\
    --disable-pip-version-check --upgrade --target "$SITE" "${{words[@]}}"
"""


class Shell:
    def __init__(self, programs):
        self.programs = programs

    def run(self, script, cwd, site=None, **environment):
        """Run lines until one fails. Returns the finished process, with stderr in stdout."""
        own = {"PATH": f"{self.programs}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
        own |= {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        if site is not None:
            Path(site).mkdir(exist_ok=True)
            own |= {"SITE": str(site), "PYTHONPATH": str(site)}
        return subprocess.run(
            ["bash", "-eu", "-c", script],
            cwd=cwd,
            env=os.environ | own | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    def must(self, script, cwd, site=None, **environment):
        done = self.run(script, cwd, site, **environment)
        assert done.returncode == 0, done.stdout[-6000:]
        return done.stdout


_stack = contextlib.ExitStack()
_shells = []


def shell():
    """The one shell of this process. Its server ends when this process does."""
    if not _shells:
        folder = Path(_stack.enter_context(tempfile.TemporaryDirectory(prefix="shell-")))
        values = {"python": sys.executable, "address": str(folder / "socket")}
        for name, text in {
            "python": _CLIENT.format(prefix=[], **values),
            "treadle": _CLIENT.format(prefix=["-m", "treadle"], **values),
            "pip": _PIP.format(**values),
        }.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        hide_slurm(folder)
        server = subprocess.Popen(
            [sys.executable, __file__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        )
        assert server.stdout.readline() == b"ready\n"
        _stack.enter_context(server)
        _shells.append(Shell(folder))
        atexit.register(_stack.close)
    return _shells[0]


def hide_slurm(folder):
    """With `folder` first on the PATH, nothing asks a cluster that this machine may belong to."""
    for name in ("sinfo", "squeue", "sbatch", "scancel", "scontrol", "srun"):
        (folder / name).write_text("#!/bin/sh\necho 'There is no cluster here.' >&2\nexit 1\n")
        (folder / name).chmod(0o755)


def _serve(folder):
    importlib.import_module("treadle_tools.conformance.preload")

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{folder}/socket")
    listener.listen()
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [], 1)[0]:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if select.select([listener], [], [], 0)[0]:
            with listener.accept()[0] as client:
                if not os.fork():
                    _attend(client, folder)


def _attend(client, folder):
    """Fork the command, pass it the client's signals, and report its status."""
    descriptors = socket.recv_fds(client, 1, 3)[1]
    request = json.loads(client.makefile("rb").readline())
    if not (child := os.fork()):
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
            os.close(descriptor)
        _execute(*request, folder)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if select.select([client], [], [], 0.02)[0]:
            os.kill(child, (client.recv(1) or [signal.SIGKILL])[0])
    status = os.waitstatus_to_exitcode(ended[1])
    with contextlib.suppress(OSError):
        client.send(bytes([status if status >= 0 else 128 - status]))
    os._exit(0)


def _execute(arguments, cwd, environment, folder):
    from treadle.stage import leave

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    sys.executable, status = f"{folder}/python", 0
    try:
        if arguments[0] == "-m":
            extra = os.environ.pop("SHORTEN", None)  # A file whose `shortened` edits arguments.
            sys.argv = arguments[1:]
            if arguments[1] == "treadle" and extra:
                sys.argv = ["treadle", *runpy.run_path(extra)["shortened"](arguments[2:])]
            sys.modules.pop(arguments[1] if "." in arguments[1] else "", None)
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            sys.argv = arguments
            sys.path.insert(0, str(Path(arguments[0]).absolute().parent))
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(bool(end.code))
    except BaseException:
        traceback.print_exc()
        status = 1
    leave(status)


if __name__ == "__main__":
    _serve(sys.argv[1])
