"""Times another trainer's step: `peers.py PEER SHAPE MICRO_BATCH`. Prints one line of JSON.

PEER is transformers+compile, torchtitan, torchtitan+fsdp or torchtitan+fp8 (torchtitan 0.2.2). Its
own model, loss and compilation run on random tokens with no data loading or logging, which favours
it. Weights and AdamW are fp32, arithmetic is bf16, and gradients are clipped.
"""

import json
import os
import sys
import time

import torch
from shapes import SHAPES
from turns import wait_for_turn


def transformers_gpt(shape):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=shape.vocab,
        n_positions=shape.seq_len,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        activation_function="gelu_pytorch_tanh",
        use_cache=False,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    )
    wait_for_turn()
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config)
    compiled = torch.compile(model)
    return model, lambda tokens, _: compiled(input_ids=tokens, labels=tokens).loss


def torchtitan_llama(shape, variant):
    from torchao.float8 import convert_to_float8_training
    from torchtitan.components.loss import cross_entropy_loss
    from torchtitan.config.job_config import Compile
    from torchtitan.models import llama3
    from torchtitan.models.llama3.infra import parallelize

    # torchtitan derives the FFN's size from two thirds of four times the width.
    multiplier = shape.ffn / (8 * shape.width // 3)
    arguments = llama3.TransformerModelArgs(
        vocab_size=shape.vocab,
        max_seq_len=shape.seq_len,
        dim=shape.width,
        n_layers=shape.layers,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        ffn_dim_multiplier=multiplier,
        multiple_of=256,
    )
    wait_for_turn()
    with torch.no_grad(), torch.device("cuda"):
        model = llama3.Transformer(arguments)
        model.init_weights()
    assert {layer.feed_forward.w2.in_features for layer in model.layers.values()} == {shape.ffn}
    if variant == "fp8":
        convert_to_float8_training(model.layers)
    parallelize.apply_compile(model, Compile(enable=True))
    if variant == "fsdp":
        dist = torch.distributed
        dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
        mesh = dist.init_device_mesh("cuda", (1,))
        parallelize.apply_fsdp(model, mesh, torch.bfloat16, torch.float32, False)
    elif shape.tied:
        model.output.weight = model.tok_embeddings.weight
    summed = torch.compile(cross_entropy_loss)
    return model, lambda tokens, targets: summed(model(tokens), targets) / tokens.numel()


def main(peer, shape_name, micro_batch):
    torch.set_float32_matmul_precision("high")
    shape, (package, _, variant) = SHAPES[shape_name], peer.partition("+")
    is_titan = package == "torchtitan"
    model, loss = torchtitan_llama(shape, variant) if is_titan else transformers_gpt(shape)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    size = (3 * shape.interval, shape.step_tokens // shape.seq_len, shape.seq_len + 1)
    for step, rows in enumerate(torch.randint(shape.vocab, size, device="cuda")):
        if step == shape.interval:
            torch.cuda.synchronize()
            began = time.perf_counter()
        for batch in (batches := rows.split(int(micro_batch))):
            with torch.autocast("cuda", torch.bfloat16, enabled=variant != "fsdp"):
                share = loss(batch[:, :-1].contiguous(), batch[:, 1:].contiguous()) / len(batches)
            share.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    rate = 2 * shape.interval * shape.step_tokens / (time.perf_counter() - began)
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(json.dumps({"tokens_per_s": round(rate), "peak_gib": round(peak, 1)}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
