"""Recipe files: loading, deriving, their own components, and the run's identity."""

import shutil
import subprocess
import sys

import pytest

import tiny
from treadle import Config, Refused, RunFolder
from treadle.testing import run

HEAD = """\
from hydra_zen import builds
from treadle import Recipe, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import Llama
"""
OWN_SCHEDULE = """\
import tiny, treadle
from beside import HALF

class Flat(treadle.Schedule):
    def __init__(self, share: float = HALF):
        self.share = share

    def factor(self, step, steps):
        from later.deep import ONE

        return self.share * ONE

recipe = tiny.recipe.replace(schedule=treadle.conf(Flat)()).override("train.steps=2")
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_neighbours(folder):
    write(folder / "beside.py", "HALF = 0.5")
    write(folder / "later/deep.py", "from .one import ONE")
    write(folder / "later/one.py", "ONE = 1")
    write(folder / "unused.py", "")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("recipe = Recipe(model=conf(Llama)(layer=2))", ["line 5", "'layers'"]),
        ("recipe = Recipe(train=Train(step=2))", ["line 5", "'steps'"]),
        ("recipe = Recipe(modle='gpt')", ["line 5", "'model'"]),
        ("from treadle_plugins.models import Lama", ["line 5", "'Llama'"]),
        ("recipe = Recipe(model=conf(Llama))", ["model", "conf(Llama)()"]),
        ("recipe = Recipe(train=5)", ["train", "Train(...)"]),
        ("x = 1 / 0", ["line 5", "ZeroDivisionError"]),
        ("import json; json.loads('')", ["line 5", "(raised in ", "decoder.py, line "]),
        ("recipe = (", ["line 5"]),
        ("mine = Recipe()", ["recipe = mine"]),
        ("recipe = Recipe(model=conf(Llama)(layers='two'))", ["model.layers", "'two'"]),
        ("recipe = Recipe(model=conf(Text)())", ["model", "treadle.Model"]),
        ("recipe = Recipe(train=Train(steps=1, epochs=1))", ["only one of"]),
    ],
)
def test_mistakes_name_their_line_or_key(tmp_path, body, words):
    with pytest.raises(Refused) as caught:
        Config.resolve(write(tmp_path / "r.py", HEAD + body))
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize(
    "spelling",
    [
        "builds(Llama, layers=3)",
        "builds(Llama, layers=3, populate_full_signature=True)",
        "builds(Llama, builds_bases=(conf(Llama)(layers=3),))",
        "Llama(layers=3)",
    ],
)
def test_spellings_of_a_slot_give_one_config(tmp_path, spelling):
    trees = [
        Config.resolve(write(tmp_path / "r.py", f"{HEAD}recipe = Recipe(model={model})")).tree
        for model in ("conf(Llama)(layers=3)", spelling)
    ]
    assert trees[0] == trees[1]
    assert trees[0]["model"]["_plugin_"] == "treadle:llama"


def test_a_derived_recipe_keeps_its_base_and_the_base_s_folder(tmp_path):
    write(tmp_path / "lib/first.py", HEAD + "recipe = Recipe(data=builds(Text, paths=['a.txt']))")
    derived = "from lib.first import recipe as base\nrecipe = base.override('data.field=body')\n"
    derived += "assert not hasattr(base.data, 'field')"
    data = Config.resolve(write(tmp_path / "second.py", derived)).tree["data"]
    assert (data["paths"], data["field"]) == ([str(tmp_path / "lib/a.txt")], "body")


def test_the_hash_survives_moving_the_checkout(tmp_path, monkeypatch):
    body = "recipe = Recipe(data=conf(Text)(paths=['../data/a.txt', '/corpora/b.txt']))"
    write(tmp_path / "here/recipes/r.py", HEAD + body)
    shutil.copytree(tmp_path / "here", tmp_path / "deeper/there")
    names = set()
    for checkout in ("here", "deeper/there"):
        monkeypatch.chdir(tmp_path / checkout)
        names.add(Config.resolve("recipes/r.py", ["data.test_paths=data/t.txt"]).dir.name)
    assert len(names) == 1


@pytest.mark.parametrize(
    ("override", "same"),
    [
        ("launcher.devices=4", True),
        ("strategy=fsdp2", True),
        ("train.micro_batch=1", True),
        ("train.log_every=7", True),
        ("~callbacks.progress", True),
        ("optimizer.weight_decay=0.1", True),  # The default.
        ("optimizer.lr=1", False),
        ("run.seed=1", False),
        ("schedule=wsd", False),
    ],
)
def test_only_what_changes_results_changes_the_folder(override, same):
    assert (Config.resolve(tiny.FILE, [override]).dir == Config.resolve(tiny.FILE).dir) is same


def test_ranks_run_the_components_that_a_recipe_defines(tmp_path):
    write_neighbours(tmp_path)
    folder = run(write(tmp_path / "own.py", OWN_SCHEDULE))
    assert tiny.series(folder, "train/lr") == [1.5e-3] * 2
    assert {f.stem for f in folder.path.glob("recipe/**/*.py")} == {"own", "beside", "deep", "one"}


def test_a_run_that_moves_with_its_project_finds_the_files_that_its_recipe_reads(tmp_path):
    write_neighbours(tmp_path / "old")
    write(tmp_path / "old/notes.txt", "")
    reading = "import pathlib\npathlib.Path(__file__).with_name('notes.txt').read_text()\n"
    run(write(tmp_path / "old/own.py", reading + OWN_SCHEDULE), [f"run.dir={tmp_path}/old/runs/a"])
    (tmp_path / "old").rename(tmp_path / "new")
    assert Config.read(tmp_path / "new/runs/a").build("schedule").share == 0.5


def test_a_script_that_calls_train_needs_no_main_guard(tmp_path):
    write_neighbours(tmp_path)
    preamble = f"import sys; sys.path.append({tiny.FILE.removesuffix('tiny.py')!r})\n"
    script = write(tmp_path / "go.py", f"{preamble}{OWN_SCHEDULE}print(treadle.train(recipe).path)")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    (line,) = done.stdout.splitlines()
    assert tiny.series(RunFolder(tmp_path / line), "train/lr") == [1.5e-3] * 2


def test_a_folder_that_holds_another_run_is_refused_with_the_differences(tmp_path):
    place = [f"run.dir={tmp_path / 'run'}", "train.steps=1"]
    run(tiny.FILE, place)
    with pytest.raises(Refused, match=r"optimizer.lr: 0.003 there, 0.5 here"):
        run(tiny.FILE, [*place, "optimizer.lr=0.5"])


def test_two_runs_that_are_open_at_once_each_build_their_own_classes(tmp_path):
    text = """
from treadle import Recipe, Schedule

class Own(Schedule):
    def factor(self, step, steps):
        return RATE

recipe = Recipe(schedule=Own)
"""
    configs = []
    for rate in ("0.25", "0.5"):
        (folder := tmp_path / rate / "recipe").mkdir(parents=True)
        (folder / "mine.py").write_text(text.replace("RATE", rate))
        (folder.parent / "config.yaml").write_text(Config.resolve(folder / "mine.py").to_yaml())
        configs.append(Config.read(folder.parent))
    (tmp_path / "live.py").write_text(text.replace("RATE", "1.0"))
    configs.append(Config.resolve(tmp_path / "live.py"))
    Config.read(tmp_path / "0.25")
    factors = [config.build("schedule").factor(1, 1) for config in [*reversed(configs), *configs]]
    assert factors == [1.0, 0.5, 0.25, 0.25, 0.5, 1.0]


def test_a_run_folder_is_named_as_such_unless_a_recipe_has_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "quickstart"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").touch()
    with pytest.raises(Refused, match="first is a run folder"):
        Config.resolve("first", [])
    assert Config.resolve("quickstart", []).tree["model"]
