"""What someone who comes from another tool types first gets advice that works."""

from dataclasses import replace
from pathlib import Path

import pytest

import hf_models
import tiny
from commands_here import treadle
from treadle import Refused, RunFolder, generate
from treadle.testing import run
from treadle_plugins.datasets.chats.prompting import Prompter
from treadle_plugins.tokenizers.codec import JsonCodec


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("first")
    return run(tiny.recipe, ["train.steps=1", f"run.dir={root}/a", f"run.cache={root}/cache"])


def test_a_run_folder_is_opened_by_its_name_as_text(trained):
    folder = RunFolder(str(trained.path))
    assert folder == trained and folder.status()["step"] == 1


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("train ./a", "repeat the command that began it"),
        ("generate a hello", "--prompt hello"),
        ("generate a:best", "`a --checkpoint best`"),
        ("export a/checkpoints/step-00000001 out", "`a --checkpoint 1`"),
        ("merge a a/checkpoints/step-00000001 --out out", "a:1` for `treadle merge`"),
        ("merge a:all --out out", "has kept only a:1"),
        ("show quickstart launcher.gpus=2", "use launcher.devices"),
    ],
)
def test_a_mistake_names_what_was_meant(trained, monkeypatch, arguments, advice):
    monkeypatch.chdir(trained.path.parent)
    assert advice in treadle(*arguments.split(), expect=2).err
    assert not Path("out").exists()


def test_a_list_of_prompts_is_refused(trained):
    with pytest.raises(Refused, match="a call for each prompt"):
        generate(trained, ["a", "b"])


def test_chat_blames_the_models_template_and_not_a_key_of_training():
    definition = hf_models.CODEC.definition
    endless = {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    with pytest.raises(Refused, match=r"^This model can't chat: the chat template"):
        Prompter(JsonCodec(replace(definition, config={**definition.config, **endless})))
