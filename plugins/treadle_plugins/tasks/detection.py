"""Tells from a file's first row which task it is for."""

import codecs
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from treadle import Refused
from treadle_plugins.datasets.chats.messages import MESSAGE_FIELDS, is_blank
from treadle_plugins.datasets.files import printable
from treadle_plugins.datasets.reader import Format, Quoting, Reader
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
_LIKE_CHOICES = [
    word + ending
    for word in ("option", "choice", "ending", "candidate")
    for ending in ("s", "", "a", "_a", " a", "1", "_1", " 1")
] + ["A"]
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
    row = _first_row(path, [name for names in fields.values() for name in names], settings)
    if not isinstance(row.value, dict):
        return "chats" if isinstance(row.value, list) else "last_word"
    kinds = (kind for kind, names in fields.items() if any(row.get(n) is not None for n in names))
    where = printable(row.where())
    if (kind := next(kinds, None)) is None:
        raise Refused(f"{where}: the fields {listed(row.value)} are no task's. {_ADVICE}")
    if kind == "generated":
        _refuse_choices(path, fields[kind], settings)
    return kind


def _refuse_choices(path: str, answers: Sequence[str], settings: Mapping[str, str]) -> None:
    """The row is read again, as a table gives only the columns that are asked for."""
    row = _first_row(path, [*answers, *_LIKE_CHOICES], settings)
    for field in _LIKE_CHOICES:
        if row.get(field) is not None and field.casefold() not in map(str.casefold, answers):
            raise Refused(
                f"{printable(row.where())}: '{field}' looks like choices. If it is a list of them, "
                "add task.choices=NAME. If each has a column, join them in one, `choices`, as in "
                '["yes", "no"]. To have the model write its answer, add task.kind=generated.'
            )


def _first_row(path: str, fields: Sequence[str], settings: Mapping[str, str]) -> Record:
    """The first that can be read. The task itself reports any others."""
    asked: dict[str, Any] = {
        name: text
        for name, allowed in (("format", Format), ("quoting", Quoting))
        if (text := settings.get(name)) in get_args(allowed)
    }
    with contextlib.suppress(LookupError):
        asked["encoding"] = codecs.lookup(settings["encoding"].strip("'\"")).name
    for skip_bad in (True, False):  # If no row can be read, the second time says why.
        reader = Reader(
            fields=tuple(fields), advice=_ADVICE, unit="line", skip_bad=skip_bad, **asked
        )
        for found in read(path, reader, lambda row: [] if is_blank(row) else [row]):
            if isinstance(found, Record):
                return found
    raise Refused(f"{printable(path)} holds nothing to score.")
