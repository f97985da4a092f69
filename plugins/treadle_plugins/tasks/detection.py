"""Tells from a file's first row which task it is for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle import Refused
from treadle_plugins.datasets.chats.messages import MESSAGE_FIELDS, is_blank
from treadle_plugins.datasets.files import printable
from treadle_plugins.datasets.reader import Reader
from treadle_plugins.datasets.rows import Record, listed
from treadle_plugins.tasks.file_task import read

_FIELDS = {
    "multiple_choice": ("choices",),
    "chats": (*MESSAGE_FIELDS, "reply", "completion", "response", "output"),
    "generated": ("answer",),
    "last_word": ("text",),
}
"""The first kind of which a row has one field is the file's."""
_SETTINGS = {"multiple_choice": "choices", "chats": "reply", "generated": "answer"}
"""The setting that names such a field."""
_ADVICE = (
    "A task has `context`, `choices` and `answer`; `context` and `answer`; `messages`; or `text`. "
    "Name other columns with task.context=NAME, task.choices=NAME and task.answer=NAME; for chats "
    "with task.prompt=NAME and task.reply=NAME; or for text with task.field=NAME."
)


def kind_of(path: str, settings: Mapping[str, str]) -> str:
    """The name of a built-in task. `settings` are as the user typed them."""
    if Path(path).suffix.lower() in (".yaml", ".yml"):
        return "lm_eval"
    named = _SETTINGS | {"last_word": "field"}
    fields = {
        kind: (*usual, settings[named[kind]]) if named[kind] in settings else usual
        for kind, usual in _FIELDS.items()
    }
    asked: Any = settings.get("format")
    reader = Reader(
        fields=tuple(name for names in fields.values() for name in names),
        advice=_ADVICE,
        format=asked if asked in ("json", "csv", "parquet", "arrow", "text") else "auto",
        unit="line",
        skip_bad=True,  # The task itself reports such rows.
    )
    found = read(path, reader, lambda row: [] if is_blank(row) else [row])
    if (row := next((each for each in found if isinstance(each, Record)), None)) is None:
        return "last_word"  # Which says what is wrong with the file.
    if not isinstance(row.value, dict):
        return "chats" if isinstance(row.value, list) else "last_word"
    for kind, names in fields.items():
        if any(row.get(name) is not None for name in names):
            return kind
    raise Refused(
        f"{printable(row.where())}: the fields {listed(row.value)} are no task's. {_ADVICE}"
    )
