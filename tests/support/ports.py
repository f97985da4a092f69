"""Ports on loopback for servers that must be told their number."""

import contextlib
import socket


@contextlib.contextmanager
def reserved():
    """A port that refuses connections until a server that sets SO_REUSEADDR listens on it.

    It stays bound, so the kernel can't hand it to another test while that server starts.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
