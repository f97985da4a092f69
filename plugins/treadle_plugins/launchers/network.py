"""Finds addresses at which nodes can reach each other, where their names don't give any.

Debian and Ubuntu map a machine's own name to loopback. Gloo listens on whatever that name stands
for, so the other nodes would call themselves.
"""

import contextlib
import socket
from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_interface

import psutil


def addresses() -> list[str]:
    """This machine's IPv4 addresses other than loopback, each with its netmask."""
    return sorted(_interfaces())


def between_nodes(
    environment: Mapping[str, str], first: Sequence[str], other: Sequence[str]
) -> dict[str, str]:
    """What to change in the `environment` of this node's ranks.

    `first` are the `addresses` of the node that has rank 0, and `other` those of any other node.
    """
    interfaces, changes = _interfaces(), {}
    is_first = sorted(interfaces) == list(first)
    named = _beyond_loopback(environment["MASTER_ADDR"])
    peer = named or _nearest(other if is_first else first, list(interfaces))
    if peer is None or (own := _source_towards(peer)) is None:
        return {}
    if not named:
        changes["MASTER_ADDR"] = own if is_first else peer
    if "GLOO_SOCKET_IFNAME" not in environment and not _beyond_loopback(socket.gethostname()):
        routed = [name for each, name in interfaces.items() if each.startswith(f"{own}/")]
        # NCCL's variable may hold a pattern, which Gloo's may not.
        chosen = environment.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")
        if names := [chosen] if chosen in interfaces.values() else routed:
            changes["GLOO_SOCKET_IFNAME"] = names[0]
    return changes


def _interfaces() -> dict[str, str]:
    """By address, the name of each interface that is up."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        f"{each.address}/{each.netmask or 32}": name
        for name, found in psutil.net_if_addrs().items()
        for each in found
        if name in up and each.family == socket.AF_INET and not ip_address(each.address).is_loopback
    }


def _beyond_loopback(name: str) -> str | None:
    """The address that `name` stands for here, unless that is loopback or unknown."""
    try:
        address = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError):
        return None
    return None if ip_address(address).is_loopback else address


def _nearest(theirs: Sequence[str], mine: Sequence[str]) -> str | None:
    """Of another node's addresses, one on a network that this node is on too, or else any."""
    own = [ip_interface(each) for each in mine]
    # Every node may have the same address on a private bridge, such as Docker's.
    usable = [ip_interface(each) for each in theirs if each not in mine]
    near = [each for each in usable if any(each.ip in ours.network for ours in own)]
    return next((str(each.ip) for each in near or usable), None)


def _source_towards(address: str) -> str | None:
    """This machine's address on the route to `address`. Connecting over UDP sends nothing."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])
    return None
