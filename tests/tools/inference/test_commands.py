"""`eval`, `generate` and `export` against transformers, after the run's origins are gone."""

import json
import math
import os
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

import hf_models as hf
import tiny
import treadle as api
from treadle import Job, RunFolder
from treadle.cli import main
from treadle.job.stages import run_stage
from treadle.testing import run
from treadle_tools.inference.generation import Sampling, TextGenerator
from treadle_tools.inference.trained import Trained

WORDS = ["wire", "clock", "reset", "naïve", "assign", "module", "end", "€"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """An extended Llama, trained under TP. Its best checkpoint, by the highest rate, is step 2."""
    root, rng = tmp_path_factory.mktemp("job"), random.Random(0)
    hf.save("llama", root / "base", max_position_embeddings=48)
    rows = ({"body": " ".join(rng.choices(WORDS, k=12))} for _ in range(100))
    (root / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    folder = run(tiny.FILE, [
        "data=text", f"data.paths={root / 'corpus.jsonl'}", "data.field=body",
        "data.split=80,10,10", f"run.cache={root / 'cache'}", f"run.dir={root / 'run'}",
        "tokenizer=extended", f"tokenizer.base={root / 'base'}", "tokenizer.new_tokens=8",
        "model=llama", f"model.pretrained={root / 'base'}", "schedule.warmup=2", "train.steps=6",
        "launcher.devices=2", "strategy=tp",
        "callbacks.checkpoint.keep_best=1", "callbacks.checkpoint.metric=train/lr",
        "callbacks.checkpoint.mode=max", "run.stages=prepare,train,eval,export",
    ])  # fmt: skip
    (root / "base").rename(root / "moved")
    shutil.rmtree(root / "cache")
    run_stage("export", folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder.path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.path / "export")
    return SimpleNamespace(
        root=root, folder=folder, run=folder.path, model=model, tokenizer=tokenizer
    )


@pytest.fixture
def treadle(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return err if status else json.loads(out) if "--json" in arguments else out

    return call


def test_eval_repeats_the_runs_own_figures(job, treadle):
    last = treadle("eval", job.run, "--json")
    for name in ("loss", "bits_per_byte"):
        assert last[name] == pytest.approx(tiny.series(job.folder, f"val/{name}")[-1], rel=1e-5)
    assert last["perplexity"] == pytest.approx(math.exp(last["loss"]))
    assert treadle("eval", job.run, "--split", "test", "--json")["loss"] != last["loss"]
    assert treadle("eval", job.run, "--tokens", 16, "--json")["loss"] != last["loss"]
    assert treadle("eval", job.run, "--checkpoint", "best").startswith("step 2, validation: loss")


def test_the_starting_model_needs_its_origin(job, treadle):
    assert "no folder" in treadle("eval", job.run, "--checkpoint", "start", status=2)
    shutil.copytree(job.root / "moved", job.root / "base")
    try:
        start = treadle("eval", job.run, "--checkpoint", "start", "--json")
    finally:
        shutil.rmtree(job.root / "base")
    assert start["loss"] == pytest.approx(tiny.series(job.folder, "val/loss")[0], rel=1e-5)


def test_eval_on_other_files_is_transformers_loss_over_their_bytes(job, treadle, tmp_path):
    text, file = "wire naïve € clock reset", tmp_path / "it's, a ${file}.jsonl"
    file.write_text(json.dumps({"body": text}))
    got = treadle("eval", job.run, "--data", file, "train.seq_len=40", "--json")
    ids = torch.tensor([[*job.tokenizer.encode(text), job.tokenizer.eos_token_id]])
    loss = job.model(ids, labels=ids).loss.item()
    size = len(job.tokenizer.decode(ids[0, 1:-1]).encode())
    assert got["loss"] == pytest.approx(loss, rel=1e-5)
    assert got["bits_per_byte"] == pytest.approx(
        loss * (ids.shape[1] - 1) / math.log(2) / size, rel=1e-5
    )


def test_eval_refuses_bad_input(job, treadle, tmp_path):
    assert "It has: last, best" in treadle("eval", job.run, "--checkpoint", 99, status=2)
    assert "not a run folder" in treadle("eval", tmp_path, status=2)
    assert "absent.jsonl" in treadle("eval", job.run, "--data", tmp_path / "absent.jsonl", status=2)
    assert "model.layers" in treadle("eval", job.run, "model.layers=1", status=2)
    assert "48 positions" in treadle("eval", job.run, "train.seq_len=64", status=2)


def test_the_stages_are_recorded(job):
    run_stage("eval", job.folder)
    record = json.loads((job.run / "eval.json").read_text())
    assert (record["format"], record["step"], list(record["splits"])) == (
        1,
        6,
        ["validation", "test"],
    )
    assert Job(job.folder.config()).remaining_stages() == []


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_generation_is_transformers(job, treadle, penalty):
    options = ["--temperature", 0, "--max-tokens", 30, "--repetition-penalty", penalty]
    got = treadle("generate", job.run, "train.precision=fp32", "--prompt", "wire clock", *options)
    ids = torch.tensor([job.tokenizer.encode("wire clock")])
    expected = job.model.generate(ids, max_new_tokens=30, repetition_penalty=penalty)[0]
    assert len(expected) > 20
    assert got == job.tokenizer.decode(expected, skip_special_tokens=True) + "\n"


def test_the_cache_changes_nothing_also_past_the_context(job):
    cached, plain = (TextGenerator(Trained.open(job.folder, "last"), seed=1) for _ in range(2))
    plain._attentions, lengths = [], []
    embedding = cached._engine.root.network.embedding
    embedding.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    sampling = Sampling(max_tokens=60, temperature=0.5, top_k=5)
    tokens = list(cached.tokens([1, 2, 3], sampling))
    assert len(tokens) == 60 and tokens == list(plain.tokens([1, 2, 3], sampling))
    assert lengths == [3, *[1] * 45, 24, *[1] * 13]


def test_sampling_follows_its_options(job, treadle):
    def sample(*options):
        return treadle("generate", job.run, "--max-tokens", 12, "--json", *options)["continuations"]

    assert sample("--seed", 1) == sample("--seed", 1) != sample("--seed", 2)
    assert len(set(sample("--samples", 3))) == 3
    assert sample("--top-k", 1) == sample("--top-p", 0.001) == sample("--temperature", 0)
    assert "sees only 48" in treadle("generate", job.run, "--prompt", "x" * 49, status=2)
    assert "finite" in treadle("generate", job.run, "--temperature", "inf", status=2)


def test_export_replaces_only_its_own_files(job, treadle, tmp_path):
    out = tmp_path / "new" / "out"
    assert treadle("export", job.run, out, "--checkpoint", "best", "--json")["step"] == 2
    best = hf.stored_tensors(out)["lm_head.weight"].clone()
    assert best.shape == (hf.CODEC.size + 8, 32)
    (out / "README.md").write_text("mine")
    files = treadle("export", job.run, out, "--dtype", "bf16", "--json")["files"]
    assert {file.name for file in out.iterdir()} == {*files, "README.md", "treadle_export.json"}
    assert torch.equal(
        hf.stored_tensors(out)["lm_head.weight"], job.model.lm_head.weight.bfloat16()
    )
    assert not torch.equal(best, job.model.lm_head.weight)
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode

    before = sorted(job.root.rglob("*"))
    for taken in (job.root / "moved", job.run, job.root / "corpus.jsonl"):
        assert "not written by" in treadle("export", job.run, taken, status=2)
    assert "began with" in treadle("export", job.run, job.root / "base", status=2)
    assert sorted(job.root.rglob("*")) == before


def test_a_failed_export_leaves_the_earlier_one_whole(job, treadle, tmp_path, monkeypatch):
    out = shutil.copytree(job.run / "export", tmp_path / "out")
    before = {file.name: file.read_bytes() for file in out.iterdir()}

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(hf.CODEC.definition), "save", full)
    assert "No space" in treadle("export", job.run, out, "--checkpoint", 2, status=1)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before
    treadle("export", job.run, tmp_path / "fresh", status=1)
    assert not (tmp_path / "fresh").exists()


def test_a_damaged_checkpoint_is_not_exported(job, treadle, tmp_path):
    copy = RunFolder(shutil.copytree(job.run, tmp_path / "run"))
    file = next(copy.checkpoints.select("last").path.glob("model-*"))
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    assert "damaged" in treadle("export", copy.path, tmp_path / "out", status=2)


def test_an_encoder_is_evaluated_but_does_not_generate(treadle):
    folder = run(tiny.FILE, ["model=bert", "model.layers=1", "model.width=32", "objective=mlm"])
    for which, index in (("start", 0), ("last", -1)):
        got = treadle("eval", folder.path, "--checkpoint", which, "--json")
        assert got["loss"] == pytest.approx(tiny.series(folder, "val/loss")[index], rel=1e-5)
    assert got["bits_per_byte"] is None
    assert "encoder" in treadle("generate", folder.path, status=2)


def test_a_run_is_usable_where_its_callbacks_are_not_installed(job, treadle, tmp_path):
    config = shutil.copytree(job.run, tmp_path / "copy") / "config.yaml"
    config.write_text(config.read_text().replace("treadle:progress", "gone:progress"))
    (tmp_path / "a.txt").write_text("wire clock reset")
    arguments = ["--data", tmp_path / "a.txt", "train.seq_len=8", "--json"]
    assert treadle("eval", config.parent, *arguments) == treadle("eval", job.run, *arguments)


def test_python_gets_what_the_commands_print(job, treadle, tmp_path):
    scores = api.evaluate(job.folder, {"train.seq_len": 8}, checkpoint=2)
    assert scores.to_dict() == treadle(
        "eval", job.run, "train.seq_len=8", "--checkpoint", 2, "--json"
    )
    assert scores.step == 2 and scores.perplexity == pytest.approx(math.exp(scores.loss))
    assert api.evaluate(job.run, data=job.root / "corpus.jsonl", tokens=16).split is None

    pieces = []
    written = api.generate(
        str(job.run), "wire", samples=2, max_tokens=6, on_text=lambda *piece: pieces.append(piece)
    )
    options = ["--prompt", "wire", "--samples", 2, "--max-tokens", 6]
    assert f"{written}\n" == treadle("generate", job.run, *options)
    assert "".join(text for index, text in pieces if index == 1) == written.continuations[1]

    exported = api.export(job.folder, tmp_path / "out")
    assert (exported.step, exported.path) == (6, str(tmp_path / "out"))
    for name in exported.files:
        assert (tmp_path / "out" / name).read_bytes() == (job.run / "export" / name).read_bytes()


def test_python_refuses_what_the_command_line_would(job, tmp_path):
    for call, words in [
        (lambda: api.evaluate(job.run, split="train"), "neither"),
        (lambda: api.evaluate(job.run, tokens=0), "less than 1"),
        (lambda: api.generate(job.run, top_p=2), "top-p"),
        (lambda: api.generate(job.run, samples=0), "samples"),
        (lambda: api.export(job.run, tmp_path / "out", dtype="bfloat16"), "'bf16'"),
    ]:
        with pytest.raises(api.Refused, match=words):
            call()


def test_export_leaves_a_pipe_that_has_taken_a_files_place(job, treadle, tmp_path):
    out = shutil.copytree(job.run / "export", tmp_path / "out")
    (out / "config.json").unlink()
    os.mkfifo(out / "config.json")
    assert "not from an export" in treadle("export", job.run, out, status=2)
    assert (out / "config.json").is_fifo()
