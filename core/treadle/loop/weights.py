"""Builds the engine and fills its weights, one whole tensor at a time."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from lightning.fabric import Fabric
from torch import Tensor

from treadle import tools
from treadle.contracts.model import Weights
from treadle.contracts.strategy import Engine
from treadle.errors import Refused
from treadle.nn import Network, Root, Shard
from treadle.plan.plan import Plan
from treadle.ranks.peers import Peers

_BYTES_IN_FLIGHT = 6 << 30


def build_engine(plan: Plan, fabric: Fabric) -> tuple[Engine, Root]:
    root = Root(plan.build_network(), plan.objective, plan.vocab_size)
    return plan.strategy.build(root, plan, fabric), root


def shards_of(engine: Engine) -> dict[str, Shard]:
    return {**engine.parameters, **engine.buffers}


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def fill(engine: Engine, network: Network, seed: int, given: Weights | None, peers: Peers) -> None:
    """Set every tensor from `given`, or else from the seed and its name, alike on any layout."""
    shards = shards_of(engine)
    for name, whole in starting_tensors(shards, network, seed, given, peers):
        tools.starting.copy_in(shards[name].local, shards[name].cut(whole))
    engine.weights_changed()


def starting_tensors(
    shards: Mapping[str, Shard], network: Network, seed: int, given: Weights | None, peers: Peers
) -> Iterator[tuple[str, Tensor]]:
    """The whole of each shard. Each is read or drawn by one rank, which sends it to the others."""
    if peers.size == 1:
        yield from _wholes(shards, network, seed, given)
        return
    # In order of size, so that the ranks have about equal work in each round.
    names = sorted(shards, key=lambda name: (math.prod(shards[name].shape), name))
    own_shards = {name: shards[name] for name in names[peers.rank :: peers.size]}
    own = _wholes(own_shards, network, seed, given)
    for _ in range(0, len(names), peers.size):
        try:
            made, refusal = dict(itertools.islice(own, 1)), None
        except Refused as error:
            made, refusal = {}, str(error)
        offers = peers.gather(({name: whole.dtype for name, whole in made.items()}, refusal))
        for source, (dtypes, refusal) in enumerate(offers):
            if refusal is not None:
                raise Refused(refusal)
            for name, dtype in dtypes.items():
                whole = torch.empty(shards[name].shape, dtype=dtype, device=peers.fabric.device)
                if source == peers.rank:
                    tools.starting.copy_in(whole, made[name])
                peers.broadcast_on_device(whole, source)
                yield name, whole


def initial_tensor(network: Network, name: str, like: Tensor, seed: int) -> Tensor:
    def over(background: float) -> Tensor:
        dtype = torch.float32 if like.is_floating_point() else like.dtype
        tensor = torch.full(like.shape, background, dtype=dtype)
        with torch.no_grad():
            network.initialize(name, tensor, torch.Generator().manual_seed(derive_seed(seed, name)))
        return tensor

    if like.is_floating_point():
        tensor = over(torch.nan)
        unset = bool(tensor.numel() and tensor.max().isnan())
    else:
        tensor = over(0)
        unset = not torch.equal(tensor, over(1))
    if unset:
        raise Refused(
            f"model: {type(network).__name__}.initialize leaves '{name}' unset. Networks are built "
            "on the meta device, so it must fill every parameter and buffer."
        )
    return tensor


def _wholes(
    shards: Mapping[str, Shard], network: Network, seed: int, given: Weights | None
) -> Iterator[tuple[str, Tensor]]:
    """Drawing random numbers is slow and single-threaded, so a few tensors are drawn at once."""
    declared = network.named_tensors()
    pending: deque[tuple[str, Future[Tensor]]] = deque()
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as threads:
        for name, shard in shards.items():
            if (whole := given(name) if given else None) is not None:
                if tuple(whole.shape) != shard.shape:
                    shapes = f"{tuple(whole.shape)} in the weights, but {shard.shape} in the model"
                    raise Refused(f"model: '{name}' is {shapes}.")
                yield name, whole
                continue
            pending.append(
                (name, threads.submit(initial_tensor, network, name, declared[name], seed))
            )
            while pending and (
                len(pending) > 2 * torch.get_num_threads()
                or sum(declared[waiting].nbytes for waiting, _ in pending) > _BYTES_IN_FLIGHT
            ):
                ready, future = pending.popleft()
                yield ready, future.result()
        while pending:
            ready, future = pending.popleft()
            yield ready, future.result()
