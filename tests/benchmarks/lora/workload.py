"""The recipe that compare.py times: `llama31_8b_lora` on full rows of text."""

import json
from dataclasses import dataclass

from turn import wait_for_turn

from treadle import Callback, Recipe, Train, conf
from treadle_plugins.adapters import LoRA
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW


@dataclass(kw_only=True)
class InTurn(Callback):
    """Compiles on two blocks, waits for the card, and profiles the last step."""

    def on_start(self, ctx):
        import torch

        from treadle.nn import Batch

        network = ctx.engine.root.network
        blocks, network.blocks = network.blocks, network.blocks[:2]
        shape = (ctx.plan.micro_batch, ctx.plan.train.seq_len)
        ctx.engine.forward_backward([Batch.of_tokens(torch.randint(999, shape, device="cuda"))])
        network.blocks = blocks
        wait_for_turn()

    def on_log(self, ctx):
        import torch

        if ctx.step == ctx.steps - 1:
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.profile.start()
        elif ctx.step == ctx.steps:
            torch.cuda.synchronize()
            self.profile.stop()
            events = self.profile.key_averages()
            kernels = [(e.self_device_time_total / 1000, e.count, e.key[:120]) for e in events]
            found = {
                "kernels": sorted(kernels, reverse=True)[:60],
                "kernel_ms": round(sum(ms for ms, *_ in kernels)),
                "predicted_gib": round(ctx.plan.memory().total / 2**30, 1),
                "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
                "gpu": torch.cuda.get_device_name(),
            }
            (ctx.folder.path / "kernels.json").write_text(json.dumps(found))


recipe = Recipe(
    data="text",
    model=conf(Llama)(pretrained="meta-llama/Llama-3.1-8B", adapter=conf(LoRA)()),
    optimizer=conf(AdamW)(lr=1e-4),
    callbacks={"checkpoint": None, "wandb": None, "turn": conf(InTurn)()},
    train=Train(steps=10, seq_len=4096, global_batch=8, log_every=3, eval_tokens=0),
)
