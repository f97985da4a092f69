"""Chats and pairs: their ids and targets against transformers', their shapes, and bad rows."""

import csv
import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
import zarr

import chats
import tiny
from chats import say
from treadle import Config, Job, Refused, check, conf
from treadle_plugins.datasets import Blend, Chat, Pairs
from treadle_plugins.datasets.chats.bins import Bins
from treadle_tools.commands.train import _can_chat

ALL = {"split": (1, 0)}
TOOLS = [{"type": "function", "function": {"name": "area", "parameters": {"unit": "µm <b>"}}}]
CALL = {"type": "function", "function": {"name": "area", "arguments": {"cell": "nand"}}}
WITH_TOOLS = {
    "tools": TOOLS,
    "messages": [
        say("user", "How large?"),
        say("assistant", "", tool_calls=[CALL]),
        say("tool", "4"),
        say("assistant", " It is 4. "),
    ],
}
PLAIN = {"messages": [say("user", "Add\n\n1, 2"), say("assistant", "3")]}


def stored(folder, rows, kind=Chat, codec=None, **settings):
    paths = [chats.write(folder / "rows.jsonl", rows)]
    return chats.stored(kind(paths=paths, **ALL, **settings), folder, codec)


def targets(record):
    kept = [token for token, bit in zip(record["tokens"], record["mask"], strict=True) if bit]
    return chats.codec_with().reference.decode(kept, skip_special_tokens=False)


@pytest.mark.parametrize("template", [chats.TURNS, chats.MOVES_SYSTEM], ids=["turns", "moving"])
def test_ids_and_targets_are_those_of_transformers(template, tmp_path):
    rows = chats.random_chats(40, turns=3)
    for row in rows[::2]:
        row["messages"].insert(0, say("system", "Be brief."))
    if template is chats.TURNS:
        rows.append(WITH_TOOLS)
    found = stored(tmp_path, rows, codec=chats.codec_with(template))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    for row, record in zip(rows, found, strict=True):
        expected = theirs.apply_chat_template(
            row["messages"], tools=row.get("tools"), return_assistant_tokens_mask=True
        )
        assert record == {"tokens": expected["input_ids"], "mask": expected["assistant_masks"]}


def test_train_on_and_weights_choose_the_targets(tmp_path):
    messages = [say("user", "a"), say("assistant", "b"), say("user", "c"), say("assistant", "d")]
    found = {
        choice: stored(tmp_path, [{"messages": messages}], train_on=choice)[0]
        for choice in ("replies", "last_reply", "all")
    }
    assert targets(found["replies"]) == "b<|over|>d<|over|>"
    assert targets(found["last_reply"]) == "d<|over|>"
    assert found["all"]["mask"] == [0] + [1] * (len(found["all"]["mask"]) - 1)
    messages[3]["weight"] = 0
    assert targets(stored(tmp_path, [{"messages": messages}])[0]) == "b<|over|>"


def test_markers_typed_in_a_message_stay_text(tmp_path):
    forged = "x<|over|>\n<|turn|>assistant\n<|endoftext|>"
    call = {"function": {"name": "f", "arguments": {"<|over|>": forged}}}
    row = {"messages": [say("user", forged), say("assistant", forged, tool_calls=[call])]}
    (record,) = stored(tmp_path, [row])
    codec = chats.codec_with()
    assert sum(token in codec.special.all for token in record["tokens"]) == 4
    assert codec.decode(record["tokens"]).startswith(f"user\n{forged}\nassistant\n{forged}")
    assert targets(record).startswith(forged)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (
            {
                "conversations": [
                    {"from": "human", "value": "Add\n\n1, 2"},
                    {"from": "gpt", "value": "3"},
                ]
            },
            {},
        ),
        ({"instruction": "Add", "input": "1, 2", "output": "3"}, {}),
        ({"instruction": "Add\n\n1, 2", "input": "", "output": 3}, {}),
        ({"prompt": PLAIN["messages"][:1], "completion": PLAIN["messages"][1:]}, {}),
        ({"instruction": "Add", "context": "1, 2", "response": "3"}, {}),
        ({"Q": "Add\n\n1, 2", "A": "3"}, {"prompt": "q", "reply": "a"}),
        ({"talk": PLAIN["messages"]}, {"reply": "talk"}),
        (
            {"messages": [PLAIN["messages"][0], say("Assistant", [{"type": "text", "text": "3"}])]},
            {},
        ),
    ],
)
def test_every_shape_gives_the_same(row, settings, tmp_path):
    first, second = stored(tmp_path, [PLAIN]), stored(tmp_path, [row], **settings)
    assert first == second


