"""Where a forked command finds itself: pass one of these as `before`, with `functools.partial`."""

import ctypes
import dataclasses
import os
import resource
import signal
from pathlib import Path


def printing_to(path):
    descriptor = os.open(path, os.O_RDWR if path.startswith("/dev/") else os.O_WRONLY)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def in_a_terminal(path):
    """As under ssh: the first terminal that a new session opens becomes its own."""
    os.setsid()
    printing_to(path)


def under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def on_node(pid):
    """Join the network, the host name and the mounts of process `pid`."""
    folder = Path.cwd()
    for kind in ("net", "uts", "mnt"):
        with Path(f"/proc/{pid}/ns/{kind}").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(folder)


def with_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def with_little_memory():
    """So little that `micro_batch=auto` is smaller than on another node."""
    from treadle import Hardware

    small = dataclasses.replace(Hardware.detect(), memory=1_000_000)
    Hardware.detect = lambda: small


def without_a_compiler():
    import torch

    def broken(*_, **__):
        raise RuntimeError("no compiler on this node")

    torch.compile = broken


def with_a_quick_compiler():
    import torch

    torch.compile = lambda function, **_: function
