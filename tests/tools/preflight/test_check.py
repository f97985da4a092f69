import json
import re
import shutil
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import cluster_recipe
import tiny
from treadle import Config, Hardware, Job, Refused
from treadle.cli import application
from treadle.console import log
from treadle_tools.preflight import resources

LLAMA_31_8B = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128_256,
    "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False,
    "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}  # fmt: skip


def invoke(*arguments):
    app = application("check")
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def check(*arguments):
    """The plan, and the findings other than notes by key."""
    result = invoke("--json", *arguments)
    report = json.loads(result.stdout)
    found = {f["key"]: SimpleNamespace(**f) for f in report["findings"] if f["level"] != "note"}
    assert result.exit_code == (2 if any(f.level == "error" for f in found.values()) else 0)
    return report["plan"], found


@pytest.fixture
def free_space(monkeypatch):
    def pretend(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))

    pretend(2**44)
    return pretend


@pytest.fixture
def llama(tmp_path, free_space):
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama" / "config.json").write_text(json.dumps(LLAMA_31_8B))
    return [
        "llama31_8b_dapt", "--gpu=h100-80gb", "data=synthetic", "data.tokens=1e9", "tokenizer=hf",
        f"model.pretrained={tmp_path}/llama", f"tokenizer.path={tmp_path}/llama",
    ]  # fmt: skip


@pytest.fixture
def corpus(tmp_path):
    return [cluster_recipe.FILE, cluster_recipe.write_corpus(tmp_path / "corpus")]


def test_an_8b_model_on_ddp_with_too_long_a_warm_up_gets_fixes_that_work(llama):
    mistaken = [*llama, "launcher.devices=4", "strategy=ddp", "train.steps=100"]
    plan, found = check(*mistaken, "schedule.warmup=2000")
    assert plan["parameters"] == 8_030_261_248
    assert plan["lr"][-1] == [100, pytest.approx(1e-5 / 20)]
    assert plan["memory"]["total"] > 16 * plan["parameters"]
    assert (found["memory"].level, found["schedule.warmup"].level) == ("error", "warning")

    fixes = [*found["memory"].fix.split(), found["schedule.warmup"].fix]
    plan, found = check(*mistaken, "schedule.warmup=2000", *fixes)
    assert set(found) == {"tokenizer"}  # The folder holds none.
    assert plan["layout"] == "fsdp2 (shards=4)"
    assert plan["memory"]["total"] < 72 * 2**30


@pytest.mark.parametrize(
    "arguments",
    [("launcher.devices=1",), ("train.micro_batch=64", "train.global_batch=256"),
     ("--gpu=l4-24gb", "launcher.devices=1", "train.seq_len=8192"),
     ("strategy=auto", "strategy.tp=2", "launcher.devices=2", "train.seq_len=16384")],
)  # fmt: skip
def test_the_overrides_for_a_run_that_does_not_fit_make_it_fit(llama, arguments):
    fix = check(*llama, *arguments)[1]["memory"].fix
    assert "memory" not in check(*llama, *arguments, *fix.split())[1]


@pytest.mark.parametrize(
    ("argument", "fix"),
    [
        ("strategy.replicas=4", "strategy.replicas=1"),
        ("train.seq_len=131072", "train.recompute=full strategy.tp=2"),
        ("launcher.devices=1", "strategy=single optimizer=lean_adamw"),
    ],
)
def test_the_cheapest_remedy_is_offered(llama, argument, fix):
    finding = check(*llama, argument)[1]["memory"]
    assert finding.fix.startswith(fix)
    assert ("changes the results" in finding.message) == ("optimizer" in fix)
    assert "memory" not in check(*llama, argument, *finding.fix.split())[1]


@pytest.mark.parametrize("strategy", ["auto", "fsdp2"])
def test_what_is_kept_whole_for_speed_is_given_up_first(llama, strategy):
    kept = [*llama, f"strategy={strategy}", "strategy.reshard=false", "strategy.sum_once=true"]
    fix = check(*kept)[1]["memory"].fix
    assert fix == "strategy.sum_once=false"
    assert "memory" not in check(*kept, fix)[1]


@pytest.mark.parametrize(
    ("settings", "sums_once"),
    [
        ("model.layers=8", True),
        ("model.layers=8 strategy.sum_once=false", False),
        ("model.layers=8 train.micro_batch=2", False),  # The user has taken charge of memory.
        ("model.layers=8 strategy.offload=true", False),
        ("model.layers=8 train.global_batch=4", False),  # One micro-batch is summed once anyway.
        ("model.layers=24", False),
    ],
)
def test_gradients_are_summed_once_where_that_costs_no_micro_batch(settings, sums_once):
    shape = "model=llama model.width=4096 model.heads=32 model.kv_heads=8 model.ffn=14336"
    run = "strategy=fsdp2 launcher.devices=4 train.seq_len=8192 train.global_batch=64"
    command = ["quickstart", "--gpu=h100-80gb", *f"{shape} {run} {settings}".split()]
    (plan, findings), (plain, _) = check(*command), check(*command, "strategy.sum_once=false")
    assert ("sum once" in plan["layout"]) == sums_once
    assert plan["micro_batch"] == plain["micro_batch"]
    assert "memory" not in findings


