"""Every file of a folder or an archive is read, or accounted for."""

import gzip
import json
import re
import shlex
import subprocess
import sys

import pytest

import tiny
from corpora import prepare, sentences, stored_texts
from data_files import FORMS, jsonl, read, tarred, zipped
from treadle import Refused
from treadle.config.resolved import Config
from treadle_plugins.datasets import Text, archives

TEXTS = sentences(30)


def prepared(folder, **settings):
    return prepare(Text(paths=[str(folder)], **settings), folder / ".cache")[1]


def advised(error, folder):
    """The dataset that a command with the advised override makes."""
    (override,) = re.findall(r"'data\.encoding=.*?}'", str(error.value))
    overrides = ["data=text", f"data.paths={folder}", *shlex.split(override)]
    return Config.resolve(tiny.FILE, overrides).build("data")


def test_each_form_has_the_tokens_of_its_twin(tmp_path):
    found = set()
    for name in ("a.jsonl", "a.arrow", "a.zip", "a.tar.zst", "a.parquet.gz"):
        (tmp_path / name).write_bytes(FORMS[name](TEXTS))
        found.add(prepare(Text(paths=[str(tmp_path / name)]), tmp_path / "cache")[1].fingerprint)
    assert len(found) == 1


def test_the_advised_encoding_spares_the_other_files(tmp_path):
    files = {"a/new.txt": "café", "b/new.txt": "thé".encode("cp1252"), "é, 1.txt": b"\xe0"}
    with pytest.raises(Refused, match=r"b/new\.txt, line 1: invalid UTF-8") as first:
        read(tmp_path, files, "")
    with pytest.raises(Refused, match=r"1\.txt, line 1") as second:
        prepare(advised(first, tmp_path), tmp_path / ".cache")
    encoding = advised(second, tmp_path).encoding
    assert read(tmp_path, files, "", encoding=encoding)[0] == ["café", "thé", "à"]
    assert (
        "'*.csv' of `encoding` matches no file"
        in prepared(tmp_path, encoding={**encoding, "*.csv": "cp1251"}).notes[-1]
    )


def test_the_cache_tells_encodings_and_choices_in_archives_apart(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"a.txt": b"\xe9", "b.py": b"b"}))
    for settings, expected in [
        ({"encoding": {"a.txt": "cp1252"}}, ["é", "b"]),
        ({"encoding": {"a.txt": "cp1251"}}, ["й", "b"]),
        ({"include": ["*.py"]}, ["b"]),
    ]:
        dataset = Text(paths=[str(tmp_path / "a.zip")], split=(1, 0), **settings)
        assert stored_texts(prepare(dataset, tmp_path / "cache")[1]) == expected


@pytest.mark.parametrize(
    ("target", "message", "reason"),
    [("gone", "a link to gone", "dangling links"), ("b.txt", "a loop of", "loops of links")],
)
def test_a_broken_link_is_refused_or_counted(tmp_path, target, message, reason):
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "b.txt").symlink_to(target)
    for path in ("", "*.txt", "b.txt"):
        with pytest.raises(Refused, match=f"b.txt is {message}"):
            read(tmp_path, {}, path)
    assert f"Left out {reason}: 1 (b.txt)." in prepared(tmp_path, skip_bad=True).notes
    assert read(tmp_path, {}, "", exclude=["b.txt"])[0] == ["a"]


def test_a_folder_of_archives_gives_what_is_in_them(tmp_path):
    files = {"README": "About", "a.zip": zipped({"__MACOSX/a": "x", "a.jsonl": jsonl(["a"])})}
    files["b.tar.gz"] = gzip.compress(tarred({"./b.txt": b"b", "./logo.png": b"\x89PNG\0\1"}))
    skipped = {"hidden files and folders": 1, "binary files": 1}
    assert read(tmp_path, files, "") == (["About", "a", "b"], skipped)
    with pytest.raises(Refused, match=r"c\.7z: Treadle doesn't read \.7z.*data.exclude=c\.7z"):
        read(tmp_path, {"c.7z": b"7z\xbc\xaf\x27\x1c\0\4"}, "")


def test_spark_s_bookkeeping_is_not_prose_and_neither_are_its_parts(tmp_path):
    rows = "".join(json.dumps({"body": text}) + "\n" for text in "ab")
    files = {"_committed_12": '{"added":["part-0"],"removed":[]}', "_SUCCESS": "", "part-0": rows}
    with pytest.raises(Refused, match=r"part-0, line 1: there is no field 'text'.*format=text"):
        read(tmp_path, files, "")
    assert read(tmp_path, files, "", field="body")[0] == ["a", "b"]
    assert read(tmp_path, files, "", format="text")[0] == [rows]
    assert "bookkeeping files: 2" in prepared(tmp_path, field="body").notes[0]


@pytest.mark.parametrize(
    "content",
    ['{ "text": "a"}\n', '[{"text": "a"}]', '{"x": "%s", "text": "a"}\n' % ("x" * 70_000)],
    ids=["spaced", "array", "long"],
)
def test_json_under_another_name(tmp_path, content):
    assert read(tmp_path, {"dump.txt": content})[0] == ["a"]


def test_a_nul_is_named_and_control_codes_are_spelled_out(tmp_path):
    for content in ("one\ntw\0o", "one\n" + "two" * 10**4 + "\0"):
        with pytest.raises(Refused, match=r"a\\x1b\[2J\.txt, line 2: a NUL byte"):
            read(tmp_path, {"a\x1b[2J.txt": content})
    assert read(tmp_path, {"a\x1b[2J.txt": "abc\0"}, "")[1] == {"text files with a NUL byte": 1}


def test_archives_have_limits(tmp_path, monkeypatch):
    nested = zipped({"a.txt": "a"})
    for _ in range(archives.MOST_NESTED):
        nested = zipped({"in.zip": nested})
    with pytest.raises(Refused, match="nested deeper than the limit of 3"):
        read(tmp_path, {"a.zip": nested})
    monkeypatch.setattr(archives, "FREE_BYTES", 10**5)
    spaces = b" " * 10**6
    for name, content in {
        "b.zip": zipped({"a.txt": spaces}),
        "c.tar.gz": gzip.compress(tarred({"a.png": b"\0\1" + spaces})),
        "d.zip": zipped({"a.txt.gz": gzip.compress(spaces)}),
        "e.tar.gz": gzip.compress(tarred({".hidden": spaces})),
    }.items():
        with pytest.raises(Refused, match=f"{name}: it expands past the limit"):
            read(tmp_path, {name: content})


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory that holds")
def test_a_row_too_large_for_memory_is_refused_by_a_limit(tmp_path):
    (tmp_path / "long.jsonl").write_bytes(b'{"text": "' + b"a" * 80 * 10**6 + b'"}\n')
    (tmp_path / "lists.jsonl").write_bytes(b'{"text": [' + b"[]," * 12 * 10**6 + b"[]]}\n")
    script = """
import pathlib, resource, treadle
from treadle_plugins.datasets import Text
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
for name in ("long.jsonl", "lists.jsonl"):
    try:
        parts = Text(paths=[name]).parts(treadle.Workspace(cache=pathlib.Path("cache")))
        [list(part.documents()) for part in parts]
    except treadle.Refused as error:
        print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "long.jsonl, line 1: the document is larger than the limit of 62 MB" in said
    assert "lists.jsonl, line 1: the row holds more values than the limit of 10,000,000" in said
