"""Lets many runs import and compile side by side, and then have the card one at a time."""

import dataclasses
import fcntl
import gc
import os
from pathlib import Path

from treadle_plugins.strategies import FSDP2, Single


def wait_for_turn(rehearse):
    """Call `rehearse` to compile, and then wait for GPU_LOCK. The turn ends with the process."""
    import torch

    if not (lock := os.environ.get("GPU_LOCK")):
        return
    try:
        rehearse()
    except torch.OutOfMemoryError:
        print("The card is too full to rehearse, so this run will compile in its turn.", flush=True)
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    Path(f"{lock}.ready").touch()
    fcntl.flock(os.open(lock, os.O_RDONLY | os.O_CREAT), fcntl.LOCK_EX)


class InTurn:
    def build(self, root, plan, fabric):
        wait_for_turn(lambda: self.rehearse(plan, fabric))
        return super().build(root, plan, fabric)

    def rehearse(self, plan, fabric):
        """One pass through one block, whose compiled code then serves them all."""
        import torch

        from treadle.nn import Batch, Root

        model = dataclasses.replace(plan.model, layers=1)
        train = dataclasses.replace(plan.train, micro_batch=plan.micro_batch)
        small = plan.replace(
            model=model, train=train, codec=None, assumed_vocab_size=1024,
            assumed_layout=plan.layout,
        )  # fmt: skip
        root = Root(small.build_network(), plan.objective, small.vocab_size)
        tokens = torch.randint(1024, (plan.micro_batch, train.seq_len), device=fabric.device)
        batches = [Batch.of_tokens(tokens)]
        if not plan.objective.causal:  # An epoch's last window is padded, and so needs a mask.
            batches.append(batches[0].replace(segments=torch.zeros_like(tokens, dtype=torch.int32)))
        super().build(root, small, fabric).forward_backward(batches)


class SingleInTurn(InTurn, Single):
    pass


class FSDP2InTurn(InTurn, FSDP2):
    pass
