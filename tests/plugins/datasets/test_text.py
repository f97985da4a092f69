import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from corpora import prepare, sentences, stored_texts, write_jsonl
from treadle import Failed, Refused, Workspace
from treadle_plugins.datasets import Text, corpus, decoding, json_files, reader
from treadle_plugins.datasets.files import File

TEXTS = ["plain", 'a, b; "c"\td', "two\n\nlines\n", "naïve\u2028日本\x85😀", " <|endoftext|> "]
JSONL = "".join(json.dumps({"id": 1, "text": each}, ensure_ascii=False) + "\n" for each in TEXTS)
RECORDS = [{"text": each} for each in TEXTS]


def table(delimiter=",", header=("id", "text"), texts=TEXTS):
    out = io.StringIO()
    rows = [(number, each)[-len(header) :] for number, each in enumerate(texts)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def parquet(**columns):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, row_group_size=2)
    return out.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def read(folder, name, content, **settings):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return documents(Text(paths=(str(path),), **settings), folder)


def documents(dataset, folder):
    parts = dataset.parts(Workspace(cache=folder / ".cache"))
    return [each for part in parts for each in part.documents()]


def findings(dataset):
    config = SimpleNamespace(cache=None)
    plan = SimpleNamespace(prepared=None, config=config, components=lambda: [("data", dataset)])
    return [str(finding) for finding in dataset.check(plan)]


