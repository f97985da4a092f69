"""Stores unfinished work for later releases to continue: `make_stored_work.py release-COMMIT`.

Run it with that release installed. It leaves, beside the folder's `recipe.py`: a lock file, a
stopped run, a replay of it and another run that are queued for Slurm, a pruned sweep with one
trial stopped, and in `expected.json` how they all went on. Never remake a released one.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from make_stored_run import anonymize

PLACES = ["run.root=runs", "run.cache=cache"]
SWEEP = ["optimizer.lr=4e-2,5e-2,1e-6,6e-2", "--prune", "--parallel=1"]
QUEUED = ["run.seed=1", "run.stages=prepare,train,eval,export"]
SLURM = ["launcher=slurm", "launcher.gpu=cpu", "+launcher.sbatch.cpus-per-task=1"]
SLURM += ["launcher.prepare_shards=1"]
ON_THE_CORPUS = ["data.paths=corpus.jsonl"]


def treadle(*arguments):
    command = [sys.executable, "-m", "treadle", *arguments, *PLACES]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout


def queue_replay(folder):
    """What `treadle replay` has written by the time that it waits for the queue."""
    from treadle.provenance.replay import _config

    from treadle import Job

    job = Job(_config(folder, Path("runs/.replay-queued").absolute(), 3, SLURM), dry_run=True)
    job.plan.launcher.launch(job)


def recipe_folders():
    """The name of each built-in recipe's run, which holds its hash."""
    from treadle import Config
    from treadle.testing import plugins_of

    names = [p.rpartition(":")[2] for p in plugins_of("treadle") if p.startswith("recipe/")]
    return {name: Config.resolve(name, ON_THE_CORPUS).dir.name for name in names}


def make(stored):
    from treadle.testing import run, sample_documents

    with tempfile.TemporaryDirectory() as scratch:
        place = Path(scratch).resolve()
        os.chdir(place)
        shutil.copy(stored / "recipe.py", place)
        documents = [text[:120] for text in sample_documents(30)]
        Path("corpus.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
        treadle("lock", "recipe.py")
        stopped = run("recipe.py", [*PLACES, "callbacks.stopper.lr=3e-2"])
        assert stopped.state() == "stopped"
        queue_replay(stopped)
        treadle("train", "recipe.py", *QUEUED, *SLURM, "--dry-run")
        treadle("sweep", "recipe.py", *SWEEP, "callbacks.stopper.lr=6e-2")

        local = shutil.ignore_patterns(".lease", "*.log", "__pycache__", "*.lock", "*.html")
        shutil.copytree("runs", stored / "runs", ignore=local)
        for name in ("corpus.jsonl", "recipe.lock"):
            shutil.copy(name, stored)
        trials = json.loads(treadle("sweep", "recipe.py", *SWEEP, "--json"))["trials"]
        expected = {
            "recipes": recipe_folders(),
            "run": stopped.path.name,
            "val/loss": run("recipe.py", PLACES).metrics()[-1]["val/loss"],
            "queued val/loss": run("recipe.py", [*PLACES, *QUEUED]).metrics()[-1]["val/loss"],
            "trials": [{key: t[key] for key in ("settings", "state", "value")} for t in trials],
        }
        (stored / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        anonymize(stored, str(place))


if __name__ == "__main__":
    make(Path(__file__).resolve().with_name(sys.argv[1]))
