"""What a run takes over from `run.parent`."""

import json
import shutil

import pytest

import faulty
import tiny
from treadle import Refused
from treadle.testing import run, sample_documents


def corpus(folder, name, documents):
    (file := folder / name).write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
    return ["data=text", f"data.paths={file}", "data.split=90,10"]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    data = corpus(folder, "first.jsonl", sample_documents(40))
    fitted = ["tokenizer=bpe", "tokenizer.vocab_size=300"]
    return run(faulty.FILE, [*data, *fitted, f"run.root={folder}"]), data, fitted


def test_weights_start_a_run_at_step_0_with_the_parents_tokenizer(parent, tmp_path):
    folder, data, _ = parent
    copy = shutil.copytree(folder.path, tmp_path / "parent")
    command = [*data, "tokenizer=bpe", f"run.parent={copy}", "run.inherit=weights", "train.steps=4"]
    child = run(faulty.FILE, [*command, *faulty.fault("SIGTERM", step=2)])
    first, second, *_ = child.metrics()
    assert (first["step"], first["val/loss"]) == (0, tiny.series(folder, "val/loss")[-1])
    assert second["train/tokens"] == 8 * 16
    assert child.manifest()["fingerprints"] == folder.manifest()["fingerprints"]
    shutil.rmtree(copy)
    assert run(faulty.FILE, command).status()["step"] == 4


def test_a_branch_on_new_files_keeps_the_fitted_tokenizer(parent, tmp_path):
    folder, _, fitted = parent
    data = corpus(tmp_path, "second.jsonl", [text.upper() for text in sample_documents(40)])
    command = [*data, *fitted, f"run.parent={folder.path}", "train.steps=14"]
    ours, theirs = (f.manifest()["fingerprints"] for f in (run(faulty.FILE, command), folder))
    assert ours["tokenizer"] == theirs["tokenizer"] and ours["data"] != theirs["data"]
    with pytest.raises(Refused, match="another tokenizer"):
        run(faulty.FILE, [*command, "tokenizer.vocab_size=320"])