SAME = {
    "clean.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "cr.jsonl": JSONL.replace("\n", "\r"),
    "blank.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "unended.jsonl": JSONL.rstrip("\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16be.jsonl": JSONL.encode("utf-16-be"),
    "CASED.JSONL": JSONL.replace('"text"', '"Text"'),
    "lines.json": JSONL,
    "no-extension": JSONL,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "objects.json": "\n".join(json.dumps(each, indent=2) for each in RECORDS),
    "strings.json": json.dumps(TEXTS),
    "a.jsonl.GZ": gzip.compress(JSONL.encode()),
    "a.jsonl.zst": zstd(JSONL.encode()[:50]) + zstd(JSONL.encode()[50:]),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "commas.csv": table(),
    "excel.csv": "\ufeff" + table(";", ("ID", " Text ")).replace("\n", "\r\n"),
    "separator.csv": "sep=;\n\n" + table(";"),
    "mac.csv": table().replace("\n", "\r"),
    "mac.tsv": table("\t").replace("\n", "\r").replace("two\r\rlines\r", "two\n\nlines\n"),
    "column.csv": table(header=("text",)),
    "tabs.tsv": table("\t").encode("utf-16"),
    "a.parquet": parquet(id=range(5), TEXT=TEXTS),
    "binary.parquet": parquet(text=[each.encode() for each in TEXTS]),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_documents(tmp_path, name):
    assert read(tmp_path, name, SAME[name]) == TEXTS


def test_nested_fields_and_other_encodings(tmp_path):
    rows = [{"a": {"b": "x", "c": 1}}, {"a": None}]
    assert read(tmp_path, "a.json", json.dumps(rows), field="a.b") == ["x", None]
    columns = parquet(a=[row["a"] for row in rows])
    assert read(tmp_path, "a.parquet", columns, field="a.b") == ["x", None]
    assert read(tmp_path, "a.txt", "café".encode("cp1252"), encoding="cp1252") == ["café"]


@pytest.mark.parametrize("indent", [None, 2])
def test_records_that_an_object_wraps(tmp_path, indent):
    wrapped = json.dumps({"version": 1, "data": RECORDS}, indent=indent)
    with pytest.raises(Refused, match=r"with data\.field=data\.text,"):
        read(tmp_path, "a.json", wrapped)
    assert read(tmp_path, "a.json", wrapped, field="data.text") == TEXTS
    with pytest.raises(Refused, match=r"found are 'text'.* data\.field=data\.NAME"):
        read(tmp_path, "a.json", wrapped, field="data.body")


def test_spaces_after_commas_are_padding_only_if_the_header_has_them(tmp_path):
    assert read(tmp_path, "a.csv", 'id, text\n1, a\n2, " b, c"\n') == ["a", " b, c"]
    assert read(tmp_path, "a.csv", "id,text\n1, a\n") == [" a"]


def test_a_tsv_that_quotes_nothing_keeps_its_quotation_marks(tmp_path):
    assert read(tmp_path, "a.tsv", 'id\ttext\n1\t"Hi," she said\n') == ['"Hi," she said']


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("file", ["a\nb\n\n \nc\n"]), ("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])],
)
def test_units_of_plain_text(tmp_path, unit, expected):
    assert read(tmp_path, "a.txt", "\ufeffa\r\nb\r\n\r\n \r\nc\r\n", unit=unit) == expected


@pytest.mark.parametrize("seed", range(8))
def test_no_boundary_of_a_range_or_a_buffer_changes_a_document(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(corpus, "SMALLEST_PART", chance.randint(20, 300))
    monkeypatch.setattr(json_files, "BLOCK", chance.randint(1, 40))
    monkeypatch.setattr(decoding, "_IN_MEMORY", chance.randint(10, 60))
    texts = [
        "".join(chance.choices('ab ,;"\\\n\t]}é😀', k=chance.randint(1, 90))) for _ in range(30)
    ]
    rows = [json.dumps({"text": each, "n": 1.5e3}, ensure_ascii=seed % 2 == 0) for each in texts]
    assert read(tmp_path, "a.jsonl", "\r\n".join(rows)) == texts
    assert read(tmp_path, "a.json", f"[{' , '.join(rows)}]") == texts
    assert read(tmp_path, "a.csv", table(",;"[seed % 2], texts=texts)) == texts


GOOD = b'{"text": "ok"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"text": "cut\n' + GOOD, "line 2: invalid JSON"),
        ("a.jsonl", GOOD + b'{"text": "\xff"}\n' + GOOD, r"line 2: invalid UTF-8 \(byte 0xff"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}\n' + GOOD, "line 2: .* lone surrogate"),
        ("a.jsonl", GOOD + b'{"id": 1, "body": ""}\n' + GOOD, "line 2: .* 'id', 'body'"),
        ("a.jsonl", GOOD + b'{"text": ["a"]}\n' + GOOD, "line 2: expected text"),
        ("a.jsonl", GOOD + b"[" * 10**5 + b"\n" + GOOD, "line 2: invalid JSON"),
        ("a.json", b'["ok",\n\n{"text": "\xff"}, "ok"]', "line 3: invalid UTF-8"),
        ("a.csv", b'id,text\n"1\n",ok\n2,un,quoted\n3,ok\n', "line 4: the row has 3 cells"),
        ("a.csv", b'id,text\n1,ok\n2,"a\n\xe9"\n3,ok\n', "line 4: invalid UTF-8"),
        ("a.parquet", parquet(text=[b"ok", b"\xff", b"ok"]), "row 2: invalid UTF-8"),
    ],
    ids=range(10),
)
def test_a_bad_row_is_named_or_else_skipped_and_counted(tmp_path, name, content, message):
    with pytest.raises(Refused, match=f"{name}, {message}.*data.skip_bad=true"):
        read(tmp_path, name, content)
    dataset = Text(paths=(str(tmp_path / name),), skip_bad=True, split=(1, 0))
    _, prepared = prepare(dataset, tmp_path / "cache")
    assert stored_texts(prepared) == ["ok", "ok"]
    assert [note.endswith(": 1.") for note in prepared.notes] == [True]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id;body\n1;x\n", "fields found are 'id', 'body'"),
        ("a.parquet", parquet(body=["x"]), "fields found are 'body'"),
        ("a.parquet", parquet(text=["x"])[:-9], "can't be read as Parquet"),
        ("a.csv", 'id,text\n1,"open\n2,x\n', "line 2: a quote is never closed"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: invalid JSON"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "cut short"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:-20], "cut short"),
        ("a.zip", b"PK\3\4\0\0\0\0", "cut short"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_even_when_skipping(tmp_path, name, content, message):
    with pytest.raises(Refused, match=f"{name}.*{message}"):
        read(tmp_path, name, content, skip_bad=True)


def test_lines_are_counted_from_the_start_of_a_divided_file(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "SMALLEST_PART", 64)
    with pytest.raises(Refused, match="line 101:"):
        read(tmp_path, "a.jsonl", GOOD * 100 + b"oops\n")


@pytest.mark.parametrize("name", ["huge.jsonl", "huge.txt"])
def test_a_huge_document_is_refused_without_being_loaded(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.write(b'{"body": "' + b"a" * 10**5)
        file.truncate(300 * 10**6)
    tracemalloc.start()
    try:
        with pytest.raises(Refused, match=r"line 1: .* limit of 256 MB"):
            documents(Text(paths=(str(tmp_path / name),)), tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 64 * 10**6
    finally:
        tracemalloc.stop()


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "my [data], ${x} é*"
    for name in ("b.py", "a/c.py", "a/d.md", "a/test/e.py", ".git/f.py", "a/__pycache__/g.py"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(Path(name).stem)
    (root / "a" / "loop").symlink_to(root)
    return root


@pytest.mark.parametrize(
    ("paths", "settings", "expected"),
    [
        ([""], {}, "cdeb"),
        ([""], {"include": ["*.py"], "exclude": ["test"]}, "cb"),
        ([""], {"exclude": ["a/test", "*.md"]}, "cb"),
        (["*.py"], {}, "b"),
        (["a/t*"], {}, "e"),
        (["a/test/**/*.py"], {}, "e"),
        (["b.py", "*.py", "a/d.md"], {}, "bd"),
    ],
)
def test_folders_and_patterns(tree, paths, settings, expected):
    dataset = Text(paths=[str(tree / path) for path in paths], **settings)
    assert findings(dataset) == []
    assert "".join(documents(dataset, tree)) == expected


def test_binary_files_and_the_cache_in_a_folder_are_not_text(tree):
    (tree / "logo.png").write_bytes(b"\x89PNG\0\0\0\0")
    dataset = Text(paths=(str(tree),), split=(1, 0))
    _, prepared = prepare(dataset, tree / "cache")
    assert prepared.notes == (
        "Found 5 files: 3 .py, 1 .md, 1 .png.",
        "Left out hidden files and folders: 2 (such as .git).",
        "Left out links that loop back to a folder above them: 1 (loop).",
        "Skipped binary files: 1.",
    )
    assert prepare(dataset, tree / "cache")[1] == prepared


def test_check_reports_what_is_missing(tree):
    assert "data.paths=corpus.jsonl" in findings(Text())[0]
    assert "Did you mean 'b.py'" in findings(Text(paths=[str(tree / "bb.py")]))[0]
    assert "no file matches" in findings(Text(paths=[str(tree / "*.csv")]))[0]
    assert findings(Text(paths=[str(tree)], encoding="klingon"))[0].startswith("data.encoding")
    assert findings(Text(paths=["nosuch://bucket/a"]))[0].startswith("data.paths: can't read")


def test_files_for_validation_are_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "c" / "train.jsonl", sentences(50))
    held = write_jsonl(tmp_path / "c" / "held.jsonl", TEXTS)
    _, prepared = prepare(Text(paths=[str(tmp_path / "c")], validation_paths=[held]), tmp_path)
    assert stored_texts(prepared) == sentences(50)
    assert stored_texts(prepared, "validation") == TEXTS


def test_an_unchanged_corpus_is_not_read_but_any_edit_is_seen(tmp_path, monkeypatch):
    path = Path(write_jsonl(tmp_path / "a.jsonl", ["one", "two"]))
    dataset = Text(paths=(str(path),))
    _, first = prepare(dataset, tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(File, "content_hash", lambda *_: pytest.fail("hashed again"))
        patch.setattr(reader, "open_extent", lambda *_: pytest.fail("read again"))
        assert prepare(dataset, tmp_path / "cache")[1] == first
    before = path.stat()
    write_jsonl(path, ["one", "six"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    _, second = prepare(dataset, tmp_path / "cache")
    assert sorted(stored_texts(second) + stored_texts(second, "validation")) == ["one", "six"]


def test_a_file_that_changes_while_it_is_read_is_noticed(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["one"])
    (part,) = Text(paths=(path,)).parts(Workspace(cache=tmp_path))
    write_jsonl(Path(path), ["another"])
    with pytest.raises(Failed, match="changed while"):
        list(part.documents())


def test_preparing_imports_nothing_heavy(tmp_path):
    script = """
import sys, pathlib, treadle, treadle.data
from treadle_plugins.datasets import Text
from treadle_plugins.tokenizers import Bytes
workspace = treadle.Workspace(cache=pathlib.Path(sys.argv[2]))
treadle.data.prepare_data(Text(paths=[sys.argv[1]]), Bytes(), workspace)
print({"torch", "pyarrow", "zarr", "fsspec", "datasets", "huggingface_hub"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path]
    assert subprocess.check_output(command, text=True) == "set()\n"
