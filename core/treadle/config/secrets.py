"""Keeps a config's secrets out of its tree, and so out of every record and of the run's identity.

Each waits in a variable of this process's environment, which stages and Slurm jobs inherit. It
returns to its setting only when the component is built.
"""

import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

from treadle.redaction import WITHHELD, variable_as_shown, without_secrets

PREFIX = "TREADLE_SECRET_"


def conceal(value: Any, key: str, *, is_stored: bool = False) -> Any:
    """`value` without its secrets. Those in a stored config yield to ones that were just given."""

    def hide(key: str, text: str) -> str:
        shown = shown_as(key, text)
        variable = _variable(key, shown)
        if shown != text and not (is_stored and variable in os.environ):
            os.environ[variable] = text
        elif not is_stored:
            os.environ.pop(variable, None)
        return shown

    return _each_text(value, key, hide)


def reveal(value: Any, key: str) -> Any:
    """`value` with those of its secrets that this process has."""
    return _each_text(value, key, lambda key, text: os.environ.get(_variable(key, text), text))


def shown_as(key: str, text: str) -> str:
    """What is recorded of a setting's text."""
    section, _, name = key.rpartition(".")
    if section == "launcher.env":
        return variable_as_shown(name, text)
    if section.startswith("callbacks.") and name in ("api_key", "password") and text:
        return WITHHELD
    return without_secrets(text)


def shown_override(line: str) -> str:
    """What is recorded of `KEY=VALUE`, once the config that it went into has been concealed."""
    key, equals, value = line.partition("=")
    return key + equals + scrub(shown_as(key.lstrip("+"), value))


def scrub(text: str) -> str:
    """`text`, such as a recipe's source, without the secrets that were found in settings."""
    for secret in (value for name, value in os.environ.items() if name.startswith(PREFIX)):
        if len(secret) < 8:  # It might be any word.
            continue
        shown = without_secrets(secret)
        text = text.replace(secret, WITHHELD if shown == secret else shown)
        # The text may put a URL together from pieces.
        for piece in re.findall(r"(?<=[:=])[^:/@?&=]{8,}", secret):
            if piece not in shown and re.search(r"\d", piece):
                text = text.replace(piece, WITHHELD)
    return text


def _variable(key: str, shown: str) -> str:
    return PREFIX + hashlib.sha256(ascii((key, shown)).encode()).hexdigest()[:16].upper()


def _each_text(value: Any, key: str, change: Callable[[str, str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _each_text(child, f"{key}.{name}", change) for name, child in value.items()}
    if isinstance(value, list):
        return [_each_text(child, f"{key}.{i}", change) for i, child in enumerate(value)]
    return change(key, value) if type(value) is str else value
