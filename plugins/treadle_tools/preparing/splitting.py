"""Decides how much of a corpus is held out, where the recipe doesn't say."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from treadle.data.cache import digest, remembered
from treadle.data.parts import Part, Skipped, contents
from treadle.data.splits import Splitter

_FEW_PARTS = 64


def choose_splitter(ratios: Sequence[float] | None, parts: Sequence[Part], cache: Path) -> Splitter:
    """Split as told, or else hold out 1%, and more where 1% would be next to nothing."""
    if ratios is not None:
        return Splitter.of(ratios)
    if any(part.split == "validation" for part in parts):
        return Splitter()
    free = [part for part in parts if part.split is None]
    if len(free) > _FEW_PARTS:
        return Splitter.default(None)
    sizes: Counter[int] = Counter()
    for part in free:
        found = remembered(cache, digest("documents", part.key()), partial(_few_documents, part))
        sizes.update(dict(found or ()))
        if found is None or len(sizes) > Splitter.FEW_DOCUMENTS:
            return Splitter.default(None)
    return Splitter.default(sizes)


def _few_documents(part: Part) -> list[tuple[int, int]] | None:
    """The hash and total length of each distinct document, unless there are many."""
    sizes: Counter[int] = Counter()
    for content in contents(part):
        if not isinstance(content, Skipped):
            sizes[content.hash()] += len(content.text)
            if len(sizes) > Splitter.FEW_DOCUMENTS:
                return None
    return list(sizes.items())
