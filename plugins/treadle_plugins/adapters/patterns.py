"""The patterns in `model.freeze` and `model.adapter.targets`."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from treadle import Refused

T = TypeVar("T")


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern`, as in a shell, fits some whole parts of a dotted name.

    `blocks.1` fits `blocks.1.out.weight` and so does `out`, but `blocks.1` doesn't fit `blocks.12`.
    """
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(named: Mapping[T, Sequence[str]], patterns: Sequence[str], key: str) -> list[T]:
    """The things of which a name matches a pattern. A pattern that matches nothing is refused."""
    names = [name for aliases in named.values() for name in aliases]
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)
            raise Refused(f"{key}: '{pattern}' matches nothing. The names are: {', '.join(kinds)}")
    return [
        thing
        for thing, aliases in named.items()
        if any(matches(name, pattern) for name in aliases for pattern in patterns)
    ]
