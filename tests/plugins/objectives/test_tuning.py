"""Chat tuning, DPO and distillation against plain forms that transformers' models work out."""

import json
import math
import shutil

import pytest
import torch
import transformers
from torch.nn import functional

import chats
import hf_models as hf
import tiny
import treadle
from treadle import Config, Job, Refused, RunFolder
from treadle.nn import Batch, Head
from treadle.testing import run
from treadle_plugins.models import HF
from treadle_plugins.objectives import divergence
from treadle_tools.conformance.comparison import ROUNDING, differences

CHATS, PAIRS = chats.random_chats(24), chats.random_pairs(16)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, codec = tmp_path_factory.mktemp("tuning"), chats.codec_with()
    hf.save("llama", home / "base", codec)
    hf.save("qwen2", home / "teacher", codec, hidden_size=48)
    chats.write(home / "chat.jsonl", CHATS)
    chats.write(home / "pairs.jsonl", PAIRS)
    return home


def settings(home, kind, *more):
    """All rows are trained on in each step, and validated on."""
    data = "pairs" if kind == "dpo" else "chat"
    held_out = shutil.copy(home / f"{data}.jsonl", home / f"{data}-again.jsonl")
    lines = ["model=llama", f"model.pretrained={home / 'base'}", "tokenizer=null", f"data={data}"]
    lines += [f"data.paths={home / data}.jsonl", f"data.validation_paths={held_out}"]
    lines += ["train.seq_len=128", "train.steps=4", "train.eval_every=2", "train.global_batch=6"]
    lines += ["train.micro_batch=2", "optimizer.lr=3e-4", "optimizer.eps=1e-5"]
    if kind == "distill":
        lines += ["objective=distill", f"objective.teacher={home / 'teacher'}"]
        lines += ["objective.temperature=2", "objective.hard_share=0.25"]
    return [*lines, "callbacks.checkpoint.every=2", "callbacks.progress=null", *more]


@pytest.fixture(scope="module")
def straight(home):
    return {
        kind: run(tiny.recipe, settings(home, kind, f"run.dir={home / 'runs' / kind}"))
        for kind in ("chat", "dpo", "distill")
    }


