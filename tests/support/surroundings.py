"""Where a forked command finds itself: pass one of these as `before`, with `functools.partial`."""

import os
import signal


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
