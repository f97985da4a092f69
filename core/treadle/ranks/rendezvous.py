"""Where the ranks of a run first meet."""

import datetime
import ipaddress
import os
import socket

from torch._C._distributed_c10d import FileStore, Store, TCPStore


def open_store(rank: int, size: int, timeout: datetime.timedelta) -> Store:
    """The file TREADLE_RENDEZVOUS, or else a server of rank 0 at MASTER_ADDR and MASTER_PORT."""
    if file := os.environ.get("TREADLE_RENDEZVOUS"):
        return FileStore(file, size)
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if serves and _is_loopback(address):  # Left to itself, torch listens on every interface.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family).detach()
    return TCPStore(address, port, size, serves, timeout, master_listen_fd=listener)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        # A host's name may stand for loopback on that host alone, as on Debian.
        return address == "localhost"
