"""Times a peer's step: `peers.py SHAPE MICRO_BATCH [--chunks N] [--fp8]`. Prints one line of JSON.

The peer's own model, loss and compilation run on random tokens with no data loading or logging,
which favours it. Weights and AdamW are fp32, arithmetic is bf16, and gradients are clipped.
"""

import argparse
import json
import os
import time

import peer_models
import torch
from shapes import SHAPES
from torch.nn.attention import SDPBackend, sdpa_kernel
from turns import wait_for_turn

CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def build(shape, options):
    with torch.device("cuda"):
        if shape.family == "llama":
            return peer_models.llama(shape, options.chunks, options.fp8)
        return getattr(peer_models, shape.family)(shape)


def in_bf16(function, *arguments):
    with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(CUDNN_FIRST, set_priority=True):
        return function(*arguments)


def rehearse(shape, options):
    """One block's compiled code serves them all, except in BERT, whose encoder compiles whole."""
    peer = build(shape if shape.family == "bert" else shape._replace(layers=1), options)
    tokens = torch.randint(shape.vocab, (options.micro_batch, shape.seq_len), device="cuda")
    hidden = in_bf16(peer.body, tokens)
    hidden.backward(torch.ones_like(hidden))


def tokens_per_second(peer, shape, micro_batch):
    optimizer = torch.optim.AdamW(peer.model.parameters(), 1e-4, fused=True)
    size = (3 * shape.interval, shape.step_tokens // shape.seq_len, shape.seq_len + 1)
    for step, rows in enumerate(torch.randint(shape.vocab, size, device="cuda")):
        if step == shape.interval:
            torch.cuda.synchronize()
            began = time.perf_counter()
        batches = rows.split(micro_batch)
        for batch in batches:
            loss = in_bf16(peer.loss, batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
            (loss / len(batches)).backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert norm.isfinite()  # This also waits for the GPU.
    return 2 * shape.interval * shape.step_tokens / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("micro_batch", type=int)
    parser.add_argument("--chunks", type=int, default=4, help="of torchtitan's loss")
    parser.add_argument("--fp8", action="store_true", help="torchao's, in torchtitan's blocks")
    options = parser.parse_args()
    shape = SHAPES[options.shape]
    torch.set_float32_matmul_precision("high")
    wait_for_turn(lambda: rehearse(shape, options))
    rate = tokens_per_second(build(shape, options), shape, options.micro_batch)
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(json.dumps({"tokens_per_s": round(rate), "peak_gib": round(peak, 1)}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
