"""Tells a file's format from its name and its first bytes."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

from treadle import Refused
from treadle_plugins.datasets.csv_files import looks_like_table
from treadle_plugins.datasets.files import ARCHIVE_SUFFIXES, printable
from treadle_plugins.datasets.json_files import is_one_per_line
from treadle_plugins.datasets.rows import matching
from treadle_plugins.datasets.streams import COMPRESSED_SUFFIXES, HEAD_BYTES, Source, suffix_of
from treadle_plugins.datasets.table_files import ARROW_FILE, ARROW_STREAM, PARQUET

Format: TypeAlias = Literal["auto", "json", "csv", "parquet", "arrow", "text"]

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
}
_UNSUPPORTED = (".7z", ".rar", ".lz4", ".lzma", ".lz", ".br", ".z", ".snappy", ".avro", ".orc")
_CONTROLS = re.compile("[\x01-\x07\x0e-\x19\x1c-\x1f\ufffd]")
_DATA_NAME = re.compile(
    r"[^.]*(\.(txt|log|dat|data|tab|psv|\d+))?|.*\.((nd)?jsonl?|csv|tsv)\..*", re.IGNORECASE
)


def identify(source: Source, head: str, asked: Format, fields: Sequence[str]) -> str:
    """A `Format`, or `jsonl`, `zip`, `tar` or `binary`. `head` is the decoded `source.head`."""
    raw, suffix, path = source.head, suffix_of(source.path), printable(source.path)
    head = head.replace("\r\n", "\n").replace("\r", "\n")
    if head.startswith("version https://git-lfs.github.com/spec/"):
        raise Refused(f"{path}: this is only a Git LFS pointer. Run `git lfs pull`.")
    if re.match(r"\s*<(!doctype html|html)", head, re.IGNORECASE) and (
        suffix in ARCHIVE_SUFFIXES or (suffix in _FORMATS and asked != "text")
    ):
        raise Refused(f"{path}: this is a web page. Download the file that the page links to.")
    if suffix == ".zip" or (raw.startswith(b"PK\3\4") and not suffix and source.named):
        return "zip"
    is_marked = raw[257:263] in (b"ustar\0", b"ustar ") and b"\0" in raw[:257]
    if suffix in ARCHIVE_SUFFIXES or (is_marked and (source.named or not suffix)):
        return "tar"
    kind = _FORMATS.get(suffix) if asked == "auto" else asked
    if asked == "auto" and raw.startswith(PARQUET + b"\x15"):
        return "parquet"
    if kind is None and (raw.startswith(ARROW_FILE + b"\0") or _is_arrow_stream(raw)):
        return "arrow"
    if kind not in ("parquet", "arrow"):
        _refuse_if_packed(source, head)
    if kind in (None, "text") and ("\0" in head[:8192] or raw.startswith(b"%PDF-")):
        return "binary"
    if kind is None and _holds_records(source, head, fields):
        kind = "json"
    elif kind is None:
        kind = "csv" if _is_named_as_data(source) and looks_like_table(head, fields) else "text"
    return "jsonl" if kind == "json" and is_one_per_line(head) else kind


def is_text_but_for_nul(head: str) -> bool:
    start = head[:8192]
    return "\0" in start and bool(start.strip("\0")) and not _CONTROLS.search(start)


def _is_arrow_stream(raw: bytes) -> bool:
    return raw.startswith(ARROW_STREAM) and raw[7:12] == b"\0\x10\0\0\0"


def _refuse_if_packed(source: Source, head: str) -> None:
    """A file that holds data which can't be got at must not pass for one that holds none."""
    last = PurePosixPath(source.path.lower()).suffix
    is_text = "\0" not in head and len(_CONTROLS.findall(head)) * 10 <= len(head)
    if last in _UNSUPPORTED and not is_text:
        raise Refused(
            f"{printable(source.path)}: Treadle doesn't read {last} files. Unpack or convert it."
        )
    if last in COMPRESSED_SUFFIXES and source.size is not None:  # It wasn't decompressed.
        is_stump = source.size < 10
        if is_stump or not is_text:
            raise EOFError(f"it doesn't begin as a {last} file does")


def _holds_records(source: Source, head: str, fields: Sequence[str]) -> bool:
    """Whether a file whose extension says nothing is JSON Lines or an array of records."""
    lines = [line for line in head.split("\n") if line.strip()]
    is_whole = len(source.head) < HEAD_BYTES
    complete = lines if is_whole else lines[:-1]
    records = [record for line in complete[:100] if (record := _object_in(line))]
    if len(records) >= 2 and len(records) * 2 > len(complete[:100]):
        return True
    if not re.match(r'\s*(\[\s*)?\{\s*"', head):
        return False
    names = [field.partition(".")[0] for field in fields]
    if complete and (first := _object_in(complete[0])):
        has_field = any(matching(name, first) is not None for name in names)
        return has_field or (len(complete) == 1 and _is_named_as_data(source))
    has_field = any(f'"{name}":' in head for name in names)
    if head.lstrip().startswith("["):
        return has_field and _is_named_as_data(source)
    return len(lines) == 1 and (has_field or (not is_whole and _is_named_as_data(source)))


def _is_named_as_data(source: Source) -> bool:
    """As `part-00000` or `dump.jsonl.1` is, and `app.js.map` in a tree of source code is not."""
    name = PurePosixPath(source.path.lower())
    bare = name.stem if name.suffix in COMPRESSED_SUFFIXES else name.name
    return source.named or bool(_DATA_NAME.fullmatch(bare))


def _object_in(line: str) -> dict[str, object] | None:
    try:
        value = json.loads(line, strict=False) if line.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
