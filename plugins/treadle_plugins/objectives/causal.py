"""Next-token prediction."""

from dataclasses import dataclass

import numpy as np

from treadle import Codec, Example, Objective, Sample, Window


@dataclass(kw_only=True)
class Causal(Objective):
    """Predicts each token from those before it, in sequences packed with documents."""

    mask_documents: bool = False
    """Keep attention inside each document, and count positions from its start."""

    def window(self, seq_len: int) -> Window:
        return Window(seq_len + 1, overlap=1)

    def example(
        self, sample: Sample, seq_len: int, codec: Codec, rng: np.random.Generator
    ) -> Example:
        tokens = np.zeros(seq_len + 1, dtype=np.int64)
        tokens[: len(sample.tokens)] = sample.tokens
        index = np.arange(seq_len)
        positions = segments = None
        if self.mask_documents:
            starts = np.concatenate(([0], sample.starts)).astype(np.int64)
            segments = np.searchsorted(starts, index, side="right") - 1
            positions = index - starts[segments]
        return Example(
            tokens=tokens[:-1],
            targets=tokens[1:],
            weights=(index < len(sample.tokens) - 1).astype(np.float32),
            positions=positions,
            segments=segments,
            bytes=sample.bytes,
        )
