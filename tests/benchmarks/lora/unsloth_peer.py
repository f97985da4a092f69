"""Unsloth in a bare loop on random tokens: `unsloth_peer.py MODEL bf16|nf4 MICRO_BATCH...`.

With NF4 it recomputes in its own way, as Treadle does in its. With bf16 neither recomputes.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

from turn import wait_for, wait_for_turn

ROWS, LENGTH, STEPS = 8, 4096, 3
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def load(folder, base):
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    from unsloth import FastLanguageModel

    wait_for(Path(folder))
    recompute = {"use_gradient_checkpointing": "unsloth" if base == "nf4" else False}
    model, _ = FastLanguageModel.from_pretrained(
        folder, max_seq_length=LENGTH, load_in_4bit=base == "nf4", fix_tokenizer=False, **recompute
    )
    model = FastLanguageModel.get_peft_model(
        model, r=16, lora_alpha=32, lora_dropout=0.0, target_modules=PROJECTIONS, **recompute
    )
    FastLanguageModel.for_training(model, **recompute)
    return model


def main(folder, base, *micro_batches):
    model = load(folder, base)
    import torch  # After Unsloth, which patches it.

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def step(size, rows=ROWS, length=LENGTH):
        tokens = torch.randint(50_000, (rows, length), device="cuda")
        torch.cuda.synchronize()
        began = time.perf_counter()
        for batch in tokens.split(size):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=batch, labels=batch).loss
            (loss * size / rows).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return rows * length / (time.perf_counter() - began)

    step(1, rows=1, length=256)
    wait_for_turn()
    results = {}
    for size in micro_batches:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            step(int(size), rows=int(size))
            rates = [round(step(int(size))) for _ in range(STEPS)]
        except torch.OutOfMemoryError:
            break
        peak = round(torch.cuda.max_memory_allocated() / 2**30, 1)
        results[size] = {"tokens_per_s": statistics.median(rates), "steps": rates, "peak_gib": peak}
        Path(os.environ["TURN"], "peer.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
