"""Writes documents in every form that `text` reads, each with its format's own library."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from collections import Counter

import pyarrow
import pyarrow.parquet

from treadle import Workspace
from treadle.data import Skipped
from treadle_plugins.datasets import Text


def jsonl(texts):
    return "".join(json.dumps({"text": each}, ensure_ascii=False) + "\n" for each in texts).encode()


def array(texts):
    return json.dumps([{"text": each} for each in texts], indent=1).encode()


def delimited(texts, delimiter=","):
    out = io.StringIO()
    rows = [(each, number) for number, each in enumerate(texts)]
    csv.writer(out, delimiter=delimiter).writerows([("text", "id"), *rows])
    return out.getvalue().encode()


def parquet(texts, column=lambda texts: {"text": texts}):
    out = io.BytesIO()
    table = pyarrow.table(column(texts))
    pyarrow.parquet.write_table(table, out, row_group_size=5, write_page_checksum=True)
    return out.getvalue()


def arrow(texts, writer=pyarrow.ipc.new_stream):
    out, table = io.BytesIO(), pyarrow.table({"id": range(len(texts)), "text": texts})
    with writer(out, table.schema) as sink:
        sink.write_table(table, max_chunksize=5)
    return out.getvalue()


def zipped(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred(files):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def thirds(texts):
    step = -(-len(texts) // 3)
    return [texts[start : start + step] for start in range(0, len(texts), step)]


def streams(compress, padding=b""):
    return lambda texts: b"".join(compress(jsonl(each)) + padding for each in thirds(texts))


def members(texts):
    first, second, third = thirds(texts)
    packed = gzip.compress(jsonl(second))
    return {"a/1.jsonl": jsonl(first), "a/2.jsonl.gz": packed, "b.parquet": parquet(third)}


FORMS = {
    "a.jsonl": jsonl,
    "a.json": array,
    "a.csv": delimited,
    "a.tsv": lambda texts: delimited(texts, "\t"),
    "a.parquet": parquet,
    "a.parquet.gz": lambda texts: gzip.compress(parquet(texts)),
    "a.arrow": arrow,
    "a.feather": lambda texts: arrow(texts, pyarrow.ipc.new_file),
    "a.jsonl.gz": streams(gzip.compress),
    "a.jsonl.bz2": streams(bz2.compress),
    "a.jsonl.xz": streams(lambda data: lzma.compress(data, preset=0)),
    "padded.jsonl.xz": streams(lambda data: lzma.compress(data, preset=0), bytes(8)),
    "a.jsonl.zst": streams(zstd),
    "a.zip": lambda texts: zipped(members(texts)),
    "a.tar": lambda texts: tarred(members(texts)),
    "a.tgz": lambda texts: gzip.compress(tarred(members(texts))),
    "a.tar.bz2": lambda texts: bz2.compress(tarred(members(texts))),
    "a.tar.xz": lambda texts: lzma.compress(tarred(members(texts)), preset=0),
    "a.tar.zst": lambda texts: zstd(tarred(members(texts))),
    "nested.zip": lambda texts: zipped({"in.tar.gz": gzip.compress(tarred(members(texts)))}),
}


def read(folder, files, path=None, **settings):
    """Write `files`, and give the documents of the only one or of `path`, and the skips."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    dataset = Text(paths=[str(folder / (name if path is None else path))], **settings)
    parts = dataset.parts(Workspace(cache=folder / ".cache"))
    found = [document for part in parts for document in part.documents()]
    skipped = Counter(each.reason for each in found if isinstance(each, Skipped))
    return [each for each in found if not isinstance(each, Skipped)], skipped
