"""The shapes that speed.py times, and the recipe that trains them.

The environment variable WORKLOAD chooses the shape.
"""

import collections
import json
import os
import re
from dataclasses import dataclass

from card_readings import CardReadings
from shapes import SHAPES
from turns import SingleInTurn

from treadle import Callback, Recipe, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import GPT, Bert, Llama, LlamaMoE
from treadle_plugins.objectives import MLM, Causal
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Constant
from treadle_plugins.tokenizers import HF

shape = SHAPES[os.environ.get("WORKLOAD", "gpt3-126m")]


@dataclass(kw_only=True)
class Widened(HF):
    """Claims more ids than it uses, so that any tokenizer can stand in for Llama 3's."""

    size: int = 0

    def build(self, documents):
        return self.widen(super().build(documents))

    def load(self, folder):
        return self.widen(super().load(folder))

    def widen(self, codec):
        codec.size = max(codec.size, self.size)
        return codec


KINDS = {
    "attention": r"sdpa|flash|fmha|cudnn|flex|^triton_tem|^_attention_",
    "matmul": r"nvjet|gemm|cutlass|cublas|_matmul_kernel",
    "loss": r"_loss_kernel|_target_kernel|_overflow_kernel",
    "optimizer": r"multi_tensor|FusedAdam|_adamw",
    "elementwise": r"^triton_|_(rotary|swiglu|norm|add|join|route)_kernel|_fp8_",
}


@dataclass(kw_only=True)
class KernelTimes(Callback):
    """Profiles the last step, and writes the GPU's milliseconds by kernel and by kind.

    It also notes the card's clock and power, in the timed steps and in the profiled one.
    """

    def on_log(self, ctx):
        import torch

        if ctx.step == shape.interval:
            self.timed = CardReadings()
        elif ctx.step == ctx.steps - 1:
            torch.cuda.synchronize()
            self.timed.stop()
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.profile.start()
            self.profiled = CardReadings()
        elif ctx.step == ctx.steps:
            torch.cuda.synchronize()
            self.profiled.stop()
            self.profile.stop()
            kinds, kernels = collections.Counter(), []
            for event in self.profile.key_averages():
                if ms := event.self_device_time_total / 1000:
                    kind = next((k for k, p in KINDS.items() if re.search(p, event.key)), "other")
                    kinds[kind] += ms
                    kernels.append((round(ms, 2), event.count, event.key[:150]))
            times = {"kinds": kinds, "kernels": sorted(kernels, reverse=True)}
            spans = [e.time_range for e in self.profile.events() if e.self_device_time_total]
            times["span_ms"] = (max(s.end for s in spans) - min(s.start for s in spans)) / 1000
            times["card"] = {"timed": self.timed.means(), "profiled": self.profiled.means()}
            times["micro_batch"] = ctx.plan.micro_batch
            times["predicted_gib"] = round(ctx.plan.memory().total / 2**30, 1)
            times["reserved_gib"] = round(torch.cuda.max_memory_reserved() / 2**30, 1)
            times["allocator_retries"] = torch.cuda.memory_stats()["num_alloc_retries"]
            (ctx.folder.path / "kernels.json").write_text(json.dumps(times))


@dataclass(kw_only=True)
class SaveOnce(Callback):
    """Saves at the start of the second timed interval, which then shows what a save costs."""

    def on_start(self, ctx):
        ctx.expect_saves()

    def on_step_end(self, ctx):
        if ctx.step == 2 * shape.interval:
            ctx.request_save()


sizes = {"layers": shape.layers, "width": shape.width, "heads": shape.heads, "ffn": shape.ffn}
if shape.family == "llama":
    model = conf(Llama)(**sizes, kv_heads=shape.kv_heads, tied=shape.tied)
elif shape.family == "moe":
    mixture = {"experts": shape.experts, "active": shape.active, "expert_ffn": shape.ffn}
    model = conf(LlamaMoE)(**sizes, **mixture, kv_heads=shape.kv_heads, tied=shape.tied)
else:
    model = conf(GPT if shape.family == "gpt" else Bert)(**sizes, dropout=shape.dropout)

recipe = Recipe(
    data=conf(Text)(),
    tokenizer=conf(Widened)(path="openai-community/gpt2", size=shape.vocab),
    model=model,
    objective=conf(MLM if shape.family == "bert" else Causal)(),
    optimizer=conf(AdamW)(lr=1e-4),
    schedule=conf(Constant)(warmup=0),
    strategy=conf(SingleInTurn)(),
    callbacks={"checkpoint": None, "kernels": conf(KernelTimes)()},
    train=Train(
        steps=3 * shape.interval + 1,
        seq_len=shape.seq_len,
        global_batch=shape.step_tokens // shape.seq_len,
        log_every=shape.interval,
        eval_tokens=0,
    ),
)
