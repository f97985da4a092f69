"""A large matmul and `llama-8b-8l`'s attention, timed alone on a GPU: `kernels_alone.py`.

Each runs in a short burst, and then for long enough to meet the card's power limit. Attention is
also timed on packed documents, as Treadle runs it and with torch's `varlen_attn`.
"""

import time

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from treadle.nn import Attention, Batch, attention_mask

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


def main():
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


if __name__ == "__main__":
    main()
