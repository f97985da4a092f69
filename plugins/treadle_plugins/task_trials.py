"""Tiny settings with which the kit tries the tasks, and the callback that runs them."""

import json
from pathlib import Path

from treadle import conf
from treadle.testing import Trial
from treadle_plugins import callbacks, tasks

_TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


def task_trials(folder: Path, documents: list[str]) -> list[Trial]:
    file, template, harness = (folder / name for name in ("quiz.jsonl", "quiz.jinja", "quiz.yaml"))
    rows = [
        {"context": text[:6], "choices": [text[6:9], text[9:13]], "answer": 0, "text": text[:20]}
        for text in documents[:6]
    ]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    template.write_text(_TEMPLATE, "utf-8")
    path = str(file)
    definition = {
        "task": "quiz", "dataset_path": "json", "test_split": "test",
        "dataset_kwargs": {"data_files": {"test": path}, "cache_dir": str(folder / "datasets")},
        "output_type": "multiple_choice",
        "doc_to_text": "context", "doc_to_choice": "choices", "doc_to_target": "answer",
    }  # fmt: skip
    harness.write_text(json.dumps(definition), "utf-8")
    chats = conf(tasks.Chats)(
        path=path, prompt="context", reply="text", template=str(template), max_tokens=2
    )
    return [
        Trial(conf(tasks.MultipleChoice)(path=path, shots=1)),
        Trial(conf(tasks.LastWord)(path=path)),
        Trial(conf(tasks.Generated)(path=path, max_tokens=2)),
        Trial(conf(tasks.Documents)(path=path)),
        Trial(chats),
        Trial(conf(tasks.LMEval)(path=str(harness), shots=1)),
        Trial(conf(callbacks.Benchmarks)(tasks=(path,))),
    ]
