"""Ranks that share one GPU over real NCCL.

NCCL refuses two ranks on one card of one host. With a NCCL_HOSTID each, it takes them for separate
hosts, and joins them by sockets on loopback.
"""


def node_variables(count):
    """For each rank, the environment of a node with one GPU."""
    shared = {"WORLD_SIZE": str(count), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo"}
    shared |= {"NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    return [shared | {"RANK": str(n), "NCCL_HOSTID": f"node-{n}"} for n in range(count)]
