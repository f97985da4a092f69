import shutil
from types import SimpleNamespace

import pytest

import cluster_recipe
import tiny
from treadle import RunFolder, testing


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return cluster_recipe.write_corpus(tmp_path_factory.mktemp("text") / "corpus")


@pytest.fixture(scope="session")
def matches_local(corpus, tmp_path_factory):
    """Asserts that a run's record is that of one uninterrupted process."""
    place = f"run.dir={tmp_path_factory.mktemp('local') / 'run'}"
    expected = tiny.record(testing.run(cluster_recipe.FILE, [corpus, place]))

    def compare(folder):
        found = tiny.record(folder)
        assert [row["step"] for row in found] == list(range(11))
        for ours, theirs in zip(found, expected, strict=True):
            assert ours == pytest.approx(theirs, abs=1e-5, rel=0)
        gap = max(abs(a[k] - b[k]) for a, b in zip(found, expected, strict=True) for k in a)
        print(f"largest difference from the local run: {gap:.1e}")

    return compare


@pytest.fixture
def site(tmp_path, corpus, monkeypatch):
    """A copy of the recipe, with a run folder, a cache and switches of its own."""
    (switches := tmp_path / "switches").mkdir()
    monkeypatch.setenv("SWITCHES", str(switches))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)
    recipe = shutil.copy(cluster_recipe.FILE, tmp_path / "experiment.py")
    run = RunFolder(tmp_path / "run")
    overrides = [corpus, f"run.dir={run.path}", f"run.cache={tmp_path / 'cache'}"]
    return SimpleNamespace(recipe=recipe, overrides=overrides, run=run, switches=switches)
