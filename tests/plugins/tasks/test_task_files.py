"""Reading a user's task, and marking answers. No model runs here."""

import csv
import json
from types import SimpleNamespace

import pytest

import chats
import scored
from treadle import Refused, find_tasks
from treadle_plugins import tasks
from treadle_tools.benchmarking.scorer import Completion

GOOD = {"context": "2 + 2 is", "choices": ["4", "5"], "answer": 0}


def loaded(path, *overrides):
    [task] = find_tasks(str(path), overrides).values()
    task.load()
    return task


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (GOOD, tasks.MultipleChoice),
        ({"question": "2 + 2?", "answer": 4}, tasks.Generated),
        ({"text": "2 + 2 is 4"}, tasks.LastWord),
        ({"prompt": "2 + 2?", "response": "4"}, tasks.Chats),
        (chats.random_chats(1)[0], tasks.Chats),
    ],
)
def test_the_fields_decide_the_kind(row, kind, tmp_path):
    assert type(loaded(chats.write(tmp_path / "a.jsonl", [row]))) is kind


def test_an_answer_is_an_index_or_a_letter(tmp_path):
    rows = [GOOD | {"answer": answer} for answer in (0, "A", "1.0", " b")]
    rows.append(GOOD | {"choices": ["A", "B"], "answer": "B"})
    items = loaded(chats.write(tmp_path / "quiz.jsonl", rows))._items
    assert [item.answer for item in items] == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": 2}, "not the index of one of the 2 choices"),
        ({"answer": -1}, "not the index"),
        ({"answer": True}, "not the index"),
        ({"answer": "C"}, "a number from 0 to 1, or a letter from A to B"),
        ({"choices": ["b", "a"], "answer": "A"}, "one choice's letter and another's text"),
        ({"answer": None}, "'answer' is blank"),
        ({"choices": ["4"]}, "two or more"),
        ({"choices": "4, 5"}, "no list"),
        ({"choices": ["4", " "]}, "choice 1 is blank"),
        ({"context": ["a"]}, "isn't text"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(change, cause, tmp_path, caplog):
    path = chats.write(tmp_path / "quiz.jsonl", [GOOD, GOOD | change, GOOD])
    with pytest.raises(Refused, match=rf"quiz.jsonl(:|, line )2\b.*{cause}.*task.skip_bad=true"):
        loaded(path)
    assert len(loaded(path, "task.skip_bad=true")._items) == 2
    assert "skipped 1 " in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause", "advice"),
    [
        ("a.csv", b"context,choices,answer\n", "holds nothing to score", None),
        ("a.jsonl", b'{"question": null, "answer": 1}', "'question' is blank", None),
        ("a.jsonl", b"{context", "line 1: invalid JSON", None),
        ("a.csv", b"question,answer\nWhere?,caf\xe9\n", "task.encoding=", "task.encoding=cp1252"),
        (
            "a.jsonl",
            b'{"context": "Q", "options": ["a", "b"], "answer": 1}',
            "'options' looks like choices",
            "task.choices=options",
        ),
        (
            "a.csv",
            b'context,Options,answer\nQ,"[""a"", ""b""]",1\n',
            "'options' looks like choices",
            "task.choices=options",
        ),
        ("a.csv", b"question,A,B,answer\nQ,x,y,B\n", "'A' looks like", "task.kind=generated"),
    ],
)
def test_a_doubtful_file_is_refused_with_advice_that_works(name, content, cause, advice, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refused, match=cause):
        loaded(tmp_path / name)
    if advice:
        assert len(loaded(tmp_path / name, advice)._items) == 1


def test_a_column_that_is_named_as_the_answer_is_not_taken_for_a_choice(tmp_path):
    (tmp_path / "a.csv").write_text("Q,A\n2 + 2?,4\n")
    assert type(loaded(tmp_path / "a.csv", "task.context=Q", "task.answer=A")) is tasks.Generated


def test_a_blank_context_is_pointed_out(tmp_path, caplog):
    loaded(chats.write(tmp_path / "quiz.jsonl", [GOOD, GOOD | {"context": ""}]))
    assert "line 2: the context is blank" in caplog.text


def test_a_spreadsheet_with_other_column_names_gives_the_same_items(tmp_path):
    rows = scored.questions(5)
    with (tmp_path / "quiz.csv").open("w", newline="", encoding="utf-8-sig") as file:
        cells = [[row["context"], json.dumps(row["choices"]), f"{row['answer']}.0"] for row in rows]
        csv.writer(file, delimiter=";").writerows([["Q", "Options", "Key"], *cells])
    with pytest.raises(Refused, match=r"task\.choices=NAME"):
        loaded(tmp_path / "quiz.csv")
    task = loaded(
        tmp_path / "quiz.csv", "task.context=Q", "task.choices=Options", "task.answer=Key"
    )
    assert [{key: getattr(item, key) for key in GOOD} for item in task._items] == rows


def test_examples_are_seeded_and_never_hold_the_item_itself(tmp_path):
    rows = [GOOD | {"context": f"Q{number}:"} for number in range(6)]
    path = chats.write(tmp_path / "quiz.jsonl", rows)
    prompts = loaded(path, "task.shots=3")._prompts
    for row, prompt in zip(rows, prompts, strict=True):
        *solved, asked = prompt.split("\n\n")
        assert asked == row["context"] and f"{asked} 4" not in solved
        assert len(set(solved)) == 3 and all(each.endswith(": 4") for each in solved)
    assert loaded(path, "task.shots=3", "task.limit=2")._prompts == prompts[:2]
    assert loaded(path, "task.shots=3", "task.seed=1")._prompts != prompts
    others = chats.write(tmp_path / "others.jsonl", [GOOD])
    assert (
        loaded(path, "task.shots=1", f"task.examples={others}")._prompts[0] == "2 + 2 is 4\n\nQ0:"
    )


@pytest.mark.parametrize(
    ("settings", "answer", "right", "wrong"),
    [
        ({}, ["Paris", "paris"], " paris ", "Paris."),
        ({}, "cafe\u0301", "café", "cafe"),
        ({"match": "number"}, "3 × 400 #### 1200", "So 3, or $1,200.00.", "1,200 or 12"),
        ({"match": "number"}, -0.5, "It is −.50", "1-0.5"),
        ({"match": "number"}, 0, "0.0", "none"),
        ({"match": "pattern", "pattern": r"\(([A-D])\)"}, "B", "(B), not (C)", "B"),
    ],
)
def test_a_written_answer_is_marked(settings, answer, right, wrong, tmp_path):
    path = chats.write(tmp_path / "asked.jsonl", [{"context": "Q", "answer": answer}] * 2)
    written = [Completion(text, ended=True, is_cut=False) for text in (right, wrong)]
    model = SimpleNamespace(chat_template=False, complete=lambda *_: written)
    result = tasks.Generated(path=path, **settings).score(model)
    assert [item.values["acc"] for item in result.items] == [1, 0]
