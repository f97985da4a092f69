"""A run that began before a correction resumes as it began. A new one gets the correction."""

import json
import shutil

import pytest

import commands_here
import hf_models as hf
import tiny
import tokenizer_classes as classes
from treadle import Config, Job, Plan, Refused, testing
from treadle_plugins.tokenizers import codec
from treadle_tools.preflight import parent


def begun(folder, *overrides):
    """The arguments of a prepared run, whose records are made to look like an older Treadle's."""
    arguments = [tiny.FILE, *overrides, f"run.dir={folder}"]
    job = Job(Config.resolve(arguments[0], arguments[1:]))
    job.prepare()
    job.record()
    for name, key in (("manifest.json", "reading"), ("model/treadle_model.json", "strict")):
        if (file := folder / name).exists():
            record = json.loads(file.read_text())
            del record[key]
            file.write_text(json.dumps(record))
    return job, arguments


@pytest.mark.parametrize(
    ("name", "added", "said"),
    [
        ("BertTokenizer", ["netlist"], "would get other tokens"),
        ("BertJapaneseTokenizer", [], "would be refused"),
    ],
)
def test_a_run_keeps_its_tokenizer(name, added, said, tmp_path):
    source = classes.save(tmp_path / "in", None, "pieces", do_lower_case=False)
    first, arguments = begun(tmp_path / "run", "tokenizer=hf", f"tokenizer.path={source}")
    shutil.rmtree(source)
    classes.save(source, name, "pieces", added, do_lower_case=False)  # What was overlooked.
    assert said in commands_here.treadle("prepare", *arguments).err
    again = Job(first.config)
    again.prepare()
    assert again.fingerprints == first.fingerprints


def test_a_run_keeps_weights_that_a_new_one_refuses(tmp_path):
    hf.save("llama", source := tmp_path / "in")
    first, arguments = begun(tmp_path / "run", "model=llama", f"model.pretrained={source}")
    (source / "adapter_config.json").write_text("{}")
    again = Job(first.config)
    again.prepare()
    assert again.fingerprints == first.fingerprints
    with pytest.raises(Refused, match="adapter"):
        Job(Config.resolve(tiny.FILE, [*arguments[1:-1], f"run.dir={tmp_path / 'new'}"])).prepare()


def test_a_run_can_branch_from_one_with_an_older_unigram_tokenizer(tmp_path, monkeypatch):
    (source := tmp_path / "mine.model").write_bytes(classes.sentencepiece_model("unigram"))
    tokenizer = ["tokenizer=hf", f"tokenizer.path={source}"]
    with monkeypatch.context() as older:
        older.setattr(codec, "reachable", lambda *_: [])
        first, arguments = begun(tmp_path / "run", *tokenizer, "train.steps=1")
    framing = first.folder.tokenizer / "treadle_tokenizer.json"
    framing.write_text(json.dumps({"format": 1, "start": None, "end": "</s>"}))
    assert testing.run(tiny.FILE, arguments[1:]).state() == "done"
    branch = [f"run.parent={first.folder.path}", "optimizer.lr=1e-9"]  # No jump to warn of.
    child = Plan.of(Config.resolve(tiny.FILE, [*tokenizer, *branch]))
    (finding,) = parent.fits(child)
    assert finding.level == "warning" and "older Treadle" in finding.message
