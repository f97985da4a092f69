"""A large matmul and `llama-8b-8l`'s attention, timed alone on a GPU: `kernels_alone.py`.

Each runs in a short burst, and then for long enough to meet the card's power limit. Attention is
also timed on packed documents, as Treadle runs it and with torch's `varlen_attn`. Last come our
kernels for heads of width 64, against cuDNN's.
"""

import time

import torch
from card_readings import require_gpu
from shapes import SHAPES
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from treadle.nn import Attention, Batch, attention_mask
from treadle_plugins.models.kernels import attention_ops
from treadle_plugins.models.kernels.llama_ops import split_heads

ROWS, LENGTH, HEADS, KV_HEADS, WIDTH = 2, 8192, 32, 8, 128


def drawn(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def milliseconds(call, seconds):
    """Runs `call` for about `seconds`, and gives its mean time in the second half."""
    for _ in range(2):
        began = time.perf_counter()
        call()
        torch.cuda.synchronize()
    count = max(3, int(seconds / 2 / (time.perf_counter() - began)))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (start, end):
        for _ in range(count):
            call()
        event.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / count


def report_rates(name, call, flops):
    time.sleep(1)
    burst, lasting = (flops / milliseconds(call, seconds) / 1e9 for seconds in (0.01, 2))
    print(f"{name}: {burst:.0f} TFLOP/s in a burst, and {lasting:.0f} after a second")


def report_narrow_heads(name, sequences):
    shape = SHAPES[name]
    members = shape.heads // shape.kv_heads + 2
    groups = drawn(sequences, shape.seq_len, shape.kv_heads, members, 64).requires_grad_()
    apart = [each.detach().requires_grad_() for each in split_heads(groups)]
    attention = Attention(causal=shape.family != "bert", dropout=shape.dropout)
    upstream = drawn(*apart[0].shape)

    def ours():
        torch.autograd.grad(attention_ops.attend(attention, groups), groups, upstream)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        theirs = milliseconds(lambda: torch.autograd.grad(attention(*apart), apart, upstream), 0.7)
    print(f"{name}: {milliseconds(ours, 0.7):.2f} ms, and {theirs:.2f} with cuDNN")


def main():
    require_gpu()
    a, b = drawn(8192, 8192), drawn(8192, 8192)
    report_rates("matmul", lambda: a @ b, 2 * 8192**3)

    qkv = [drawn(ROWS, LENGTH, n, WIDTH).requires_grad_() for n in (HEADS, KV_HEADS, KV_HEADS)]
    upstream = drawn(ROWS, LENGTH, HEADS, WIDTH)

    def both_ways(forward):
        return lambda: torch.autograd.grad(forward().view_as(upstream), qkv, upstream)

    attention = Attention()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        flops = 7 * ROWS * HEADS * LENGTH**2 * WIDTH
        report_rates("attention", both_ways(lambda: attention(*qkv)), flops)

    ends = torch.randint(100, 1100, (60,), generator=torch.Generator().manual_seed(0)).cumsum(0)
    ends = torch.cat([ends[ends < LENGTH], torch.tensor([LENGTH])]).cuda()
    segments = torch.bucketize(torch.arange(LENGTH).cuda(), ends, right=True).repeat(ROWS, 1)
    attention.sparse = True
    mask = attention_mask(Batch.of_tokens(segments).replace(segments=segments.int()), attention)
    compiled = torch.compile(attention, dynamic=False)
    bounds = functional.pad(torch.cat([ends + row * LENGTH for row in range(ROWS)]), (1, 0)).int()

    def varlen():
        rows = (each.flatten(0, 1) for each in qkv)
        return varlen_attn(*rows, bounds, bounds, 1100, 1100, window_size=(-1, 0))

    for name, forward in (("Treadle", lambda: compiled(*qkv, mask)), ("varlen_attn", varlen)):
        print(f"packed, {name}: {milliseconds(both_ways(forward), 0.25):.2f} ms")

    for name, sequences in (("gpt3-126m-dropout", 64), ("bert-base", 256), ("llama-1b", 16)):
        report_narrow_heads(name, sequences)


if __name__ == "__main__":
    main()