@pytest.mark.parametrize(
    ("seq_len", "batch", "size"), [(1024, 40, 5), (1024, 44, 6), (4096, 44, 1)]
)
def test_a_micro_batch_is_padded_only_where_that_pays(llama, seq_len, batch, size):
    plan, _ = check(*llama, f"train.seq_len={seq_len}", f"train.global_batch={batch}")
    assert plan["micro_batch"] == size


def test_more_devices_are_offered_though_the_vocabulary_is_assumed(llama):
    small = [*llama, "--gpu=l4-24gb", "launcher.devices=1", "train.seq_len=131072"]
    fix = check(*small)[1]["memory"].fix
    assert fix.startswith("launcher.devices=4")
    assert "memory" not in check(*small, *fix.split())[1]


def test_an_offloading_plan_gives_the_hosts_memory(llama):
    text = invoke(*llama, "launcher.devices=1", "strategy.offload=true").stdout
    assert "119.7 GiB of host memory a node" in text  # 16 bytes a parameter.


def test_a_tokenizer_is_compared_with_a_config_that_has_no_weights(llama):
    finding = check(*llama[:4], llama[5], "tokenizer=bytes")[1]["tokenizer"]
    assert finding.level == "warning" and "128,256 rows" in finding.message


def test_a_rate_for_training_from_scratch_on_pretrained_weights(llama):
    assert check(*llama, "optimizer.lr=3e-4")[1]["optimizer.lr"].fix == "optimizer.lr=1e-5"
    assert not check(tiny.FILE, "optimizer.lr=3e-2")[1]


def test_an_error_in_the_data_hides_no_other(llama):
    _, found = check(*llama[:2], *llama[4:], "strategy=ddp", "data.paths=/nowhere/*.jsonl")
    assert {"data.paths", "memory"} <= set(found)


@pytest.mark.parametrize("when", [(), ("--prepare",)])
@pytest.mark.parametrize(
    ("override", "key", "words"),
    [
        ("data.split=100,0", "data", "validation split is empty"),
        ("train.seq_len=512 train.global_batch=1 data.split=98,2", "data", "val/loss is noisy"),
        ("train.steps=1000", "data", r"goes through the data (about )?1\d times"),
        ("train.eval_every=11", "train.eval_every", "never comes"),
        ("callbacks.checkpoint.every=11", "callbacks.checkpoint.every", "never comes"),
        ("schedule.warmup=10", "schedule.warmup", "up the whole run"),
        ("schedule.warmup=9", "schedule.warmup", "nearly the whole run"),
    ],
)
def test_warnings_and_their_fixes(corpus, when, override, key, words):
    _, found = check(*corpus, *when, *override.split())
    assert list(found) == [key] and found[key].level == "warning"
    assert re.search(words, found[key].message)
    if "noisy" not in words:
        assert not check(*corpus, *when, *override.split(), found[key].fix)[1]


def test_a_split_that_is_in_force_is_not_advised(corpus):
    _, found = check(*corpus, "train.seq_len=4096", "train.global_batch=1", "data.split=90,10")
    assert not found["data"].fix


def test_epochs_are_estimated_and_then_counted(corpus, tmp_path):
    cache = f"run.cache={tmp_path / 'cache'}"
    estimated, _ = check(*corpus, cache, "train.steps=200")
    assert not (tmp_path / "cache").exists() and not (tmp_path / "runs").exists()
    counted, _ = check(*corpus, cache, "train.steps=200", "--prepare")
    job = Job(Config.resolve(corpus[0], [corpus[1], cache]))
    job.prepare_data()
    tokens = sum(s.tokens for s in job.plan.prepared.stores if s.split == "train")
    assert counted["epochs"]["data"] == pytest.approx(200 * 8 * 16 / tokens, rel=0.01)
    assert estimated["epochs"]["data"] == pytest.approx(counted["epochs"]["data"], rel=0.25)


def test_the_plan_is_printed():
    text = invoke(tiny.FILE, "--gpu=a100-40gb", "launcher.devices=2").stdout
    for words in ("37,024 parameters", "128 tokens a step", "2 × a100-40gb", "ddp (replicas=2)",
                  "data 1.28 (estimated", "0.0003 at the end", "40% MFU"):  # fmt: skip
        assert words in text


