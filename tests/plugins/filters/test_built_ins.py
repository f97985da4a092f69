import json
import random

import numpy as np
import pytest
from datasketch import MinHash

from planted import disguised, edited, jaccard, shingles
from treadle import Refused, Workspace
from treadle.testing import sample_documents
from treadle_plugins.filters import (
    Decontaminate,
    ExactDuplicates,
    Length,
    NearDuplicates,
    Redact,
    Repetition,
    Unicode,
)
from treadle_plugins.filters.words import words

VERILOG = """module counter #(parameter W = 8) (input clk, input rst, output reg [W-1:0] q);
    // IEEE 1364, 9.2.1.3; needs version 4.228.0.1
    always@(posedge clk) begin
        if (rst) q <= 8'h00; else q <= q + 1'b1;  // a &amp; b, "quoted"
    end
endmodule
"""
PYTHON = (
    "y = x@self.weight + a[2048::2]\ntoken = tokenizer_output_ids\nurl = 'git@github.com:a/b'\n"
)
CHINESE = "时钟上升沿到来时，寄存器会锁存输入端的数据（建立时间必须满足）。“保持时间”也是如此！"


def originals(of, texts, held=0):
    sketches = np.frombuffer(b"".join(map(of.sketch, texts)), np.uint8).reshape(len(texts), -1)
    return of.originals(sketches, held).tolist()


def chinese(chance, length=300):
    return "".join(chr(0x4E00 + int(chance.random() ** 2 * 3000)) for _ in range(length))


@pytest.mark.parametrize("text", [VERILOG, PYTHON, CHINESE])
def test_the_defaults_leave_code_and_chinese_alone(text):
    for each in (Length(), Repetition(), Unicode(), Redact()):
        assert each.rewrite(text) == text and each.keep(text)


def test_words_are_the_same_with_and_without_other_scripts():
    assert words(VERILOG + "é")[:-1] == words(VERILOG)
    found = [word.decode() for word in words("Ｓtraße—GPU时钟，co\u00adop हिन्दी")]
    assert found == ["strasse", "gpu", "时", "钟", "coop", "हिन्दी"]


def test_exact_duplicates_keeps_the_first_and_the_held_out():
    assert originals(ExactDuplicates(), ["a", "a", "b", "A", "b", "a"], 2) == [0, 1, 2, 3, 2, 0]


def test_near_duplicates_finds_planted_copies_and_no_others():
    chance = random.Random(0)
    texts = sample_documents(300) + [chinese(chance) for _ in range(100)]
    copies = [edited(text, 0.8, chance) for text in texts[200:]]
    cousins = [edited(text, 0.4, chance) for text in texts[:50]]
    short = ["a + b", "a - b", "???", "!!!"]
    distinct = texts + cousins + short
    found = originals(NearDuplicates(), distinct + copies)
    assert found[: len(distinct)] == list(range(len(distinct)))
    assert np.mean(np.array(found[len(distinct) :]) == np.arange(200, 400)) >= 0.97


def test_sketches_estimate_similarity_as_well_as_datasketch_does():
    chance, ours, theirs = random.Random(1), [], []
    for text in sample_documents(60):
        pair = text, edited(text, chance.uniform(0.5, 0.95), chance)
        truth = jaccard(*map(shingles, pair))
        first, second = (np.frombuffer(NearDuplicates().sketch(each), np.uint8) for each in pair)
        ours.append(np.mean(first == second) - truth)
        first, second = MinHash.bulk([[" ".join(s).encode() for s in shingles(t)] for t in pair])
        theirs.append(first.jaccard(second) - truth)
    assert abs(np.mean(ours)) < 0.015 and np.std(ours) < 1.25 * np.std(theirs)


def test_a_chain_of_small_edits_does_not_join_unlike_texts():
    texts = [" ".join(f"w{n}" for n in range(start, start + 200)) for start in range(0, 200, 10)]
    found = originals(NearDuplicates(), texts)
    assert 3 < len(set(found)) < len(texts)
    for text, original in zip(texts, found, strict=True):
        assert jaccard(shingles(text), shingles(texts[original])) > 0.6


