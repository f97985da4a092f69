"""The real `treadle` command, with its real launcher and ranks, but forked instead of executed.

A fresh process spends seconds importing torch. These come from a server that has done so once.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PATIENCE = 180
"""Seconds. It only bounds a test that has already failed."""
SHOW_STACKS = signal.SIGURG
"""A forked command and its ranks answer it with their stacks. Any other process ignores it."""


class GaveUp(AssertionError):
    pass


def until(condition, what="the condition", poll=0.02):
    """Wait for `condition()` to be true, and return it."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise GaveUp(f"gave up waiting for {what}")
        time.sleep(poll)
    return value


def find(root, name):
    """The files of that name. `rglob` fails in Python 3.11 if a folder is renamed meanwhile."""
    return sorted(Path(folder, name) for folder, _, files in os.walk(root) if name in files)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    """`treadle ARGUMENTS` in a process group of its own. With `fresh`, nothing is forked.

    A forked one calls `before()` first, which must be importable.
    """

    def __init__(self, *arguments, fresh=False, environment=None, before=None):
        arguments = [str(argument) for argument in arguments]
        environment = {**os.environ, **(environment or {})}
        self._output = tempfile.NamedTemporaryFile(prefix="treadle-output-")  # noqa: SIM115
        if fresh:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "treadle", *arguments],
                env=environment,
                stdout=self._output,
                stderr=self._output,
                process_group=0,
            )
            self.poll = self._process.poll
        else:
            from treadle.testing import spawn

            if not Command._server_is_up:  # Sharing the server that `treadle.testing` starts.
                Command._server_is_up = spawn(int, 1) == [0]
            context = multiprocessing.get_context("forkserver")
            given = (arguments, environment, self._output.name, Path.cwd(), before)
            self._process = context.Process(target=_main, args=given)
            self._process.start()
            self.poll = lambda: self._process.exitcode
        self.pid = self._process.pid

    _server_is_up = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.poll() is None:
            self.signal_all(signal.SIGKILL)
            self.wait()

    @property
    def output(self):
        return Path(self._output.name).read_text(errors="replace")

    @property
    def last_line(self):
        return self.output.splitlines()[-1]

    def wait(self):
        self.until(lambda: self.poll() is not None, what="the command to end")
        return self.poll()

    def until(self, condition, poll=0.02, what="the condition"):
        """Wait for `condition()`, which must come true while the command runs."""

        def reached():
            alive = self.poll() is None
            value = condition()
            assert value or alive, f"it ended first:\n{self.output}"
            return value

        try:
            return until(reached, what, poll)
        except GaveUp as error:
            for process in [self, *self.children()]:  # One by one, or their lines would mix.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, SHOW_STACKS)
                time.sleep(0.5)
            error.add_note(self.output)
            raise

    def children(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return sorted(psutil.Process(self.pid).children(), key=lambda child: child.pid)
        return []

    def signal_all(self, number):
        """As a terminal or a scheduler does."""
        try:
            os.killpg(self.pid, number)
        except ProcessLookupError:  # It has no group yet, and so no children.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def finish(*arguments, expect=0, **options):
    """Run a command to its end, which must be with status `expect`."""
    with Command(*arguments, **options) as command:
        assert command.wait() == expect, command.output
    return command


def _main(arguments, environment, output, folder, before):
    import torch

    from treadle import cli

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    faulthandler.register(SHOW_STACKS, file=2)
    if before:
        before()
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    torch.set_num_threads(1)
    fork_ranks()
    cli.main(arguments)


def fork_ranks():
    """From now on this process forks its ranks, which then have nothing to import early."""
    from treadle_plugins.launchers import processes

    processes._start = _Rank
    processes.start_early = lambda job, ranks: contextlib.nullcontext()


class _Rank:
    """As much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, command, environment):
        from treadle import stage

        self.returncode = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.environ.clear()
                os.environ.update(environment)
                stage.leave(stage.main(command[command.index("treadle.stage") + 1 :]))
            finally:
                os._exit(70)

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, flags)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self):
        return self.poll(0)

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