def test_disk(free_space):
    each = check(tiny.FILE)[0]["disk"]["checkpoint"]
    assert each == 37_024 * 12
    free_space(2 * each)
    assert check(tiny.FILE)[1]["run.root"].level == "warning"
    assert not check(tiny.FILE, "callbacks.checkpoint.keep_last=1")[1]
    free_space(each - 1)
    with pytest.raises(Refused, match=r"run\.root: a checkpoint takes"):
        Job(Config.resolve(tiny.FILE)).check()
    Job(Config.resolve(tiny.FILE), dry_run=True).check()
    assert check(tiny.FILE, "--gpu=h100")[1]["run.root"].level == "warning"


def test_a_hosts_gpus_memory_and_shared_memory(monkeypatch, free_space):
    gpus = Hardware(kind="cuda", name="GPU", memory=2**36, count=2, origin="detected")
    monkeypatch.setattr(Hardware, "detect", lambda: gpus)
    free_space(64 * 2**20)
    assert "/dev/shm has only 64.0 MiB" in check(tiny.FILE)[1]["launcher"].message
    assert not check(tiny.FILE, "launcher.devices=1")[1]
    for override, gpus_left in (("devices=3", 2), ("env.CUDA_VISIBLE_DEVICES=1", 1)):
        fix = check(tiny.FILE, f"launcher.{override}")[1]["launcher.devices"].fix
        assert fix == f"launcher.devices={gpus_left}"
    monkeypatch.setattr(resources, "host_memory", lambda: 400_000)
    assert "a save is staged in 434 KiB" in check(tiny.FILE)[1]["memory"].message


def test_a_refused_layout_still_gives_a_plan():
    plan, found = check(tiny.FILE, "strategy=fsdp2", "strategy.tp=2")
    assert plan["layout"] is None and list(found) == ["strategy"]
    assert "error: strategy" in invoke(tiny.FILE, "strategy=fsdp2", "strategy.tp=2").stdout


def test_train_warns_once_of_what_it_estimates_and_then_counts(corpus, caplog):
    job = Job(Config.resolve(corpus[0], [corpus[1], "train.steps=1000"]))
    log.addHandler(caplog.handler)
    try:
        job.check()
        job.prepare()
    finally:
        log.removeHandler(caplog.handler)
    assert len({r.getMessage() for r in caplog.records if "goes through" in r.getMessage()}) == 1


def test_a_wrong_field_or_an_empty_corpus_is_found_without_preparing(corpus, tmp_path):
    assert "no field 'body'" in check(*corpus, "data.field=body")[1]["data.paths"].message
    (tmp_path / "empty.jsonl").touch()
    _, found = check(corpus[0], f"data.paths={tmp_path / 'empty.jsonl'}")
    assert (found["data"].level, found["data"].message) == (
        "error",
        "there is no text to train on.",
    )


def test_a_file_that_is_no_corpus_in_a_folder_of_code_gets_fixes_that_work(corpus, tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "package.json").write_text('{"name": "x"}')
    (folder / "server.js").write_text("let x = 1;\n" * 200)
    mistaken = [corpus[0], f"data.paths={folder}"]
    message = check(*mistaken)[1]["data.paths"].message
    for fix in ("data.format=text", "data.exclude=package.json"):
        assert fix in message
        assert "data.paths" not in check(*mistaken, fix)[1]


def test_a_tokenizer_that_cannot_be_extended_is_an_error(llama, tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\na\n##a\n")
    unusable = [*llama[:4], llama[5], f"tokenizer.base={tmp_path / 'vocab.txt'}"]
    _, found = check(*unusable)
    assert list(found) == ["tokenizer.base"] and found["tokenizer.base"].level == "error"


def test_a_parent_is_compared_before_any_data_is_prepared(tmp_path):
    gpt = ["model=gpt", "model.layers=1", "model.width=16", "model.heads=2"]
    tiny.treadle("train", tiny.FILE, *gpt, f"run.dir={tmp_path / 'parent'}").check_returncode()
    child = [tiny.FILE, *gpt, f"run.parent={tmp_path / 'parent'}", "train.steps=20"]
    child.append("optimizer.lr=3e-4")  # Where the parent's ended.
    assert not check(*child)[1]
    for override, level, words in (
        ("model.heads=4", "warning", "trained with model.heads=2,"),
        ("train.seq_len=32", "error", "It had train.seq_len=16."),
        ("tokenizer.bos=true", "error", "another tokenizer"),
    ):
        finding = check(*child, override)[1]["run.parent"]
        assert finding.level == level and words in finding.message
