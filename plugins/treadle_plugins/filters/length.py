"""Documents that are too short or too long."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from treadle import Filter


@dataclass(kw_only=True)
class Length(Filter):
    """Removes documents by their length, without the space around them.

    It counts characters, as Chinese has no spaces to count words by. A chat counts as a whole.
    """

    min_chars: Annotated[int, Field(ge=0)] = 20
    """The fewest characters that a document may have."""
    max_chars: Annotated[int, Field(ge=1)] | None = None
    """The most. By default there is no limit."""

    def __post_init__(self) -> None:
        if self.max_chars is not None and self.max_chars < self.min_chars:
            raise ValueError(
                f"max_chars ({self.max_chars}) is below min_chars ({self.min_chars}), so no "
                "document could stay."
            )

    def keep(self, text: str) -> bool:
        length = len(text.strip())
        return length >= self.min_chars and (self.max_chars is None or length <= self.max_chars)
