"""`treadle eval --task`, against transformers run on one sequence at a time."""

import json
import math
import statistics

import pytest
import transformers

import chats
import hf_models
import scored
import tiny
import treadle as api
from commands_here import treadle
from hf_models import CODEC
from treadle.testing import run
from treadle_plugins.tasks import MultipleChoice

QUESTIONS = scored.questions(24)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, hf_models.save("llama", folder, chats.codec_with(), max_position_embeddings=256)


@pytest.fixture(autouse=True)
def _quiz(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chats.write(tmp_path / "quiz.jsonl", QUESTIONS)


def evaluated(model, task, *more):
    """The command's JSON, and each item's result."""
    found = treadle("eval", model, "--task", task, "--json", "--items", "items.jsonl", *more).json
    with open("items.jsonl") as file:  # noqa: PTH123
        return found, [json.loads(line) for line in file]


def likelihoods(model, row):
    return [scored.log_prob(model, row["context"], f" {choice}") for choice in row["choices"]]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("gpt2", {}), ("gpt_neox", {}), ("mistral", {"sliding_window": 24})],
)
def test_choices_and_written_answers_are_those_of_transformers(kind, changes, tmp_path):
    theirs = hf_models.save(kind, tmp_path / "model", **changes)
    found, items = evaluated("model", "quiz.jsonl")
    right, normalized = [], []
    for row, item in zip(QUESTIONS, items, strict=True):
        expected = likelihoods(theirs, row)
        assert item["log_likelihoods"] == pytest.approx(expected, abs=1e-3)
        by_length = [each / len(text) for each, text in zip(expected, row["choices"], strict=True)]
        right.append(expected[row["answer"]] == max(expected))
        normalized.append(by_length[row["answer"]] == max(by_length))
    assert found["tasks"]["quiz"] == pytest.approx(
        {
            "acc": statistics.mean(right),
            "acc_norm": statistics.mean(normalized),
            "stderr": statistics.stdev(right) / math.sqrt(24),
            "n": 24,
        }
    )

    rows = [{"question": row["context"], "answer": "x"} for row in QUESTIONS[:8]]
    asked = chats.write(tmp_path / "asked.jsonl", rows)
    _, items = evaluated("model", asked, "task.max_tokens=12", "task.stops=[]")
    for row, item in zip(rows, items, strict=True):
        ids = scored.greedy(theirs, CODEC.encode(row["question"]), 12)
        assert item["written"] == CODEC.decode([i for i in ids if i != CODEC.special.end])


def test_the_last_word_is_right_if_the_model_would_write_it(llama, tmp_path):
    folder, theirs = llama
    starts = [f"Wire {number}" for number in range(12)]
    (tmp_path / "words.txt").write_text("".join(f"{start} gate\n" for start in starts))
    found, _ = evaluated(folder, "words.txt")
    mean = statistics.mean(scored.log_prob(theirs, start, " gate") for start in starts)
    assert math.log(found["tasks"]["words"]["perplexity"]) == pytest.approx(-mean, abs=1e-4)
    assert found["tasks"]["words"]["acc"] == 0


def test_chats_give_the_bits_of_replies_and_the_share_of_turns_that_end(llama, tmp_path):
    codec, tokenizer = chats.codec_with(), transformers.AutoTokenizer.from_pretrained(llama[0])
    rows, over = chats.random_chats(8), codec.size - 1
    theirs = hf_models.save("llama", tmp_path / "model", codec)
    theirs.lm_head.weight.data[over] *= -2  # So that it ends some of its turns.
    theirs.save_pretrained("model")
    found, _ = evaluated("model", chats.write(tmp_path / "talk.jsonl", rows), "task.max_tokens=10")
    nats, size, ended = 0.0, 0, []
    for messages in (row["messages"] for row in rows):
        for turn in range(1, len(messages), 2):
            ids = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)
            reply = [*codec.encode(messages[turn]["content"].strip()), over]
            nats -= scored.log_prob(theirs, ids["input_ids"], reply)
            size += len(reply) - 1
            written = scored.greedy(theirs, ids["input_ids"], 10, [over])
            ended.append(written[-1] in (over, codec.special.end))
    assert 0 < sum(ended) < len(ended)
    assert found["tasks"]["talk"]["ended"] == pytest.approx(statistics.mean(ended))
    assert found["tasks"]["talk"]["bits_per_byte"] == pytest.approx(nats / math.log(2) / size)