def opened(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def reply_logits(model, tokenizer, messages):
    """For one chat alone: the logits that predict its replies, and the replies' ids."""
    found = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    ids, mask = torch.tensor(found["input_ids"]), torch.tensor(found["assistant_masks"]).bool()
    return model(ids[None]).logits[0, :-1][mask[1:]], ids[1:][mask[1:]]


def all_reply_logits(folder):
    model, tokenizer = opened(folder)
    logits, ids = zip(*(reply_logits(model, tokenizer, r["messages"]) for r in CHATS), strict=True)
    return torch.cat(logits), torch.cat(ids)


def plain_dpo(policy, reference):
    def log_probs(folder):
        model, tokenizer = opened(folder)
        sums = []
        for pair in PAIRS:
            for side in ("chosen", "rejected"):
                messages = [chats.say("user", pair["prompt"]), chats.say("assistant", pair[side])]
                logits, ids = reply_logits(model, tokenizer, messages)
                sums.append(-functional.cross_entropy(logits, ids, reduction="sum"))
        return torch.stack(sums).view(-1, 2)

    chosen, rejected = (0.1 * (log_probs(policy) - log_probs(reference))).T
    margins = chosen - rejected
    means = [-functional.logsigmoid(margins), (margins > 0).float(), margins, chosen]
    names = ("loss", "accuracy", "margin", "chosen_reward")
    return {name: float(values.mean()) for name, values in zip(names, means, strict=True)}


def test_packed_loss_is_the_mean_over_the_replies_of_separate_chats(home, straight):
    expected = functional.cross_entropy(*all_reply_logits(home / "base"))
    assert tiny.series(straight["chat"], "val/loss")[0] == pytest.approx(float(expected), abs=1e-5)


def test_the_export_has_the_template_and_stops_at_the_end_of_a_turn(straight, tmp_path):
    treadle.export(straight["chat"], tmp_path / "out")
    model, tokenizer = opened(tmp_path / "out")
    assert tokenizer.chat_template == chats.TURNS
    assert tokenizer.convert_tokens_to_ids("<|over|>") in model.generation_config.eos_token_id


def test_dpo_starts_at_ln_2_and_equals_the_plain_form(home, straight, tmp_path):
    folder = straight["dpo"]
    assert tiny.series(folder, "train/loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert tiny.series(folder, "train/accuracy")[0] == pytest.approx(0.5)
    treadle.export(folder, tmp_path / "out")
    expected = plain_dpo(tmp_path / "out", home / "base")
    assert expected["accuracy"] > 0.7
    logged = {name: tiny.series(folder, f"val/{name}")[-1] for name in expected}
    assert logged == pytest.approx(expected, abs=1e-5)
    scores = treadle.evaluate(folder)
    assert {"loss": scores.loss, **scores.metrics} == pytest.approx(expected, abs=1e-5)
    assert scores.perplexity is None


def resumed(source, path, lines):
    copy = RunFolder(shutil.copytree(source.path, path))
    copy.checkpoints.select("last").delete()
    copy.update_status(state="stopped", step=2, stages=[])
    return run(tiny.recipe, [*lines, f"run.dir={path}"])


@pytest.mark.parametrize("adapter", [(), ("model.adapter=lora",)], ids=["full", "lora"])
def test_the_reference_is_the_parent_also_after_a_resume(adapter, home, straight, tmp_path):
    parent = RunFolder(shutil.copytree(straight["chat"].path, tmp_path / "tuned"))
    lines = settings(home, "dpo", f"run.parent={parent.path}", "run.inherit=weights", *adapter)
    child = run(tiny.recipe, lines)
    for name, folder in (("parent", parent), ("child", child)):
        treadle.export(folder, tmp_path / name)
    expected = plain_dpo(tmp_path / "child", tmp_path / "parent")["margin"]
    assert tiny.series(child, "val/margin")[-1] == pytest.approx(expected, abs=1e-5)
    assert treadle.evaluate(child).metrics["margin"] == pytest.approx(expected, abs=1e-5)
    assert differences(child, resumed(child, tmp_path / "again", lines)) == {}
    if adapter:
        sharded = resumed(child, tmp_path / "two", [*lines, "strategy=fsdp2", "launcher.devices=2"])
        assert differences(child, sharded, ROUNDING) == {}
    parent.checkpoints.select("last").delete()
    with pytest.raises(Refused, match="still needs the weights that it began with"):
        Job(Config.resolve(tiny.recipe, lines)).check()


@pytest.mark.parametrize("kind", ["dpo", "distill"])
def test_bf16_learns_as_fp32_does(kind, home, straight):
    folder = run(tiny.recipe, settings(home, kind, "train.precision=bf16", "train.eval_tokens=0"))
    expected = tiny.series(straight[kind], "train/loss")
    assert tiny.series(folder, "train/loss") == pytest.approx(expected, rel=0.05)


def test_the_reference_has_no_dropout(home):
    folder = run(tiny.recipe, settings(home, "dpo", "model.dropout=0.5", "train.steps=1"))
    assert tiny.series(folder, "val/loss")[0] == pytest.approx(math.log(2), abs=1e-6)


def test_distillation_equals_the_plain_form(home, straight):
    (student, ids), (teacher, _) = (all_reply_logits(home / name) for name in ("base", "teacher"))
    logs = [(logits / 2).log_softmax(1) for logits in (student, teacher)]
    soft = 4 * functional.kl_div(*logs, log_target=True, reduction="batchmean")
    hard = functional.cross_entropy(student, ids)
    expected = {"loss": 0.75 * soft + 0.25 * hard, "divergence": soft, "cross_entropy": hard}
    for name, value in expected.items():
        logged = tiny.series(straight["distill"], f"val/{name}")[0]
        assert logged == pytest.approx(float(value), abs=1e-5)
    last = tiny.series(straight["distill"], "val/loss")[-1]
    assert treadle.evaluate(straight["distill"]).loss == pytest.approx(last, abs=1e-5)


@pytest.mark.parametrize("kind", ["log_probs", "divergence"])
def test_chunked_gradients_are_those_of_full_logits(kind, monkeypatch):
    monkeypatch.setitem(divergence._LOGITS_AT_ONCE, "cpu", 700)
    monkeypatch.setattr("treadle.nn.loss.chunk_rows", lambda *_: 7)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((20, 8), (128, 8), (128,))]
    hidden, head = leaves[0], Head(weight=leaves[1], bias=leaves[2], vocab_size=100)
    weights, logits = torch.randn(20), head.logits(hidden)
    if kind == "log_probs":
        targets = torch.randint(100, (20,))
        ours = head.log_probs(hidden, targets) @ weights
        plain = -functional.cross_entropy(logits, targets, reduction="none") @ weights
    else:
        teacher, taught = Head(weight=torch.randn(128, 6), vocab_size=100), torch.randn(20, 6)
        ours = divergence.divergence(head, hidden, teacher, taught, weights, 3.0)
        p = (teacher.logits(taught) / 3).softmax(1)
        plain = 9 * (p * (p.log() - (logits / 3).log_softmax(1))).sum(1) @ weights
    found, expected = ((loss, *torch.autograd.grad(loss / 2, leaves)) for loss in (ours, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


# The kit tries DPO and distillation under FSDP2 and TP, and chats and pairs under DDP.
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("chat", ["strategy=fsdp2", "strategy.tp=2", "launcher.devices=4"]),
        ("distill", ["strategy=ddp", "launcher.devices=2"]),
        ("distill", ["strategy=fsdp2", "strategy.cp=2", "launcher.devices=2"]),
    ],
    ids=["chat-fsdp2-tp", "distill-ddp", "distill-cp"],
)
def test_a_layout_goes_on_as_one_process_did(kind, layout, home, straight, tmp_path):
    other = resumed(straight[kind], tmp_path / "other", settings(home, kind, *layout))
    assert differences(straight[kind], other, ROUNDING) == {}


def test_chats_resume_exactly(home, straight, tmp_path):
    again = resumed(straight["chat"], tmp_path / "again", settings(home, "chat"))
    assert differences(straight["chat"], again) == {}


def test_an_hf_model_keeps_chats_apart(home, straight):
    folder = run(tiny.recipe, settings(home, "chat", "model=hf", f"model.pretrained={home}/base"))
    for name in ("train/loss", "val/loss"):
        assert tiny.series(folder, name) == pytest.approx(tiny.series(straight["chat"], name), 1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "granite", "mistral", "mixtral", "qwen3"])
