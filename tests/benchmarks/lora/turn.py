"""How a run tells compare.py that it has compiled, and waits to have the card to itself."""

import gc
import os
import time
from pathlib import Path


def wait_for(file):
    while not file.exists():
        time.sleep(0.1)


def wait_for_turn():
    import torch

    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    Path(os.environ["TURN"], "ready").touch()
    wait_for(Path(os.environ["TURN"], "go"))
