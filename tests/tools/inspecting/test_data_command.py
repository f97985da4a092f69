import random
import re
import statistics
import tracemalloc
from collections import Counter
from dataclasses import dataclass
from html.parser import HTMLParser

import numpy as np
import pytest

import chats
import tiny
from commands_here import treadle
from corpora import sentences, write_jsonl
from treadle import Dataset, Prepared, Sample, Samples, Window, check
from treadle.testing import run
from treadle_plugins.tokenizers import Bytes
from treadle_tools.inspecting.overlap import PASSAGE, find_overlaps
from treadle_tools.inspecting.sources import _StreamReader, sources_of

HOSTILE = "</pre><script>alert(1)</script> \x1b[2J\x1b]0;title\x07 [red]\u202e &amp; end of line"
BLEND = """
from treadle import Recipe, Train, conf
from treadle_plugins.datasets import Blend, Synthetic, Text
from treadle_plugins.models import Llama

recipe = Recipe(
    data=conf(Blend)(sources=SOURCES),
    tokenizer="bytes",
    model=conf(Llama)(layers=1, width=16, heads=2),
    callbacks={"wandb": None},
    train=Train(steps=2, seq_len=16, global_batch=8, log_every=1, eval_tokens=16),
)
"""


def letters(rng, count):
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=count))


def text_data(folder, train, validation=("held out",)):
    write_jsonl(folder / "train.jsonl", train)
    write_jsonl(folder / "val.jsonl", validation)
    paths = [f"data.paths={folder / 'train.jsonl'}", f"data.validation_paths={folder}/val.jsonl"]
    return [tiny.FILE, "data=text", *paths]


def blend(folder, sources):
    (folder / "mix.py").write_text(BLEND.replace("SOURCES", sources))
    return folder / "mix.py"


def splits(*arguments):
    return treadle("data", *arguments, "--json").json["sources"]["data"]["splits"]


def text_of(part, only_targets=False):
    return "".join(span["text"] for span in part["spans"] if span["target"] or not only_targets)


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = Counter(), ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1

    def handle_data(self, data):
        self.text += data


def test_counts_lengths_and_repeats_are_those_of_the_texts(tmp_path):
    rng = random.Random(0)
    pool = [letters(rng, rng.randint(20, 60)) for _ in range(150)]
    texts = ["\n  ".join(rng.choices(pool, k=rng.randint(1, 4))) for _ in range(120)]
    texts += [*texts[:7], "0" * 3000]
    found = treadle("data", *text_data(tmp_path, texts), "--json").json
    train = found["sources"]["data"]["splits"]["train"]
    lengths = [len(text) + 1 for text in texts]
    lines = Counter(s for t in texts for line in t.split("\n") if len(s := line.strip()) >= 30)
    assert (train["documents"], train["tokens"]) == (len(texts), sum(lengths))
    assert train["lengths"]["median"] == statistics.median_low(lengths)
    assert train["lengths"]["max"] == 3001
    assert train["lengths"]["histogram"][6] == sum(64 <= n < 128 for n in lengths)
    assert train["bytes_per_token"] == pytest.approx(1 - len(texts) / sum(lengths))
    assert train["repeated_documents"] == pytest.approx(1 - len(set(texts)) / len(texts))
    assert train["repeated_lines"] == pytest.approx(1 - len(lines) / lines.total())
    assert found["repeated_lines"][0]["count"] == max(lines.values())
    assert [set(each["text"]) for each in train["repetitive"]] == [{"0"}]
    assert train["first"] == texts[0]
    assert found["sources"]["data"]["epochs"] == pytest.approx(80 * 16 / sum(lengths), rel=0.01)
    assert set(found["read"].values()) == {1}


def test_overlap_finds_a_shared_passage_and_a_short_document(tmp_path):
    rng = random.Random(1)
    passage, short = letters(rng, 80), letters(rng, 12)
    train = [f"1{passage}2", letters(rng, 300), short, letters(rng, 99)]
    validation = [f"{letters(rng, 70)}3{passage}4", letters(rng, 200), short]
    found = splits(*text_data(tmp_path, train, validation))["validation"]
    assert found["overlap"]["share"] == pytest.approx((80 + 13) / found["tokens"])
    assert found["overlap"]["examples"] == [passage, short]


class InMemory:
    def __init__(self, tokens):
        self.tokens = tokens

    def __len__(self):
        return len(self.tokens)

    def read(self, start, stop):
        return self.tokens[start:stop], np.zeros(int(start == 0), np.int64)