def test_hf_architectures_that_claim_to_keep_chats_apart_do(family, tmp_path):
    hf.save(family, tmp_path)
    network = hf.load(HF(pretrained=str(tmp_path)))
    assert network.keeps_documents_apart
    tokens, index = torch.randint(256, (2, 12)), torch.arange(12).expand(2, -1)
    packed = Batch.of_tokens(tokens).replace(positions=index % 7, segments=index // 7)
    alone = hf.logits(network, tokens[:, 7:], 256)
    torch.testing.assert_close(hf.logits(network, packed, 256)[:, 7:], alone, atol=1e-4, rtol=1e-4)


def test_chats_and_text_blend(home, straight, tmp_path):
    text = chats.write(tmp_path / "text.jsonl", [{"text": f"net {n} " * 9} for n in range(40)])
    lines = [line for line in settings(home, "chat") if not line.startswith("data")]
    lines += ["data=blend", "+data.sources.text=text", f"data.sources.text.paths={text}"]
    lines += ["+data.sources.talk=chat", f"data.sources.talk.paths={home}/chat.jsonl"]
    lines += [f"data.sources.talk.validation_paths={home}/chat-again.jsonl", "train.steps=1"]
    folder = run(tiny.recipe, lines)
    alone = tiny.series(straight["chat"], "val/loss")[0]
    assert tiny.series(folder, "val/loss/talk")[0] == pytest.approx(alone, abs=1e-5)
    assert json.loads((folder.tokenizer / "treadle_tokenizer.json").read_text())["stops"]


def plan_of(home, kind, *more):
    return Job(Config.resolve(tiny.recipe, settings(home, kind, *more))).plan


def test_frozen_models_are_counted_in_memory(home):
    def weights(kind, *more):
        return plan_of(home, kind, *more).memory().weights

    teacher = plan_of(home, "distill").frozen_plans["teacher"].parameter_count
    assert weights("distill") - weights("chat") == 4 * teacher
    assert weights("dpo") == 2 * weights("chat")
    lora = "model.adapter=lora"
    adapter = plan_of(home, "dpo", lora).trained_count
    assert weights("dpo", lora) - weights("chat", lora) == 4 * adapter


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("dpo", ["strategy=fsdp2", "strategy.cp=2", "launcher.devices=2"], "strategy.cp: dpo"),
        ("dpo", ["objective=causal"], "Try: objective=dpo"),
        ("chat", ["objective=dpo"], "Try: data=pairs"),
        ("chat", ["objective=distill"], "objective.teacher: is needed"),
        ("distill", ["tokenizer=bytes"], "objective.teacher: it has another vocabulary"),
        ("distill", ["objective.teacher=/nowhere"], "objective.teacher: .*/nowhere"),
        (
            "chat",
            ["model=hf", "model.pretrained=null", "model.architecture=bloom", "tokenizer=bytes"],
            "can't keep apart",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_the_check(kind, more, message, home):
    with pytest.raises(Refused, match=message):
        Job(Config.resolve(tiny.recipe, settings(home, kind, *more))).check()


def test_a_changed_teacher_is_refused(home, tmp_path):
    teacher = shutil.copytree(home / "teacher", tmp_path / "teacher")
    lines = settings(home, "distill", f"objective.teacher={teacher}", "train.steps=1")
    folder = run(tiny.recipe, lines)
    hf.save("qwen2", teacher, chats.codec_with(), hidden_size=32)
    for again in (lambda: run(tiny.recipe, lines), lambda: treadle.evaluate(folder)):
        with pytest.raises(Refused, match="The teacher changed"):
            again()
