"""The doctor's probe, on a host that is broken in the way that FAULT names."""

import os
import time
from pathlib import Path

import cluster_recipe


def probe(folder, seconds):
    import torch.distributed as dist

    from treadle_tools.doctor.probe import main

    fault = os.environ["FAULT"]
    if fault == "nvls":
        cluster_recipe.break_nvls()
    elif fault == "hang" and os.environ["RANK"] == "1":
        dist.all_reduce = lambda *_: time.sleep(600)
    elif fault == "wrong values":
        dist.all_reduce = lambda *_: None
    elif fault == "shm" and os.environ.get("NCCL_SHM_DISABLE") != "1":

        def fail(*_):
            raise dist.DistBackendError(
                "Last error:\nError while creating shared memory segment /dev/shm/nccl-x (size 9)"
            )

        dist.all_reduce = fail
    return main(Path(folder), float(seconds))
