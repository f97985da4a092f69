"""Stores a branch for later releases to continue: `make_stored_branch.py branch-COMMIT`.

Run it with that release installed. It leaves, beside the folder's `recipe.py`: a finished parent, a
stopped child with another mix and batch, and in `expected.json` how the child went on. Never remake
a released one.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from make_stored_run import anonymize

PARENT = ["run.dir=runs/parent", "run.cache=cache"]
CHILD = ["run.dir=runs/child", "run.cache=cache", "run.parent=runs/parent"]
CHILD += ["data.weights.a=1", "train.global_batch=8", "train.tokens=1024"]


def make(stored):
    from treadle.testing import run

    with tempfile.TemporaryDirectory() as scratch:
        place = Path(scratch).resolve()
        os.chdir(place)
        shutil.copy(stored / "recipe.py", place)
        run("recipe.py", PARENT)
        assert run("recipe.py", [*CHILD, "callbacks.stopper.step=6"]).state() == "stopped"
        local = shutil.ignore_patterns(".lease", "logs", "__pycache__", "*.lock", "*.html")
        shutil.copytree("runs", stored / "runs", ignore=local)
        rows = run("recipe.py", CHILD).metrics()
        rows = [{k: v for k, v in row.items() if "perf/" not in k} for row in rows]
        (stored / "expected.json").write_text(json.dumps(rows, indent=1) + "\n")
        anonymize(stored, str(place))


if __name__ == "__main__":
    make(Path(__file__).resolve().with_name(sys.argv[1]))