def test_a_long_document_is_read_in_windows(llama, tmp_path):
    folder, theirs = llama
    chats.write(tmp_path / "text.jsonl", [{"text": "A wire, and a gate."}])
    found, _ = evaluated(folder, "text.jsonl", "task.kind=documents", "task.window=12")
    ids = [CODEC.special.end, *b"A wire, and a gate."]
    nats = scored.log_prob(theirs, ids[:1], ids[1:13]) + scored.log_prob(
        theirs, ids[7:13], ids[13:]
    )
    assert found["tasks"]["text"]["bits_per_byte"] == pytest.approx(-nats / math.log(2) / 19)


def test_the_flag_puts_prompts_into_the_chat_template(llama):
    folder, theirs = llama
    _, [item] = evaluated(folder, "quiz.jsonl", "--chat-template", "task.limit=1")
    row, tokenizer = QUESTIONS[0], transformers.AutoTokenizer.from_pretrained(folder)
    asked = [chats.say("user", row["context"])]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    expected = [scored.log_prob(theirs, ids, CODEC.encode(c.lstrip())) for c in row["choices"]]
    assert item["log_likelihoods"] == pytest.approx(expected, abs=1e-3)


def test_several_models_give_one_table_with_paired_differences(llama, tmp_path):
    run(tiny.recipe, ["run.dir=lr=high", "optimizer.lr=0.03", "train.seq_len=64"])
    models = [str(llama[0]), "lr=high:start", "lr=high"]
    found, items = evaluated(models[0], "quiz.jsonl", *models[1:])
    assert [each["step"] for each in found["models"].values()] == [0, 0, 10]
    first, _, last = ([i["values"]["acc"] for i in items if i["model"] == m] for m in models)
    gains = [after - before for before, after in zip(first, last, strict=True)]
    acc = found["models"]["lr=high"]["tasks"]["quiz"]["metrics"]["acc"]
    assert any(gains) and acc["difference"] == pytest.approx(statistics.mean(gains))
    assert acc["difference_stderr"] == pytest.approx(statistics.stdev(gains) / math.sqrt(24))

    result = api.evaluate(models, task={"quiz": MultipleChoice(path="quiz.jsonl")})
    assert result.to_dict() == found
    assert f"{acc['difference']:+.4f} ± {acc['difference_stderr']:.4f}" in str(result)


def test_a_context_that_is_cut_is_reported_and_keeps_its_end(tmp_path):
    theirs = hf_models.save("gpt2", tmp_path / "model", n_positions=32)
    row = {"context": "A wire, and a gate. " * 3 + "So", "choices": ["it", "on"], "answer": 0}
    chats.write(tmp_path / "long.jsonl", [row, row | {"context": "So"}])
    assert "2 prompts or answers" in treadle("eval", "model", "--task", "long.jsonl").err
    found, items = evaluated("model", "long.jsonl")
    assert found["models"]["model"]["tasks"]["long"]["cut"] == 2
    assert [item["cut"] for item in items] == [True, False]
    expected = likelihoods(theirs, row | {"context": row["context"][-30:]})
    assert items[0]["log_likelihoods"] == pytest.approx(expected, abs=1e-3)


def test_mistakes_in_the_command_are_named(tmp_path):
    hf_models.save("llama", tmp_path / "base")
    hf_models.save("bert", tmp_path / "encoder")
    (tmp_path / "shipped").mkdir()
    (tmp_path / "shipped/model.gguf").write_bytes(b"GGUF")
    for arguments, cause in (
        ("base --task quiz.jsonl task.shot=1", "Did you mean 'shots'"),
        ("base --task quiz.jsonl task.quizz.shots=1", "Did you mean 'quiz'"),
        ("base --task quiz.jsonl task.shots=24", "task.examples=FILE"),
        ("base --task quiz.jsonl --task ./quiz.jsonl", "two are called 'quiz'"),
        ("base --task quizz.jsonl", "quizz.jsonl"),
        ("base --task quiz.jsonl --items quiz.jsonl", "holds no earlier results"),
        ("base --task quiz.jsonl --chat-template", "no chat template"),
        ("base --task quiz.jsonl --tokens 5", "task.limit=N"),
        ("base --task quiz.jsonl --checkpoint best", "is no run"),
        ("base base --task quiz.jsonl", "named twice"),
        ("base encoder --task quiz.jsonl", "encoder: tasks need a model that predicts"),
        ("base --items out.jsonl", "Add --task"),
        ("base encoder", "To compare models, add --task"),
        ("shipped --task quiz.jsonl", "llama-server -m shipped/model.gguf"),
        ("shipped/model.gguf --task quiz.jsonl", "llama-server -m shipped/model.gguf"),
    ):
        assert cause in treadle("eval", *arguments.split(), expect=2).err
