"""The two errors that users see without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

from treadle.redaction import without_secrets


class TreadleError(Exception):
    """An error whose message says all that the user needs."""

    exit_status = 1
    final = True
    """Whether another attempt would fail in the same way, so that launchers don't make one."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class Refused(TreadleError):
    """Bad input. The message names the key or the file and line, the value, and what to do."""

    exit_status = 2

    @property
    def key(self) -> str | None:
        """The setting at fault, if the message has the usual form `KEY: REASON`."""
        key, colon, _ = str(self).partition(": ")
        return key if colon and " " not in key else None

    @property
    def reason(self) -> str:
        """The message without its `key`."""
        return str(self).removeprefix(f"{self.key}: ")


class Failed(TreadleError):
    """Work that started on good input and could not finish."""


def did_you_mean(word: str, names: Iterable[str]) -> str:
    """A sentence that offers the name nearest to `word`, or lists them when none is near."""
    choices = sorted(set(names))
    by_lower = {name.lower(): name for name in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.55):
        return f"Did you mean '{by_lower[near[0]]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or refuse with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise Refused(
            f"{purpose} needs the package '{error.name}'. Install it with `pip install "
            f"{error.name}`, or in Treadle's checkout with `pip install '.[{extra}]'`."
        ) from None
