"""Another package's commands and stages, and its plugins that share a newer built-in's name."""

import pytest

import tiny
from clusters import needs_slurm, until
from commands_here import treadle
from treadle import Config, Refused, RunFolder, conf
from treadle.config import registry
from treadle.testing import Trial, check_plugin
from treadle_plugins.callbacks import Spikes
from treadle_tools import scheduled
from warm_shell import shell

FILES = {
    "edge_broken.py": "raise RuntimeError('half installed')\n",
    "edge_parts.py": '''
import shutil
from treadle import Callback, Stage

def hello(name: str):
    """Greets."""
    print(f"Hello, {name}")

class Note(Stage):
    def run(self, folder):
        with (folder.path.parent / "notes").open("a") as file:
            print(type(self).__name__, folder.status()["stages"], file=file)

class Flaky(Note):
    after = ("note",)

    def run(self, folder):
        super().run(folder)
        assert not (folder.path.parent / "fail").exists()

class Once(Stage):
    def run(self, folder):
        (folder.path / "made").mkdir()

class Tidy(Stage):
    def run(self, folder):
        shutil.rmtree(folder.checkpoints.path, ignore_errors=True)

class Spikes(Callback): ...
''',
    "edge-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: edge\nVersion: 1.0\n",
    "edge-1.0.dist-info/entry_points.txt": """
[treadle.commands]
hello = edge_parts:hello
train = edge_parts:hello
broken = edge_broken:command
[treadle.stages]
note = edge_parts:Note
flaky = edge_parts:Flaky
export = edge_broken:Stage
broken = edge_broken:Stage
[treadle.callbacks]
spikes = edge_parts:Spikes
""",
}
STAGES = "run.stages=flaky,note,prepare,train"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (file := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    registry.forget()
    yield tmp_path / "site"
    registry.forget()


def test_a_broken_command_spoils_only_itself():
    assert treadle("hello", "you").out == "Hello, you\n"
    listed = treadle("--help").out
    assert all(name in listed for name in ("broken", "hello", "edge:train", "sweep"))
    assert "The same command resumes them." in " ".join(listed.split())
    said = treadle("broken", expect=2).err
    assert "edge 1.0" in said and "half installed" in said
    assert "Did you mean 'hello'" in treadle("helo", expect=2).err


def test_the_first_commands_and_stages_keep_their_names():
    assert "RECIPE" in treadle("train", "--help").out
    assert treadle("edge:train", "you").out == "Hello, you\n"
    assert registry.find("stage", "export").package == "treadle"


def test_a_newer_built_in_yields_its_bare_name():
    def chosen(recipe, *overrides):
        return Config.resolve(recipe, overrides).tree["callbacks"]["guard"]["_plugin_"]

    assert chosen(tiny.recipe, "+callbacks.guard=spikes") == "edge:spikes"
    assert chosen(tiny.recipe.replace(callbacks={"guard": "spikes"})) == "edge:spikes"
    assert [plugin.package for plugin in registry.search("spikes")] == ["edge"]
    assert chosen(tiny.recipe, "+callbacks.guard=treadle:spikes") == "treadle:spikes"
    assert chosen(tiny.recipe.replace(callbacks={"guard": conf(Spikes)()})) == "treadle:spikes"


@pytest.mark.parametrize(
    ("stage", "words"), [("noet", "Did you mean 'note'"), ("broken", "half installed")]
)
def test_a_bad_stage_is_refused_before_training(stage, words, tmp_path):
    assert words in treadle("train", tiny.FILE, f"run.stages=train,{stage}", expect=2).err
    assert not (tmp_path / "runs").exists()


def test_stages_run_in_order_and_only_a_failed_one_again(site, tmp_path):
    command = f"treadle train {tiny.FILE} {STAGES} run.dir=run"
    script = f"touch fail; if {command} 2>said; then exit 1; fi; rm fail; {command}; {command}"
    shell().must(script, tmp_path, site)
    last = (tmp_path / "said").read_text().splitlines()[-1]
    assert "The flaky stage ended with status 1. The same command tries it again" in last
    assert (tmp_path / "notes").read_text().splitlines() == [
        "Note ['train']",
        "Flaky ['train', 'note']",
        "Flaky ['train', 'note']",
    ]
    folder = RunFolder(tmp_path / "run")
    folder.checkpoints.select("last").verify()
    assert folder.status()["stages"] == ["train", "note", "flaky"]
    assert len(folder.manifest()["attempts"]) == 1


@needs_slurm
def test_a_stage_is_a_job_of_its_own_under_slurm(tmp_path):
    slurm = ["launcher=slurm", "launcher.gpu=cpu", "launcher.prepare_shards=1"]
    treadle("train", tiny.FILE, "run.stages=train,note", *slurm, f"run.dir={tmp_path / 'run'}")
    folder = RunFolder(tmp_path / "run")
    until(lambda: scheduled.state_of(folder) not in scheduled.ACTIVE, 500)
    assert (tmp_path / "notes").read_text() == "Note ['train']\n"
    assert folder.status()["stages"] == ["train", "note"]
    assert folder.logs / "slurm-note.log" in scheduled.logs_of(folder)


def test_the_kit_finds_a_stages_faults(site):
    parts = __import__("edge_parts")
    for stage, check in ((parts.Once, "can be retried"), (parts.Tidy, "runs after training")):
        assert [r.check for r in check_plugin(Trial(conf(stage)())).failures] == [check]


def test_the_kit_finds_a_commands_faults():
    def unreadable(values: list[tuple[int, int]]):
        """Has a type that no command line can give."""

    def refusing():
        raise Refused("no.")

    assert [r.check for r in check_plugin(Trial(unreadable)).failures] == ["prints its help"]
    outcomes = {r.check: r.outcome for r in check_plugin(Trial(refusing, arguments=[])).results}
    assert (outcomes["says what it does"], outcomes["runs"]) == ("warning", "failed")
