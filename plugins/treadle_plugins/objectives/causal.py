"""Next-token prediction."""

from dataclasses import dataclass

import numpy as np

from treadle import Codec, Example, Objective, Sample, Window


@dataclass(kw_only=True)
class Causal(Objective):
    """Predicts each token from those before it, in sequences packed with documents.

    Chats are always kept apart, and only their own targets count.
    """

    mask_documents: bool = False
    """Keep attention inside each document, and count positions from its start."""

    def window(self, seq_len: int) -> Window:
        return Window(seq_len + 1, overlap=1)

    def example(
        self, sample: Sample, seq_len: int, codec: Codec, rng: np.random.Generator
    ) -> Example:
        return next_token_example(sample, seq_len, self.mask_documents or "mask" in sample.extras)


def next_token_example(sample: Sample, seq_len: int, isolate: bool) -> Example:
    """With `isolate`, attention stays inside each document, and positions count from its start."""
    length = len(sample.tokens)
    tokens, is_target = np.zeros(seq_len + 1, np.int64), np.zeros(seq_len + 1, np.float32)
    tokens[:length] = sample.tokens
    is_target[:length] = sample.extras["mask"][:length] if "mask" in sample.extras else 1
    positions = segments = None
    if isolate:
        index = np.arange(seq_len)
        starts = np.concatenate(([0], sample.starts)).astype(np.int64)
        segments = np.searchsorted(starts, index, side="right") - 1
        positions = index - starts[segments]
    return Example(
        tokens=tokens[:-1],
        targets=tokens[1:],
        weights=is_target[1:],
        positions=positions,
        segments=segments,
        bytes=sample.bytes,
    )
