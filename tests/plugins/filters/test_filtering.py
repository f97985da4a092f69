"""Filters inside `prepare`."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import pytest

from corpora import Listed, prepare, stored_texts, write_jsonl
from treadle import Config, Filter, Refused, Workspace
from treadle.console import log
from treadle.data import DocumentDataset, digest
from treadle.testing import sample_documents
from treadle_plugins.datasets import Blend, Chat, Synthetic, Text
from treadle_plugins.datasets import corpus as corpus_module
from treadle_plugins.filters import Decontaminate, ExactDuplicates, Length, NearDuplicates, Redact
from treadle_plugins.tokenizers import BPE
from treadle_tools.preparing.filtering import scanning
from treadle_tools.preparing.filtering.together import filtered_parts

TEXTS = [text for text in sample_documents(120) if len(text) > 250][:60]


@dataclass(kw_only=True)
class Spy(Filter):
    """Notes each text in a file, and fails on one while a flag file exists."""

    folder: Path
    fails_on: str = ""

    def keep(self, text):
        if text == self.fails_on and (self.folder / "flag").exists():
            raise KeyError("oops")
        with (self.folder / "seen").open("a") as seen:
            seen.write(text + "\n")
        return True


def report(details):
    return {entry["name"]: entry for entry in json.loads(Path(details["filters"]).read_text())}


@pytest.fixture
def warnings():
    found, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    log.addHandler(handler)
    yield found
    log.removeHandler(handler)


def test_filters_run_in_order_whatever_the_workers_and_parts(tmp_path, monkeypatch):
    mailed = [f"{TEXTS[0]} {name}@example.org" for name in ("al", "bo")]
    first = write_jsonl(tmp_path / "a.jsonl", ["", "tiny", *mailed, *TEXTS[1:40]])
    second = write_jsonl(tmp_path / "b.jsonl", [TEXTS[5], TEXTS[6].upper(), *TEXTS[40:]])
    filters = {"l": Length(), "r": Redact(), "e": ExactDuplicates(), "n": NearDuplicates()}
    data = Text(paths=[first, second], split=(1, 0), filters=filters)
    _, whole = prepare(data, tmp_path / "one")
    monkeypatch.setattr(corpus_module, "SMALLEST_PART", 2**13)
    prepare(data, tmp_path / "two", workers=2, shard=(1, 2))
    _, divided = prepare(data, tmp_path / "two", workers=2)

    assert stored_texts(whole) == [f"{TEXTS[0]} <EMAIL>", *TEXTS[1:]] == stored_texts(divided)
    assert len(divided.stores) > 1 and whole.fingerprint == divided.fingerprint
    found = report(whole.details)
    assert found == report(divided.details)
    counts = [(each["documents"], each["removed"], each["changed"]) for each in found.values()]
    assert counts == [(64, 1, 0), (63, 0, 2), (63, 2, 0), (61, 1, 0)]
    [near] = found["n"]["examples"]
    assert (near["where"], near["original_where"]) == (f"{second}, line 2", f"{first}, line 10")
    assert near["text"] == TEXTS[6].upper()[:300] and near["original"] == TEXTS[6][:300]
    change = found["r"]["examples"][0]
    assert change["text"].endswith("al@example.org") and change["after"].endswith("<EMAIL>")


def test_duplicates_are_found_across_a_blend_and_held_out_copies_win(tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [TEXTS[0], "tiny"])
    a = Text(
        paths=[write_jsonl(tmp_path / "a.jsonl", [TEXTS[0] + " x", *TEXTS[1:9]])], split=(1, 0)
    )
    b = Text(paths=[write_jsonl(tmp_path / "b.jsonl", TEXTS[7:20])], validation_paths=[held])
    a.filters = {"own": Length(max_chars=10_000)}
    inner = Blend(sources={"b": b}, filters={"short": Length()})
    blend = Blend(sources={"inner": inner, "a": a}, filters={"n": NearDuplicates()})
    _, prepared = prepare(blend, tmp_path / "cache")
    assert stored_texts(prepared) == TEXTS[1:20]
    assert stored_texts(prepared, "validation") == [TEXTS[0], "tiny"]
    assert list(report(prepared.details["sources"]["a"]["details"])) == ["own", "n"]
    assert [note.partition(" (")[0] for note in prepared.notes if "The filter" in note] == [
        "a: The filter 'own' removed 0 of 9 documents",
        "The filter 'n' removed 3 of 24 documents",
        "The filter 'short' removed 0 of 15 documents",
    ]
    sample = blend.fit_sample(Workspace(cache=tmp_path / "cache"), 10**6)
    assert sorted(sample.documents()) == sorted(TEXTS[1:20])

    blend.sources["ids"] = Synthetic()
    with pytest.raises(Refused, match=r"data.filters.n: the source 'ids' has tokens and no text"):
        prepare(blend, tmp_path / "cache")


def test_near_copies_never_straddle_the_splits(tmp_path):
    texts = TEXTS + [text.upper() for text in TEXTS]
    _, prepared = prepare(
        Listed(texts=texts, split=(1, 1), filters={"n": NearDuplicates()}), tmp_path
    )
    train, validation = stored_texts(prepared), stored_texts(prepared, "validation")
    assert train and validation and sorted(train + validation) == sorted(TEXTS)


def test_chats_are_rewritten_by_message_and_compared_without_their_system_prompt(tmp_path):
    def chat(question, answer, system=" ".join(TEXTS[:20])):  # noqa: B008
        turns = zip(("system", "user", "assistant"), (system, question, answer), strict=True)
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    def calling(address):
        row = chat("Write to them.", "")
        row["messages"][-1]["tool_calls"] = [{"name": "mail", "arguments": {"to": address}}]
        return row

    rows = [chat(TEXTS[20], "Ask al@example.org."), chat(TEXTS[21], "No."), chat(TEXTS[21], "NO")]
    rows += [calling("al@example.org"), calling("the team")]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    filters = {"r": Redact(), "e": ExactDuplicates(), "n": NearDuplicates()}
    data = Chat(paths=[str(tmp_path / "chats.jsonl")], split=(1, 0), filters=filters)
    codec, prepared = prepare(data, tmp_path / "cache", BPE(vocab_size=300))
    stored = data.stored(prepared, codec, "train")
    texts = [codec.decode(stored[i]["tokens"].tolist()) for i in range(len(stored.lengths))]
    assert len(texts) == 4 and not any("@" in text for text in texts)
    assert "Ask <EMAIL>." in texts[0] and "No." in texts[1] and "<EMAIL>" in texts[2]


def test_removing_everything_is_refused_and_over_half_is_warned_of(tmp_path, warnings):
    path = write_jsonl(tmp_path / "a.jsonl", ["\x1b[2Jone", "two", "a longer one"])
    with pytest.raises(Refused, match=r"(?s)data.filters.l: it removes all 3 .*line 2: 'two'"):
        prepare(Text(paths=[path], filters={"l": Length()}), tmp_path / "cache")
    prepare(Text(paths=[path], filters={"l": Length(min_chars=4)}), tmp_path / "cache")
    assert warnings == []
    prepare(Text(paths=[path], filters={"l": Length(min_chars=9)}), tmp_path / "cache")
    [warning] = warnings
    assert "over half" in warning and r"line 1: '\x1b[2Jone'" in warning


def test_a_filter_that_raises_names_the_document(tmp_path):
    (tmp_path / "flag").touch()
    path = write_jsonl(tmp_path / "a.jsonl", ["", *TEXTS])
    source = Text(paths=[path], filters={"spy": Spy(folder=tmp_path, fails_on=TEXTS[7])})
    with pytest.raises(Refused) as caught:
        prepare(Blend(sources={"a": source}), tmp_path / "cache")
    message = str(caught.value)
    assert message.startswith(f"data.sources.a.filters.spy: the filter failed on {path}, line 9")
    assert "KeyError" in message and "test_filtering.py" in message


def test_a_filter_with_a_misnamed_method_is_refused(tmp_path):
    class Misnamed(Filter):
        def filter(self, text):
            return False

    with pytest.raises(Refused, match=r"data.filters.m: Misnamed would do nothing.*`keep"):
        prepare(Listed(texts=TEXTS, filters={"m": Misnamed()}), tmp_path / "cache")


def test_finished_work_is_kept_and_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "FIRST_PIECE_BYTES", 1000)
    (tmp_path / "flag").touch()
    spy = Spy(folder=tmp_path, fails_on=TEXTS[50])
    data = Listed(texts=TEXTS, split=(1, 0), filters={"spy": spy})
    with pytest.raises(Refused, match="document 51 of data"):
        prepare(data, tmp_path / "cache")
    for name in ("flag", "seen"):
        (tmp_path / name).unlink()
    _, prepared = prepare(data, tmp_path / "cache", workers=2)
    seen = (tmp_path / "seen").read_text().splitlines()
    assert set(TEXTS[50:]) <= set(seen) <= set(TEXTS[30:]) and len(set(seen)) == len(seen)
    assert prepare(data, tmp_path / "cache")[1] == prepared
    assert (tmp_path / "seen").read_text().splitlines() == seen
    # Filters that did nothing share the tokens of no filters.
    assert (
        prepare(Listed(texts=TEXTS, split=(1, 0)), tmp_path / "cache")[1].stores == prepared.stores
    )


def test_a_changed_task_file_is_noticed_and_a_bad_one_names_its_key(tmp_path):
    task = tmp_path / "task.txt"
    data = Listed(texts=TEXTS[:5], split=(1, 0), filters={"d": Decontaminate(paths=[str(task)])})
    for index in (0, 4):
        task.write_text(TEXTS[index])
        kept = stored_texts(prepare(data, tmp_path / "cache")[1])
        assert kept == [text for text in TEXTS[:5] if text != TEXTS[index]]
    task.write_bytes(b"caf\xe9 au lait")
    with pytest.raises(Refused, match=r"data\.filters\.d\.encoding="):
        prepare(data, tmp_path / "cache")


def test_datasets_from_before_filters_keep_their_keys_and_settings(tmp_path):
    @dataclass(kw_only=True)
    class Versioned(DocumentDataset):
        def version(self):
            return "1"

    @dataclass(kw_only=True)
    class Query(Versioned):
        filters: tuple = ("year > 2000",)

    for data, own in ((Versioned(), []), (Query(), [("filters", ("year > 2000",))])):
        [part], record = filtered_parts(data, Workspace(cache=tmp_path))
        assert part.key() == digest(type(data).__qualname__, repr([*own, ("split", None)]), "1")
        assert record is None


def test_the_order_of_filters_is_part_of_a_run_s_identity():
    lines = ["+data.filters.a=redact", "+data.filters.b=exact_duplicates"]
    assert len({Config.resolve("quickstart", each).dir for each in ([], lines, lines[::-1])}) == 3
