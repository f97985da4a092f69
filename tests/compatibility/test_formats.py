"""A run that an earlier release stopped half way opens, and resumes to that release's numbers."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import zarr

import tiny
from treadle import RunFolder, stage
from treadle.testing import run, spawn
from warm_shell import shell

STORED = sorted(Path(__file__).parent.glob("format*/expected.json"))
OVERRIDES = ["run.root=runs", "run.cache=cache"]


@pytest.fixture(params=[file.parent for file in STORED], ids=lambda folder: folder.name)
def old(request, tmp_path, monkeypatch):
    """The run folder, in a copy that is the working directory."""
    place = shutil.copytree(request.param, tmp_path / "stored")
    for name in ("config.yaml", "data.json", "manifest.json"):
        for file in place.glob(f"runs/*/{name}"):
            file.write_text(file.read_text().replace("/stored-run", str(place)))
    monkeypatch.chdir(place)
    [path] = (place / "runs").iterdir()
    return RunFolder(path)


def assert_finished_as_it_did_then(folder):
    assert folder.state() == "done" and folder.manifest()["attempts"][-1]["step"] == 3
    expected = json.loads(Path("expected.json").read_text())
    assert [row["step"] for row in expected] == list(range(7))
    for got, row in zip(tiny.record(folder), expected, strict=True):
        assert {name: got[name] for name in row} == pytest.approx(row, rel=1e-4)


def test_format_1_is_stored_and_small():
    files = [file for file in Path(__file__).with_name("format1").rglob("*") if file.is_file()]
    assert STORED and sum(file.stat().st_size for file in files) < 200_000


def test_it_opens(old):
    assert old.state() == "stopped" and old.config().tree["model"]["width"] == 8
    checkpoint = old.checkpoints.select("last")
    checkpoint.verify()
    assert checkpoint.step == 3 and checkpoint.weights()("embedding.weight").shape == (384, 8)


def test_its_stores_are_zarr_and_hold_the_corpus(old):
    documents = []
    for store in old.prepared().stores:
        group = zarr.open_group(store.path, mode="r")
        tokens, offsets = group["tokens"][:], group["offsets"][:]
        for start, end in pairwise(offsets):
            documents.append(bytes(tokens[start : end - 1].tolist()).decode())
    rows = Path("corpus.jsonl").read_text().splitlines()
    assert sorted(documents) == sorted(json.loads(row)["text"] for row in rows)


def test_the_same_command_finds_and_resumes_it_on_another_layout(old):
    assert run("recipe.py", OVERRIDES).path == old.path
    assert_finished_as_it_did_then(old)


def test_ranks_resume_it_from_its_own_config_and_stores(old):
    Path("corpus.jsonl").unlink()
    Path("recipe.py").unlink()
    assert spawn(stage.main, 2, ["train", str(old.path)]) == [0, 0]
    assert_finished_as_it_did_then(old)


def test_commands_read_it(old):
    lines = ["runs runs", f"show {old.path}", f"eval {old.path}", f"export {old.path} exported"]
    shell().must("\n".join(f"treadle {line}" for line in lines), Path.cwd())
    assert Path("exported/config.json").exists()
