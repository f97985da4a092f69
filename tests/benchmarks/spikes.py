"""What `spikes` saves of a run with bad batches: `python tests/benchmarks/spikes.py [OVERRIDE...]`.

It trains the quickstart with the callback twice: as it is, and with three stretches of batches
replaced by random tokens.
"""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import treadle
from treadle_plugins.callbacks import Spikes
from treadle_plugins.objectives import Causal
from treadle_recipes.quickstart import recipe as quickstart

BAD_STEPS = {300, 600, 601, 602, *range(900, 910)}


@dataclass(kw_only=True)
class Poisoned(Causal):
    """Replaces the samples of `BAD_STEPS`, which it knows by the seeds of their generators."""

    def example(self, sample, seq_len, codec, rng):
        _, index = rng.bit_generator.seed_seq.entropy
        # Validation has only 512 samples, and so never comes as far as these.
        if index // quickstart.train.global_batch + 1 in BAD_STEPS:
            sample = replace(sample, tokens=rng.integers(codec.size, size=len(sample.tokens)))
        return super().example(sample, seq_len, codec, rng)


if __name__ == "__main__":
    callbacks = {"spikes": treadle.conf(Spikes)(), "samples": None, "wandb": None}
    with tempfile.TemporaryDirectory() as scratch:
        for name, objective in (("clean", Causal), ("poisoned", Poisoned)):
            recipe = quickstart.replace(objective=treadle.conf(objective)(), callbacks=callbacks)
            overrides = [f"run.dir={Path(scratch, name)}", "callbacks.checkpoint.every=50"]
            run = treadle.train(recipe, [*overrides, *sys.argv[1:]])
            rollbacks, loss = len(run.manifest()["attempts"]) - 1, run.metrics()[-1]["val/loss"]
            print(f"{name}: {rollbacks} roll-backs, validation loss {loss:.4f}")
