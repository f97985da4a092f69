"""Stores a half-finished run for later releases to resume: `make_stored_run.py format1`.

The recipe is `recipe.py` in the named folder. It trains on two processes until its own callback
stops it by a signal; a copy is then finished, for the expected metrics. What would describe this
machine is left out, and the working folder is written as PLACE. Never remake a released one.
"""

import getpass
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

PLACE = "/stored-run"
"""Stands for the folder that holds `recipe.py`, `runs/` and `cache/`."""
OVERRIDES = ["run.root=runs", "run.cache=cache"]


def make(stored):
    from treadle.testing import run, sample_documents

    with tempfile.TemporaryDirectory() as scratch:
        place = Path(scratch).resolve()
        os.chdir(place)
        shutil.copy(stored / "recipe.py", place)
        documents = [text[:120] for text in sample_documents(30)]
        Path("corpus.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
        layout = ["strategy=fsdp2", "launcher.devices=2"]
        stopped = run("recipe.py", [*OVERRIDES, *layout, "callbacks.counter.stop_at=3"])
        assert stopped.state() == "stopped"

        for old in stored.iterdir():
            if old.name != "recipe.py":
                shutil.rmtree(old) if old.is_dir() else old.unlink()
        local = shutil.ignore_patterns(
            ".lease", "logs", "__pycache__", "*.lock", "*.diff", "*.patch"
        )
        shutil.copytree("runs", stored / "runs", ignore=local)
        shutil.copytree("cache/tokens", stored / "cache/tokens", ignore=local)
        shutil.copy("corpus.jsonl", stored)
        finished = run("recipe.py", [*OVERRIDES, *layout])
        rows = [{k: v for k, v in r.items() if "perf/" not in k} for r in finished.metrics()]
        (stored / "expected.json").write_text(json.dumps(rows, indent=1) + "\n")
        anonymize(stored, str(place))


def anonymize(stored, place):
    checkout = str(Path(__file__).resolve().parents[2])
    private = {f'"{socket.gethostname()}"': '"host"', place: PLACE, checkout: "/checkout"}
    private |= {sys.prefix: "/python", sys.base_prefix: "/python", str(Path.home()): "/home"}
    for file in filter(Path.is_file, stored.rglob("*")):
        if (
            file.suffix in (".json", ".yaml", ".jsonl", ".csv", ".sbatch", ".lock")
            and "checkpoints" not in file.parts
        ):
            text = file.read_text()
            for word in sorted(private, key=len, reverse=True):
                text = text.replace(word, private[word])
            file.write_text(text)
        content = file.read_bytes()
        for word in (*private, f'"{getpass.getuser()}"', "diff --git"):
            assert word.encode() not in content, f"{file} holds {word}"


if __name__ == "__main__":
    make(Path(__file__).resolve().with_name(sys.argv[1]))