@pytest.mark.parametrize("seed", range(5))
def test_overlap_agrees_with_sets_of_passages_across_blocks(seed):
    rng = np.random.default_rng(seed)
    train, held = rng.integers(0, 100, 70_000), rng.integers(0, 100, 3000)
    for start in (2**16 - int(rng.integers(0, 60)), *rng.integers(0, 69_000, 8)):
        at, size = rng.integers(0, 2800), rng.integers(PASSAGE - 3, 90)
        held[at : at + size] = train[start : start + size]
    known = {train[i : i + PASSAGE].tobytes() for i in range(len(train))}
    covered = np.zeros(len(held), bool)
    for i in range(len(held) - PASSAGE + 1):
        covered[i : i + PASSAGE] |= held[i : i + PASSAGE].tobytes() in known
    one, other = _StreamReader(InMemory(held), 1), _StreamReader(InMemory(train), 1)
    found = find_overlaps({one: len(held)}, {other: len(train)}, Bytes().build(()))
    assert found[one].share == covered.mean() > 0


def test_a_huge_corpus_is_sampled_in_little_memory_and_says_so():
    arguments = ["data", tiny.FILE, f"data.tokens={10**15}", "--tokens=100000"]
    assert "there may be more overlap" in " ".join(treadle(*arguments).out.split())
    tracemalloc.start()
    train = splits(*arguments[1:])["train"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert train["tokens"] == 10**15 and train["tokens_read"] <= 100_000
    assert train["estimated"] == ["documents"]
    assert train["documents"] == pytest.approx(10**15 / 256, rel=0.2)


def test_sampled_lengths_keep_documents_that_are_longer_than_a_stretch(tmp_path):
    rng = random.Random(2)
    texts = [letters(rng, 699) for _ in range(100)]
    lengths = splits(*text_data(tmp_path, texts), "--tokens=4000")["train"]["lengths"]
    assert lengths["min"] == lengths["max"] == 700


def test_token_files_are_counted_exactly(tmp_path):
    end = Bytes().build(()).special.end
    ids = [token for text in sentences(300) for token in (*text.encode(), end)]
    np.save(tmp_path / "ids.npy", np.array(ids, np.uint16))
    data = ["data=tokens", f"data.paths={tmp_path / 'ids.npy'}", "data.split=80,10,10"]
    found = splits(tiny.FILE, *data, "--tokens=2000").values()
    assert [each["estimated"] for each in found] == [[], [], []]
    assert sum(each["documents"] for each in found) == 300
    assert sum(each["tokens"] for each in found) == len(ids)


@dataclass(kw_only=True)
class Opaque(Dataset, Samples):
    """Shows nothing but samples."""

    def prepare(self, codec, workspace):
        return Prepared(fingerprint="opaque")

    def open(self, prepared, codec, split, window, seed):
        return self

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return Sample(np.full(65, 97 + index % 20), np.zeros(0, np.int64), "data", 64)


def test_a_dataset_of_bare_samples_is_measured_through_them():
    codec, dataset = Bytes().build(()), Opaque()
    [source] = sources_of(dataset, dataset.prepare(codec, None), codec, Window(65, 1))
    assert source.splits["train"].tokens == 40 * 64
    plugin = f"data={{_target_:{__name__}.Opaque}}"
    found = splits(tiny.FILE, plugin, "train.seq_len=64")
    assert (found["train"]["documents"], found["train"]["lengths"]) == (None, None)
    assert found["train"]["repeated_lines"] == 0.5
    assert found["validation"]["overlap"]["share"] == 1
    assert "~2,560" in treadle("data", tiny.FILE, plugin, "train.seq_len=64").out


def test_chats_have_only_their_replies_marked(tmp_path):
    rows = chats.random_chats(30, turns=1)
    chats.codec_with().save(tmp_path)
    data = ["data=chat", f"data.paths={chats.write(tmp_path / 'chats.jsonl', rows)}"]
    data += ["tokenizer=hf", f"tokenizer.path={tmp_path}", "train.seq_len=128"]
    replies = {}
    for row in rows:
        user, reply = (message["content"] for message in row["messages"])
        whole = f"<|turn|>user\n{user}<|over|>\n<|turn|>assistant\n{reply.strip()}<|over|>\n"
        replies[whole] = f"{reply.strip()}<|over|>"
    found = treadle("data", tiny.FILE, *data, "--json").json
    assert sum(each["documents"] for each in found["sources"]["data"]["splits"].values()) == 30
    parts = [part for sample in found["step"]["samples"] for part in sample["parts"]]
    assert len(parts) > 4
    for part in parts:
        assert text_of(part, only_targets=True) == replies[text_of(part)]
    assert "assistant\n    | ⟦" in treadle("data", tiny.FILE, *data, "--step=2").out


def test_pairs_show_each_side_and_their_prompts_are_no_repeats(tmp_path):
    rng = random.Random(3)
    rows = [{"prompt": letters(rng, 40), "chosen": "yes", "rejected": "no"} for _ in range(20)]
    chats.codec_with().save(tmp_path)
    data = ["data=pairs", f"data.paths={chats.write(tmp_path / 'pairs.jsonl', rows)}"]
    data += ["tokenizer=hf", f"tokenizer.path={tmp_path}", "train.seq_len=160", "objective=dpo"]
    found = treadle("data", tiny.FILE, *data, "--json").json
    assert found["sources"]["data"]["splits"]["train"]["repeated_lines"] == 0
    for sample in found["step"]["samples"]:
        marked = [(part["side"], text_of(part, only_targets=True)) for part in sample["parts"]]
        assert marked == [("chosen", "yes<|over|>"), ("rejected", "no<|over|>")]


def test_masked_words_and_unknown_tokens(tmp_path):
    texts = [f"the {word} is on the wire" for word in ("clock", "net", "pin") * 20]
    data = text_data(tmp_path, texts, ["the 日 is on the 本"])
    data += ["tokenizer=wordpiece", "tokenizer.vocab_size=300", "model=bert", "objective=mlm"]
    found = treadle("data", *data, "--json", "--samples=8").json
    assert found["sources"]["data"]["splits"]["train"]["unknown"] == 0
    assert found["sources"]["data"]["splits"]["validation"]["unknown"] == pytest.approx(2 / 7)
    inputs = Counter()
    for sample in found["step"]["samples"]:
        [part] = sample["parts"]
        assert text_of(part).startswith("[CLS]") and " is on the wire[SEP]" in text_of(part)
        assert sample["targets"] in (1, 2)  # 15% of twelve words.
        inputs.update(span["input"] for span in part["spans"] if span["target"])
    assert inputs.most_common(1)[0][0] == "[MASK]"


def test_documents_stay_text(tmp_path):
    data = text_data(tmp_path, [f"{HOSTILE}\n{HOSTILE}"] * 3, [HOSTILE])
    out = treadle("data", *data, "train.seq_len=128", "-o", tmp_path / "page.html").out
    assert "[red]\\u202e" in out and not {*"\x1b\x07\u202e"} & {*out}
    page = Page(tmp_path / "page.html")
    assert not page.tags["script"] and page.tags["rect"] and page.tags["mark"]
    assert page.text.count("</pre><script>alert(1)</script> \\x1b[2J") >= 4


def test_sources_are_compared_with_each_other(tmp_path):
    rng = random.Random(4)
    texts = [letters(rng, 99) for _ in range(30)]
    for name, own in {"a": texts[:20], "b": texts[15:], "v": texts[:1]}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", own)
    a = f"conf(Text)(paths=['{tmp_path}/a.jsonl'], split=(1, 0))"
    b = f"conf(Text)(paths=['{tmp_path}/b.jsonl'], validation_paths=['{tmp_path}/v.jsonl'])"
    recipe = blend(tmp_path, f"{{'a': {a}, 'web': conf(Blend)(sources={{'b': {b}}})}}")
    found = treadle("data", recipe, "--json").json["sources"]
    assert found["web/b"]["splits"]["train"]["repeated_documents"] == pytest.approx(5 / 15)
    assert found["web/b"]["epochs"] == pytest.approx(8 * 16 / 1500, rel=0.02)
    [chosen] = treadle("data", recipe, "--json", "--source=web").json["sources"].values()
    assert chosen["splits"]["validation"]["overlap"]["share"] == 1
    assert "'wbe/b'" in treadle("data", recipe, "--source=wbe/b", expect=2).err


def many_sources(folder):
    each = "conf(Synthetic)(seed=n, tokens=9000 if n == 123 else 200, held_out_tokens=17)"
    return blend(folder, f"{{f'source{{n}}': {each} for n in range(300)}}")


def test_300_sources_stay_readable(tmp_path):
    out = treadle("data", many_sources(tmp_path), "-o", tmp_path / "data.html").out
    assert len(out.splitlines()) < 100 and "source123" in out and "all 300" in out
    page = Page(tmp_path / "data.html")
    assert all(f"source{n}" in page.text for n in range(300))


def test_the_validation_of_300_sources_is_one_short_line_and_one_table(tmp_path):
    folder = run(str(many_sources(tmp_path)), [f"run.dir={tmp_path / 'run'}"])
    last = folder.metrics()[-1]
    losses = {key[9:]: value for key, value in last.items() if key.startswith("val/loss/")}
    worst = max(losses, key=losses.get)
    line = [line for line in folder.log(0).read_text().splitlines() if "val/loss" in line][-1]
    assert len(losses) == 300 and len(line) < 200
    assert f"val/loss {last['val/loss']:.4f}" in line
    assert f"highest {losses[worst]:.4f} ({worst})" in line
    treadle("report", folder.path, "-o", tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.tags["figure"] < 15
    assert all(f"{loss:.4f}" in page.text for loss in losses.values())


@pytest.mark.parametrize("step", [0, 11])
def test_a_step_outside_the_run_is_refused(step):
    assert "1 to 10" in treadle("data", tiny.FILE, f"--step={step}", expect=2).err


def test_json_is_all_that_is_printed(tmp_path):
    ended = treadle("data", tiny.FILE, "--json", "--step=3", "-o", tmp_path / "page.html")
    assert [sample["index"] for sample in ended.json["step"]["samples"]] == [16, 17, 18, 19]


def test_each_filter_is_shown_with_what_it_removed_and_changed(tmp_path):
    rng = random.Random(5)
    texts = [" ".join(letters(rng, 6) for _ in range(50)) for _ in range(20)]
    planted = ["<b>\x1b[2J", texts[3], "a\n" * 9 + f"write to al@example.org {texts[4][::-1]}"]
    data = text_data(tmp_path, [*texts, *planted], [texts[0][::-1]])
    data += ["+data.filters.short=length", "+data.filters.copies=exact_duplicates"]
    data += ["+data.filters.private=redact"]
    source = treadle("data", *data, "--json").json["sources"]["data"]
    effects = [(each["name"], each["removed"], each["changed"]) for each in source["filters"]]
    assert effects == [("short", 1, 0), ("copies", 1, 0), ("private", 0, 1)]
    assert source["splits"]["train"]["documents"] == 21
    assert source["splits"]["train"]["repeated_documents"] == 0

    out = treadle("data", *data, "-o", tmp_path / "page.html").out
    page = Page(tmp_path / "page.html")
    for shown in (out, page.text):
        assert re.search(r"short removed \S*train.jsonl\D+21\W+<b>\\x1b\[2J", shown)
        assert re.search(rf"and kept \S*train.jsonl\D+4\W+{texts[3][:40]}", shown)
        assert re.search(r"write to al@example.org.*\s*which became\W+write to (?!al@)", shown)


def test_a_blend_s_filters_are_summed_and_name_copies_across_sources(tmp_path):
    rng = random.Random(6)
    texts = [letters(rng, 99) for _ in range(30)]
    for name, own in {"a": texts[:20], "b": texts[16:]}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", own)
    each = f"conf(Text)(paths=[f'{tmp_path}/{{n}}.jsonl'], split=(1, 0))"
    command = ["data", blend(tmp_path, f"{{n: {each} for n in 'ab'}}")]
    command += ["+data.filters.copies=exact_duplicates"]
    found = treadle(*command, "--json").json["sources"]
    assert [found[name]["filters"][0]["removed"] for name in "ab"] == [0, 4]
    out = treadle(*command).out
    assert re.search(r"copies +34 +4 +11.8%", out)
    assert re.search(r"removed \S*b.jsonl.*and kept \S*a.jsonl", out, re.DOTALL)


def test_a_warning_of_rendered_chats_names_only_the_source_that_has_them(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", sentences(20))
    write_jsonl(tmp_path / "b.jsonl", ["<|user|>"] * 20)
    each = f"conf(Text)(paths=[f'{tmp_path}/{{n}}.jsonl'], split=(1, 0))"
    recipe = blend(tmp_path, f"{{n: {each} for n in 'ab'}}")
    findings = check(str(recipe), prepare=True).findings
    assert [f.key for f in findings if "rendered chats" in f.message] == ["data.sources.b"]
