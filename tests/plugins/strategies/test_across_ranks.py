"""What shows only with several ranks: the order of sums, and what tensor parallelism keeps."""

import functools
import json

import pytest
import torch
import torch.distributed as dist

import tiny
from treadle import Config, Plan
from treadle.nn import Batch
from treadle.testing import spawn


@functools.cache
def joined():
    from treadle.ranks.peers import Peers

    return Peers("cpu")


def engine_of(*overrides):
    from treadle.loop.weights import build_engine

    peers = joined()
    plan = Plan.of(Config.resolve(tiny.FILE, overrides), assumed_shape=peers.shape)
    plan = plan.replace(codec=plan.known_codec)
    engine, _ = build_engine(plan, peers.fabric)
    torch.manual_seed(0)
    for shard in engine.parameters.values():
        own = zip(shard.offset, shard.local.shape, strict=True)
        shard.local.copy_(0.2 * torch.randn(shard.shape)[*(slice(at, at + n) for at, n in own)])
    engine.weights_changed()
    return plan, engine


def batch_of(sequences, tokens):
    ids = torch.randint(256, (sequences, tokens), generator=torch.Generator().manual_seed(1))
    return Batch.of_tokens(ids).replace(targets=ids, weights=torch.ones(ids.shape))


class Skipped(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.attention = block.attention

    def forward(self, x, *_):
        return x


def skip_a_block_on_rank_1():
    _, engine = engine_of("strategy=ddp", "model.layers=4")
    network, blocks = engine.root.network, engine.blocks

    def gradients(blocks_run):
        network.blocks = torch.nn.ModuleList(blocks_run)
        engine.forward_backward([batch_of(2, 16)])
        return {name: gradient.clone() for name, gradient in engine.gradients().items()}

    fewer = [blocks[0], Skipped(blocks[1]), *blocks[2:]]
    with_all, with_fewer = gradients(blocks), gradients(fewer)
    mixed = gradients(fewer if dist.get_rank() else blocks)
    for name, gradient in mixed.items():
        torch.testing.assert_close(gradient, (with_all[name] + with_fewer[name]) / 2)


def test_ddp_sums_the_right_gradients_when_ranks_skip_different_blocks():
    assert spawn(skip_a_block_on_rank_1, 2, timeout=120) == [0, 0]


def sum_once_with_unused_weights():
    def gradients(*overrides):
        _, engine = engine_of("train.precision=bf16", "model.layers=4", *overrides)
        network, blocks, passes = engine.root.network, engine.blocks, iter(range(3))
        network.all_blocks = network.blocks  # FSDP2 finds them in the tree of modules.
        first, early, late, never = blocks
        whole = first.forward

        def half(x, *more):
            return x + first.attend(first.attention_norm(x), *more)

        def choose(*_):
            index = next(passes)
            # One pass runs `early`, and one `late` twice. Only rank 0 ever runs all of `first`.
            run = [first, *([early], [], [late, late])[index]]
            network.blocks = torch.nn.ModuleList([*run, *[Skipped(never)] * (4 - len(run))])
            first.forward = whole if (index, dist.get_rank()) == (1, 0) else half

        engine.root.register_forward_pre_hook(choose)
        engine.forward_backward([batch_of(2, 16)] * 3)
        return engine.gradients()

    # `ddp` too adds up in fp32 and sums once. A shard is half of the rows.
    whole = gradients("strategy=ddp")
    expected = {name: gradient.chunk(2)[dist.get_rank()] for name, gradient in whole.items()}
    assert sum(not gradient.any() for gradient in expected.values()) == 6  # Those of `never`.
    for reshard in ("true", "false"):
        got = gradients("strategy=fsdp2", "strategy.sum_once=true", f"strategy.reshard={reshard}")
        torch.testing.assert_close(got, expected)


def test_summing_once_in_bf16_loses_no_gradient_of_weights_that_passes_skip_or_repeat():
    assert spawn(sum_once_with_unused_weights, 2, timeout=120) == [0, 0]


def measure_a_block(result):
    from treadle_tools.preflight.memory import saved_per_token

    # The partitioner decides what is kept, so no kernels need to be built.
    torch.compile = functools.partial(torch.compile, backend="aot_eager_decomp_partition")
    shape = ["model.layers=1", "model.width=128", "model.ffn=448", "model.kv_heads=4"]
    plan, engine = engine_of("strategy=tp", "train.compile=true", "train.seq_len=44", *shape)
    tokens, sizes = 3 * 44, {}

    def note(tensor):
        if (size := tensor.untyped_storage().nbytes() // 4) % (tokens // 4) == 0:
            sizes[tensor.untyped_storage().data_ptr()] = size / tokens
        return tensor

    angles = [torch.ones(1, 44, 16)] * 2
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine.blocks[0](torch.randn(3, 11, 128, requires_grad=True), *angles, None)
    if dist.get_rank() == 0:
        estimate = saved_per_token(plan.network.blocks[0], plan, "none")
        result.write_text(json.dumps([sum(sizes.values()), estimate]))


def test_the_estimate_for_tensor_parallelism_counts_gathered_inputs(tmp_path):
    assert spawn(measure_a_block, 4, tmp_path / "result", timeout=300) == [0] * 4
    kept, estimated = json.loads((tmp_path / "result").read_text())
    print(f"kept {kept}, estimated {estimated}")
    assert estimated == pytest.approx(kept, rel=0.1)
