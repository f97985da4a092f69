"""`data.filters`: what cleans documents before they are split and encoded."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.component import Component
from treadle.contracts.dataset import Workspace


class Filter(Component):
    """Changes or removes documents. Its answers must follow from the text and its settings."""

    def rewrite(self, text: str) -> str:
        """What a document's text, or that of one message of a chat, becomes."""
        return text

    def keep(self, text: str) -> bool:
        """Whether a whole document stays, once it is rewritten."""
        return True

    def version(self, workspace: Workspace) -> str:
        """Something cheap that changes with any file or library that the answers depend on."""
        return ""

    def load(self, workspace: Workspace) -> None:
        """Read word lists or models. It is called before workers fork, if there is work to do."""


class DuplicateFilter(Filter, ABC):
    """Removes documents that repeat others, anywhere in the corpus."""

    @abstractmethod
    def sketch(self, text: str) -> bytes:
        """All that `originals` needs to know of a document, in the same number of bytes for all."""

    @abstractmethod
    def originals(self, sketches: NDArray[np.uint8], held: int) -> NDArray[np.int64]:
        """For each row, the earlier row that it repeats, or itself. The first `held` must stay."""
