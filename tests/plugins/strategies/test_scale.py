"""Large models build and shard, on torch's fake process group, into the shares that they should."""

import json
import math
import types

import psutil
import pytest

from treadle import Config, Plan, Recipe, Train, Update
from treadle.testing import spawn

GPT3_20B = ["model=gpt", "model.layers=44", "model.width=6144", "model.heads=48"]
LLAMA_8B = ["model.layers=32", "model.width=4096", "model.heads=32", "model.kv_heads=8"]
LLAMA_8B += ["model.ffn=14336", "model.tied=false"]


def build_one_rank(overrides, vocabulary, rank, ranks, with_storage, result):
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from treadle.loop.weights import build_engine
    from treadle.store.checkpoints.state import flatten
    from treadle_plugins.strategies.slots import Slot

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    recipe = Recipe(data="synthetic", tokenizer="bytes", train=Train(seq_len=2048))
    config = Config.resolve(recipe, ["strategy=fsdp2", *overrides])
    codec = types.SimpleNamespace(size=vocabulary)
    plan = Plan.of(config, codec=codec, assumed_shape=(1, ranks))
    if not with_storage:
        allocate = Slot.allocate
        Slot.allocate = lambda slot, _, dtype=None: allocate(slot, torch.device("meta"), dtype)
    before = psutil.Process().memory_info().rss
    fabric = types.SimpleNamespace(device=torch.device("cpu"), global_rank=rank)
    engine, _ = build_engine(plan, fabric)
    shards = engine.parameters
    facts = {
        "parameters": plan.parameter_count,
        "held": sum(shard.local.numel() for shard in shards.values()),
        "boxes": {n: [s.offset, list(s.local.shape), s.owner] for n, s in shards.items()},
        "grown": psutil.Process().memory_info().rss - before,
    }
    if with_storage:
        updater = plan.optimizer.build(shards, plan.network, 0)
        zeros = {name: torch.zeros_like(shard.local) for name, shard in shards.items()}
        one, no = torch.ones(()), torch.zeros(())
        updater.step(Update(step=1, lr=0, gradients=zeros, divisor=one, skip=no))
        tensors = {}
        flatten(updater.state_dict(), "optimizer", tensors, False)
        facts["moments"] = sum(s.local.numel() for s in tensors.values() if s.shape)
    result.write_text(json.dumps(facts))


def share(tmp_path, *arguments):
    assert spawn(build_one_rank, 1, *arguments, tmp_path / "facts.json") == [0]
    return json.loads((tmp_path / "facts.json").read_text())


@pytest.mark.parametrize(("rank", "tp"), [(0, 2), (511, 1)])
def test_gpt3_20b_on_512_ranks(tmp_path, rank, tp):
    width, layers, rows, positions = 6144, 44, 50_304, 2048
    # Tensor parallelism divides the matrices and the biases of QKV and of the FFN's first layer.
    divided, whole = layers * (12 * width**2 + 7 * width), (layers * 6 + 2 + positions) * width
    facts = share(tmp_path, [*GPT3_20B, f"strategy.tp={tp}"], 50_257, rank, 512, True)
    assert facts["parameters"] == divided + whole + rows * width == 20_256_509_952

    # The vocabulary's rows come in shares of 99, which leaves none for the last rank.
    shards = 512 // tp
    own_rows = 0 if rank == 511 else math.ceil(rows / 512)
    assert facts["held"] == divided // 512 + whole // shards + own_rows * width
    assert facts["moments"] == 2 * facts["held"]
    assert facts["grown"] < 4 * facts["held"] + 2**29  # The whole model would take 81 GB.


def test_llama_8b_on_4_ranks(tmp_path):
    """Each share is 8 GB, so these tensors stay on the meta device."""
    ranks = [share(tmp_path, LLAMA_8B, 128_256, rank, 4, False) for rank in range(4)]
    assert ranks[0]["parameters"] == 8_030_261_248
    assert [facts["held"] for facts in ranks] == [8_030_261_248 // 4] * 4
    for rank, facts in enumerate(ranks):
        for offset, size, owner in facts["boxes"].values():
            assert owner and offset == [rank * size[0], 0][: len(size)]