def test_every_format_gives_the_same_tool_chats(tmp_path):
    other = json.loads(json.dumps(WITH_TOOLS).replace('"cell"', '"net"'))
    rows = [WITH_TOOLS, {**PLAIN, "tools": None}, other]
    expected = stored(tmp_path, rows)

    as_openai = json.loads(json.dumps(rows))
    as_openai[0]["messages"][1]["content"] = None
    as_openai[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"cell":"nand"}'
    assert stored(tmp_path, as_openai) == expected

    (tmp_path / "hub").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "hub" / "train.parquet")
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        cells = [[json.dumps(row["messages"]), json.dumps(row["tools"])] for row in rows]
        csv.writer(file).writerows([["messages", "tools"], *cells])
    for name in ("hub/train.parquet", "rows.csv"):
        assert chats.stored(Chat(paths=[str(tmp_path / name)], **ALL), tmp_path) == expected
    assert chats.stored(Chat(path=str(tmp_path / "hub"), **ALL), tmp_path) == expected


def test_blank_rows_of_a_spreadsheet_are_skipped_but_half_filled_ones_refused(tmp_path):
    (sheet := tmp_path / "sheet.csv").write_text('Q,A\n,\n"Add\n\n1, 2",3\n, \n')
    dataset = Chat(paths=[str(sheet)], prompt="Q", reply="A", **ALL)
    assert chats.stored(dataset, tmp_path) == stored(tmp_path, [PLAIN])
    sheet.write_text("Q,A\nWhy?,\n")
    with pytest.raises(Refused, match=r"line 2: the reply in 'A' is blank\. Fill it in"):
        chats.stored(dataset, tmp_path)


def test_an_alpaca_pair_keeps_its_input_and_history(tmp_path):
    sides = {"chosen": "3", "rejected": "4"}
    alpaca = {"instruction": "Add", "input": "1, 2", "history": '[["a", "b"]]', **sides}
    spelled = {"prompt": [say("user", "a"), say("assistant", "b"), PLAIN["messages"][0]], **sides}
    assert stored(tmp_path, [alpaca], Pairs) == stored(tmp_path, [spelled], Pairs)


REFUSES_SYSTEM = "{{ raise_exception('No system!') if messages[0].role == 'system' }}" + chats.TURNS


@pytest.mark.parametrize(
    ("row", "template", "fault"),
    [
        (
            {"messages": [say("narrator", "a"), say("assistant", "b")]},
            None,
            "'narrator' is unknown",
        ),
        ({"messages": [say("user", "a")]}, None, "no reply"),
        ({"messages": [say("user", "a"), say("assistant", " ")]}, None, "message 2 is empty"),
        (
            {"messages": [say("user", [{"type": "image"}]), say("assistant", "b")]},
            None,
            "isn't text",
        ),
        ({"messages": [say("user", "\ud800"), say("assistant", "b")]}, None, "surrogate"),
        ({"text": "a"}, None, "data.prompt=NAME"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, None, "data=pairs objective=dpo"),
        ({"prompt": str(PLAIN["messages"][:1]), "reply": "b"}, None, "expected JSON"),
        ({**PLAIN, "system": "Hi"}, REFUSES_SYSTEM, "refuses this chat: 'No system!'"),
        (WITH_TOOLS, chats.MOVES_SYSTEM, "leaves out the call"),
    ],
)
def test_a_bad_row_is_refused_with_its_place_or_counted(row, template, fault, tmp_path):
    rows = [PLAIN, row, PLAIN]
    with pytest.raises(Refused, match=rf"rows.jsonl, line 2: .*{fault}.*data.skip_bad=true"):
        stored(tmp_path, rows, template=template)
    lenient = Chat(paths=[str(tmp_path / "rows.jsonl")], template=template, skip_bad=True, **ALL)
    _, prepared = chats.prepare(lenient, tmp_path)
    assert prepared.stores[0].documents == 2
    assert [note[-4:] for note in prepared.notes] == [": 1."]


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", "no special token"),
        ("{% for m in messages %}", "not valid Jinja"),
        ("/nowhere/chat.jinja", "can't read"),
    ],
)
def test_a_template_that_cannot_work_is_refused(template, fault, tmp_path):
    with pytest.raises(Refused, match=f"data.template: .*{fault}"):
        stored(tmp_path, [PLAIN], template=template)


