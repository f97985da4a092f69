"""lm-eval's tasks give what they give with its own Hugging Face back end."""

import json

import pytest
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import chats
import hf_models
import scored
import treadle
from treadle import Refused

CHOICES = {
    "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer",
    "num_fewshot": 1,
}  # fmt: skip
WRITING = {
    "output_type": "generate_until", "doc_to_target": "{{choices[0]}}",
    "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
    "metric_list": [{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
}  # fmt: skip
ROLLING = {"output_type": "loglikelihood_rolling", "doc_to_target": "context"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    hf_models.save("llama", folder / "model", max_position_embeddings=256)
    chats.write(folder / "quiz.jsonl", scored.questions(10))
    return folder


def define(folder, definition):
    data = {"data_files": {"test": str(folder / "quiz.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    text = json.dumps({"task": "quiz", "doc_to_text": "context", **common, **definition})
    (folder / "quiz.yaml").write_text(text)
    return str(folder / "quiz.yaml")


@pytest.mark.parametrize("definition", [CHOICES, WRITING, ROLLING], ids=lambda d: d["output_type"])
def test_metrics_and_responses_are_those_of_its_own_back_end(definition, folder):
    file, items = define(folder, definition), folder / "items.jsonl"
    ours = treadle.evaluate(folder / "model", task=file, items=items).tasks["quiz"]
    theirs = simple_evaluate(
        HFLM(str(folder / "model"), device="cpu"),
        tasks=[file],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=1 if definition is CHOICES else 0,
    )
    figures = theirs["results"]["quiz"]
    assert {f"{name},none" for name in ours.metrics} == {
        key for key in figures if key.endswith(",none") and "_stderr" not in key
    }
    for name, estimate in ours.metrics.items():
        assert estimate.value == pytest.approx(figures[f"{name},none"], rel=1e-3)
    if definition is CHOICES:
        assert ours.metrics["acc"].stderr == pytest.approx(figures["acc_stderr,none"])
    for line, sample in zip(items.read_text().splitlines(), theirs["samples"]["quiz"], strict=True):
        for [got], [expected] in zip(json.loads(line)["responses"], sample["resps"], strict=True):
            assert got == pytest.approx(expected, abs=1e-3)


def test_a_name_is_looked_up_in_its_catalogue(folder, monkeypatch):
    """Its real catalogue takes seconds to index, and its tasks download their data."""
    define(folder, CHOICES)
    small = TaskManager(include_path=folder, include_defaults=False)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda **_: small)
    assert treadle.evaluate(folder / "model", ["task.limit=3"], task="quiz").tasks["quiz"].n == 3
    with pytest.raises(Refused, match=r"no file, plugin or task of lm-eval.*mean 'quiz'"):
        treadle.evaluate(folder / "model", task="quizz")


def test_a_task_that_samples_is_refused(folder):
    file = define(folder, WRITING | {"generation_kwargs": {"do_sample": True, "temperature": 1}})
    with pytest.raises(Refused, match="samples its answers"):
        treadle.evaluate(folder / "model", task=file)
