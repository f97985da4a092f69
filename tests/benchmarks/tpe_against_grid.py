"""How near TPE with pruning comes to a 16-point grid's best loss, and for how many steps.

    python tests/benchmarks/tpe_against_grid.py [--seeds 0 1 2] [--steps 150] [--trials 10]

Each seed sets both `run.seed` and the search's seed, and has a grid of its own.
"""

import argparse
import os
import statistics
import tempfile

from treadle.config.resolved import load_recipe
from treadle_tools.sweeps.options import Options
from treadle_tools.sweeps.sweep import Sweep

GRID = ["optimizer.lr=1e-4,1e-3,1e-2,1e-1", "optimizer.weight_decay=1e-3,1e-2,1e-1,1"]
BOX = [
    "optimizer.lr=tag(log,interval(1e-4,1e-1))",
    "optimizer.weight_decay=tag(log,interval(1e-3,1))",
]


def sweep(lines, **options):
    planned = Sweep("quickstart", load_recipe("quickstart")[0], lines, Options(**options))
    planned.run()
    return planned.results()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--root", help="Keep the runs here, so that the benchmark can resume.")
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        for seed in given.seeds:
            short = [f"train.steps={given.steps}", "train.eval_tokens=4096", f"run.seed={seed}"]
            short += [f"run.root={given.root or scratch}"]
            short += [f"~callbacks.{name}" for name in ("wandb", "samples", "checkpoint")]
            tpe = sweep([*short, *BOX], method="tpe", trials=given.trials, seed=seed, parallel=1)
            grid = sweep([*short, *GRID])
            best = grid[0].value
            median = statistics.median(trial.value or float("inf") for trial in grid)
            share = sum(trial.step for trial in tpe) / (len(grid) * given.steps)
            print(
                f"seed {seed}: grid best {best:.4f}, median {median / best - 1:+.1%}; "
                f"TPE best {tpe[0].value:.4f} ({tpe[0].value / best - 1:+.1%}) "
                f"in {share:.0%} of the grid's steps, "
                f"{sum(trial.state == 'pruned' for trial in tpe)} of {len(tpe)} trials pruned",
                flush=True,
            )


if __name__ == "__main__":
    main()
