"""What all plugins share: settings in a signature, and preflight findings."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, TypeAlias, TypeVar

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

API_VERSION = 1

T = TypeVar("T")


class Mark(enum.Enum):
    OPERATIONAL = enum.auto()
    PATH = enum.auto()
    PATH_OR_NAME = enum.auto()


Operational: TypeAlias = Annotated[T, Mark.OPERATIONAL]
"""A setting that doesn't change results, so that changing it resumes the same run."""

LocalPath: TypeAlias = Annotated[str, Mark.PATH]
"""A path or glob, which arrives absolute. URLs pass unchanged. `pathlib.Path` works likewise."""

PathOrName: TypeAlias = Annotated[str, Mark.PATH_OR_NAME]
"""A `LocalPath` if it exists or starts with `.`, `/` or `~`; otherwise a name, as on a hub."""


@dataclass(frozen=True)
class Finding:
    """Something that preflight noticed. An error stops the run; warnings and notes don't."""

    level: Literal["error", "warning", "note"]
    key: str
    """The setting at fault, as an override would name it: `schedule.warmup`."""
    message: str
    fix: str = ""
    """Overrides that would mend it, ready to paste: `schedule.warmup=5%`."""

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" + (f" Try: {self.fix}" if self.fix else "")


class Component:
    """A plugin. Its signature is its config, and its docstring is its reference page.

    The constructor only stores settings: it reads no file and builds nothing. A setting may itself
    be a component, or a list or dict of them.
    """

    api_version: ClassVar[int] = 1
    """The version of the plugin API that this component was written for. Unstated, it is 1."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        """Report mistakes before any rank starts. This takes seconds at most, and needs no GPU.

        It is called twice: on the settings alone, and again when `plan.prepared` is set.
        """
        return ()
