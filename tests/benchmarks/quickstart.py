"""Times `treadle train quickstart` from an empty cache. Sets its loss against a unigram model's."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

from treadle import RunFolder

with tempfile.TemporaryDirectory() as scratch:
    began = time.perf_counter()
    command = [sys.executable, "-m", "treadle", "train", "quickstart", f"run.dir={scratch}/run"]
    subprocess.run(
        [*command, *sys.argv[1:]], check=True, env=os.environ | {"TREADLE_CACHE": scratch}
    )
    seconds, folder = time.perf_counter() - began, RunFolder(Path(scratch, "run"))
    stores = [store.path for store in folder.prepared().stores if store.split == "validation"]
    counts = np.bincount(
        np.concatenate([zarr.open_group(p, mode="r")["tokens"][:] for p in stores])
    )
    shares = counts[counts > 0] / counts.sum()
    entropy, loss = -(shares * np.log(shares)).sum(), folder.metrics()[-1]["val/loss"]
    print(f"{seconds:.0f} s; validation loss {loss:.3f}, {loss / entropy:.3f} × {entropy:.3f}")