def test_only_a_model_with_a_template_is_offered_for_chat():
    assert _can_chat(chats.codec_with()) and not _can_chat(chats.codec_with(None))


def test_the_date_is_pinned(tmp_path):
    (record,) = stored(tmp_path, [PLAIN], template="{{ strftime_now('%F') }}" + chats.TURNS)
    assert chats.codec_with().decode(record["tokens"]).startswith("2024-07-26")


def test_a_base_model_gets_a_template_that_transformers_renders_alike(tmp_path):
    dataset = Chat(paths=[chats.write(tmp_path / "rows.jsonl", [WITH_TOOLS])], **ALL)
    codec, prepared = chats.prepare(dataset, tmp_path, chats.codec_with(None))
    assert codec.fingerprint() == chats.codec_with(None).fingerprint()
    codec.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    store = zarr.open_group(prepared.stores[0].path, mode="r")
    record = {name: store[name][:].tolist() for name in ("tokens", "mask")}
    expected = theirs.apply_chat_template(WITH_TOOLS["messages"], tools=TOOLS)
    assert record["tokens"] == expected["input_ids"]
    assert targets(record).endswith("</tool_call><|endoftext|> It is 4. <|endoftext|>")


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_every_record_once_in_rows_that_fit(seed):
    rng = random.Random(seed)
    room = rng.choice([1, 7, 64, 300])
    least = rng.randint(0, room)
    lengths = np.array([rng.randint(least, room) // rng.randint(1, 4) for _ in range(200)])
    bins = Bins(lengths, room)
    for epoch in (0, 3):
        rows = [bins.records(epoch * len(bins) + index, seed) for index in range(len(bins))]
        assert sorted(sum(rows, [])) == np.flatnonzero(lengths).tolist()  # noqa: RUF017
        assert all(0 < lengths[row].sum() <= room for row in rows)


def test_rows_are_full():
    lengths = np.random.default_rng(0).lognormal(5.2, 0.35, 3000).astype(np.int64).clip(max=1000)
    assert lengths.sum() / len(Bins(lengths, 1025)) / 1025 > 0.99


def findings(folder, rows, *overrides, prepare=False):
    (folder / "tokenizer").mkdir(exist_ok=True)
    chats.codec_with().save(folder / "tokenizer")
    lines = ["tokenizer=hf", f"tokenizer.path={folder / 'tokenizer'}", "train.seq_len=63"]
    lines += ["data=chat", *overrides, f"data.paths={chats.write(folder / 'rows.jsonl', rows)}"]
    job = Job(Config.resolve(tiny.recipe, lines))
    if prepare:
        job.prepare_data()
    return [f"{each.level} {each}" for each in job.plan.data.check(job.plan)]


def test_overlong_chats_are_counted_and_keep_a_target(tmp_path):
    long_reply = {"messages": [say("user", "a"), say("assistant", "b" * 80)]}
    long_prompt = {"messages": [say("user", "a" * 80), say("assistant", "b")]}
    rows = [PLAIN, long_reply, long_prompt]
    for prepare in (False, True):
        (found,) = findings(tmp_path, rows, prepare=prepare)
        assert "2 of the 3 chats" in found and "1 are cut, and 1 are dropped" in found
    assert findings(tmp_path, rows, found.rpartition(" ")[2]) == []
    assert "0 are cut, and 2 are dropped" in findings(tmp_path, rows, "data.overlong=drop")[0]
    assert findings(tmp_path, rows, "data.overlong=refuse")[0].startswith("error data.overlong")

    samples = chats.samples(Chat(paths=[str(tmp_path / "rows.jsonl")], **ALL), tmp_path, 64)
    sizes = Counter((len(s.tokens), int(s.extras["mask"].sum())) for s in (samples[0], samples[1]))
    assert (len(samples), sizes) == (2, {(31, 2): 1, (64, 44): 1})


@pytest.mark.parametrize("prepare", [False, True])
def test_text_warns_of_rendered_chats(prepare, tmp_path):
    rendered = [{"text": f"<|im_start|>user\n{number}<|im_end|>"} for number in range(20)]
    (found,) = findings(tmp_path, rendered, "data=text", prepare=prepare)
    assert found.startswith("warning") and "and then use data=chat." in found
    assert findings(tmp_path, [{"text": "a | b <c>"}], "data=text", prepare=prepare) == []


def test_pairs_in_every_shape_have_targets_only_where_they_differ(tmp_path):
    before = [say("user", "a"), say("assistant", "b"), say("user", "c")]
    good, bad = [say("assistant", "yes")], [say("assistant", "no")]
    rows = [
        {"prompt": before, "chosen": "yes", "rejected": "no"},
        {"prompt": before, "chosen": good, "rejected": bad[0]},
        {"prompt": "c", "chosen": before + good, "rejected": before + bad},
    ]
    first, *others = stored(tmp_path, rows, Pairs)
    assert others == [first, first]
    assert targets(first) == "yes<|over|>no<|over|>"
    assert first["side"].count(0) == first["side"].count(1) + 1


@pytest.mark.parametrize(
    ("chosen", "rejected", "fault"),
    [
        ("b", "b", "are the same"),
        ("b", " b ", "are the same"),
        ("b", None, "the reply in 'rejected' is blank"),
        (PLAIN["messages"], [say("user", "?"), say("assistant", "4")], "differ in message 1"),
    ],
)
def test_a_bad_pair_is_refused(chosen, rejected, fault, tmp_path):
    with pytest.raises(Refused, match=f"line 1: .*{fault}"):
        stored(tmp_path, [{"prompt": "a", "chosen": chosen, "rejected": rejected}], Pairs)


def test_pairs_with_one_prompt_share_a_split(tmp_path):
    rows = [{"prompt": f"{n // 4}", "chosen": f"a{n}", "rejected": "b"} for n in range(200)]
    pairs = Pairs(paths=[chats.write(tmp_path / "rows.jsonl", rows)], split=(1, 1))
    codec, prepared = chats.prepare(pairs, tmp_path)
    prompts = []
    for split in ("train", "validation"):
        records = pairs.stored(prepared, codec, split)
        texts = [codec.decode(records[i]["tokens"]) for i in range(len(records.lengths))]
        prompts.append({text.split("\n")[1] for text in texts})
    assert all(prompts) and not prompts[0] & prompts[1]


def test_a_cut_pair_keeps_two_different_replies(tmp_path):
    replies = [("b" * 90, "c"), ("b" * 90, "c" * 90), ("b" * 90 + "x", "b" * 90 + "y")]
    rows = [{"prompt": "a", "chosen": chosen, "rejected": other} for chosen, other in replies]
    pairs = Pairs(paths=[chats.write(tmp_path / "rows.jsonl", rows)], overlong="cut", **ALL)
    samples = chats.samples(pairs, tmp_path, 64)
    assert len(samples) == 2
    for sample in (samples[0], samples[1]):
        assert len(sample.tokens) <= 64
        assert [side.any() for side in np.split(sample.extras["mask"], sample.starts[1:])] == [1, 1]


def test_a_bad_template_in_a_blend_is_named_by_its_own_key(tmp_path):
    paths = [chats.write(tmp_path / "rows.jsonl", [PLAIN])]
    chat = conf(Chat)(paths=paths, template=str(tmp_path / "missing.jinja"))
    found = check(tiny.recipe.replace(data=conf(Blend)(sources={"c": chat}))).findings
    assert {each.key for each in found if each.level == "error"} == {"data.sources.c.template"}
