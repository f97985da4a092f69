"""Finds the text in a record."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.data import Document
from treadle_plugins.datasets.decoding import flaw_in
from treadle_plugins.datasets.rows import INVALID_TEXT, Record, matching

CHOOSE_FIELD = "Name the column that holds the text with data.field=NAME."

_ABSENT = object()


@dataclass(frozen=True)
class _Items:
    """A list inside a row, each item of which holds a document in `field`."""

    items: list[Any]
    field: str


def texts_in(field: str, record: Record) -> Iterable[Document]:
    """The text in a record's field, or the record itself if it is text. A list has several."""
    row = record.value
    if type(row) is dict and type(text := row.get(field)) is str and flaw_in(text) is None:
        return (text,)  # Nearly every row, and so worth a short way.
    return _texts(record, row, field, field)


def _texts(record: Record, row: Any, field: str, whole_field: str) -> Iterator[Document]:
    value = _lookup(row, field) if isinstance(row, dict) else row
    if isinstance(value, _Items):
        for item in value.items or [None]:
            yield from _texts(record, item, value.field, whole_field)
    elif value is _ABSENT:
        name = whole_field.removesuffix(field) + (_nested_field(row, field) or "NAME")
        fix = f"Name the field that holds the text with {shlex.quote(f'data.field={name}')}"
        yield record.bad(record.rows.missing(row), f"rows with no field '{whole_field}'", fix)
    else:
        yield _text(record, value)


def _text(record: Record, value: Any) -> Document:
    if isinstance(value, bytes):  # Older writers of Parquet don't mark their strings.
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            return record.bad(f"invalid UTF-8 (byte {value[error.start]:#x})", INVALID_TEXT)
    if isinstance(value, str):
        if (position := flaw_in(value)) is None:
            return value
        return record.bad(f"the text holds the lone surrogate {value[position]!a}", INVALID_TEXT)
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return None
    shown = value[:10] if isinstance(value, list) else value
    fault = f"expected text but found the {type(value).__name__} {shown!r:.60}"
    return record.bad(fault, "rows whose value isn't text", _advice_for(shown))


def _advice_for(value: Any) -> str:
    """What to do about a field that holds `value` in place of text."""
    if value and isinstance(value, dict) and all(str(key).isdecimal() for key in value):
        return "If pandas wrote the file, save it with to_json(orient='records', lines=True)"
    if value and _is_list_of(str, value):
        return "Give each text a row of its own, join them into one"
    if value and _is_list_of(int, value):
        return "If these are token ids, save them end to end as .npy and use data=tokens"
    return "Name the field that holds the text with data.field=NAME"


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind | None) for item in value)


def _nested_field(row: Mapping[str, Any], field: str) -> str | None:
    """A dotted name under which `field` lies one level down."""
    for outer, value in row.items():
        inner = value[0] if value and _is_list_of(dict, value) else value
        if isinstance(inner, dict) and (name := matching(field, inner)):
            return f"{outer}.{name}"
    return None


def _lookup(row: Mapping[str, Any], field: str) -> Any:
    if (name := matching(field, row)) is not None:
        return row[name]
    outer, dot, inner = field.partition(".")
    if not dot or (name := matching(outer, row)) is None:
        return _ABSENT
    value = row[name]
    if isinstance(value, Mapping):
        return _lookup(value, inner)
    if _is_list_of(dict, value):
        return _Items(value, inner)
    if _is_list_of(tuple, value):  # Arrow gives a map as its pairs.
        return _lookup({str(key): item for key, item in value}, inner)
    return None if value is None else _ABSENT
