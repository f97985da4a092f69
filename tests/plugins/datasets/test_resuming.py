"""A run goes on when its corpus moves, or when Treadle has come to read that corpus differently."""

import logging
import shutil
from pathlib import Path

import pytest

from treadle import Job, Refused
from treadle.config.resolved import Config
from treadle.console import log
from treadle_plugins.datasets import text

STORED = Path(__file__).parents[2] / "compatibility" / "format1"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run that release 20bb356 stopped half way, in the working directory."""
    place = shutil.copytree(STORED, tmp_path / "stored")
    for name in ("config.yaml", "data.json", "manifest.json"):
        for file in place.glob(f"runs/*/{name}"):
            file.write_text(file.read_text().replace("/stored-run", str(place)))
    monkeypatch.chdir(place)
    return next((place / "runs").iterdir())


@pytest.fixture
def warnings():
    handler, said = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: said.append(record.getMessage())
    log.addHandler(handler)
    yield said
    log.removeHandler(handler)


def prepared(run, *overrides):
    job = Job(Config.resolve("recipe.py", ["run.cache=cache", f"run.dir={run}", *overrides]))
    job.check()
    job.prepare()
    return job


def test_a_moved_corpus_is_the_same_run_unless_it_changed(run, warnings):
    Path("corpus.jsonl").rename("moved.jsonl")
    job = prepared(run, "data.paths=moved.jsonl")
    assert job.fingerprints["data"] == job.folder.prepared().fingerprint
    assert not any("began with" in each for each in warnings)
    with pytest.raises(Refused, match=r"different run:\n  data\.skip_bad"):
        prepared(run, "data.paths=moved.jsonl", "data.skip_bad=true")
    with Path("moved.jsonl").open("a") as corpus:
        corpus.write('{"text": "One more."}\n')
    with pytest.raises(Refused, match="The data changed"):
        prepared(run, "data.paths=moved.jsonl")


@pytest.mark.parametrize(
    ("correction", "fate"),
    [
        (lambda field, record: [record.value[field].upper()], "would find other documents"),
        (lambda field, record: [record.bad("a fault", "rows")], "would be refused"),
    ],
)
def test_a_corrected_reader_lets_a_run_end_as_it_began(
    run, warnings, monkeypatch, correction, fate
):
    monkeypatch.setattr(text, "texts_in", correction)
    job = prepared(run)
    assert job.plan.prepared.stores == job.folder.prepared().stores
    assert any("the data that it began with" in each and fate in each for each in warnings)
    shutil.rmtree("cache")
    with pytest.raises(Refused, match=r"older Treadle|a fault"):
        prepared(run)
