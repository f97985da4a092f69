"""Whether balancing keeps every expert in use, on the CPU: `expert_balance.py CORPUS [RUN...]`.

It trains a very small mixture with each kind of balancing, and a dense model whose feed-forward
layers are as wide as a token's active experts together. Other runs of `MODELS` must be named.
A load is an expert's tokens over the even share. A step here has so few tokens that its loads are
noisy, so they are also given for the last steps together.
"""

import sys
import tempfile
from dataclasses import dataclass

from treadle import Callback, Recipe, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Cosine
from treadle_plugins.tokenizers import BPE

LAST = 100
SIZES = ["model.layers=2", "model.width=64", "model.heads=2", "model.qk_norm=true", "model.ffn=128"]
MIXTURE = ["model=llama_moe", *SIZES, "model.experts=16", "model.active=2"]
MODELS = {
    "dense": ["model=llama", *SIZES],
    **{kind: [*MIXTURE, f"model.balance={kind}"] for kind in ("loss", "bias", "none")},
    **{f"loss-{w}": [*MIXTURE, f"model.balance_weight={w}"] for w in (0.01, 0.1)},
}


@dataclass(kw_only=True)
class Loads(Callback):
    def on_start(self, ctx):
        self.steps = []

    def on_step_end(self, ctx):
        import torch

        loads = [s.local for name, s in ctx.engine.buffers.items() if name.endswith(".load")]
        if loads and ctx.step > ctx.steps - LAST:
            self.steps.append(torch.cat(loads))
        if loads and ctx.step == ctx.steps:
            steps = torch.stack(self.steps)
            together, least = steps.mean(0), steps.amin(1)
            ctx.say(
                f"Loads over the last {LAST} steps: {together.min():.2f} to {together.max():.2f}. "
                f"The least load in one of them: {least[-1]:.2f} in the last, a median of "
                f"{least.median():.2f} and a minimum of {least.min():.2f}."
            )


recipe = Recipe(
    data=conf(Text)(split=(98, 2)),
    tokenizer=conf(BPE)(vocab_size=1024, sample_mb=2),
    model="llama",
    optimizer=conf(AdamW)(lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1),
    schedule=conf(Cosine)(warmup=50, floor=0.1),
    callbacks={"wandb": None, "progress": None, "checkpoint": None, "loads": conf(Loads)()},
    train=Train(
        steps=1000, seq_len=32, global_batch=32, log_every=20, eval_every=0, eval_tokens=65_536
    ),
)


def main(corpus, *names):
    from treadle.testing import run

    for name in names or ("dense", "loss", "bias"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = run(
                __file__, [*MODELS[name], f"data.paths={corpus}", f"run.dir={scratch}/run"]
            )
            print(f"{name}: validation loss {folder.metrics()[-1]['val/loss']:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