def loaded(tmp_path, name, content, **settings):
    (tmp_path / name).write_text(content)
    found = Decontaminate(paths=[str(tmp_path / name)], **settings)
    found.load(Workspace(cache=tmp_path / "cache"))
    return found


@pytest.mark.parametrize("name", ["task.jsonl", "items.txt", "items.csv"])
def test_decontaminate_finds_items_in_any_case_and_spacing(name, tmp_path):
    chance, documents = random.Random(2), sample_documents(80)
    items = [" ".join(text.split()[: chance.randint(5, 30)]) for text in documents[:40]]
    items += [CHINESE, "What is 3+4, if x=(2)?"]
    rows = [{"context": item, "choices": ["yes", "no"], "answer": 0} for item in items]
    content = {
        "task.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "items.txt": "\n".join(items),
        "items.csv": "id,Question\n" + "".join(f'7,"{item}"\n' for item in items),
    }
    each = loaded(tmp_path, name, content[name])
    for item in items:
        assert not each.keep(f"{documents[50]} {disguised(item, chance)} {documents[51]}")
    assert all(map(each.keep, [*documents[40:], VERILOG, "yes no", ""]))


def test_a_short_item_counts_only_with_its_choice(tmp_path):
    row = {"context": "Flip-flops store", "choices": ["one bit", "none of these is true"]}
    each = loaded(tmp_path, "task.jsonl", json.dumps(row))
    assert not each.keep("As we know, flip-flops store ONE bit each.")
    assert each.keep("Flip-flops store state, and none of these is true.")
    with pytest.raises(Refused, match="no text of 5 words"):
        loaded(tmp_path, "short.txt", "yes\nno\n")


def test_length_and_repetition():
    assert [Length(min_chars=2, max_chars=3).keep(t) for t in (" a ", "时钟", "abc", "abcd")] == [
        False, True, True, False,
    ]  # fmt: skip
    for text in ("0000 0000\n" * 50, "buy now " * 40, CHINESE * 8):
        assert not Repetition().keep(text)
    text = sample_documents(1)[0]
    stretches = [(text * 3).encode()[at : at + 32] for at in range(len(text.encode()) * 3 - 31)]
    assert Repetition().repeated_share(text * 3) == pytest.approx(
        1 - len(set(stretches)) / len(stretches)
    )


def test_unicode_repairs_and_normalises():
    broken = "caf\xc3\xa9\r\ne\u0301 \x1b[31mred\x00\n" + CHINESE.encode().decode("latin-1")
    assert Unicode().rewrite(broken) == f"café\né red\n{CHINESE}"
    assert Unicode(form="NFKC").rewrite("x²") == "x2"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ask <jo.b+x@mail.example.org>.", "Ask <<EMAIL>>."),
        ("请联系li@example.cn或203.0.113.7。", "请联系<EMAIL>或<IP>。"),
        ("10.0.0.1:80, ping 8.8.8.8, 192.168.1.20.", "<IP>:80, ping <IP>, <IP>."),
        ("127.0.0.1 255.255.255.0 1.2.3.4.5 999.1.1.1 2020:10:10", None),
        ("31.2.1.2 Resistor model parameters", None),
        ("at 2001:db8::8a2e:370:7334: down", "at <IP>: down"),
        ("id AKIA" + "A1" * 8 + " and ghp_" + "a1" * 18, "id <KEY> and <KEY>"),
        ('API_KEY = "' + "9f8e" * 8 + '"', 'API_KEY = "<KEY>"'),
        ("postgres://me:hunter2@db/x", "postgres://me:<KEY>@db/x"),
        ("a -----BEGIN RSA PRIVATE KEY-----\nMII\n-----END RSA PRIVATE KEY----- b", "a <KEY> b"),
        ("key = 128'h000102030405060708090a0b0c0d0e0f;", None),
    ],
)
def test_redact(text, expected):
    assert Redact().rewrite(text) == (expected or text)
    assert Redact(emails=False, ips=False, keys=False).rewrite(text) == text
