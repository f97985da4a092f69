"""Masked language modelling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from treadle import Codec, Example, Finding, Objective, Plan, Refused, Sample, Window

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.nn import Batch, Head

_MASKED, _RANDOM = 0.8, 0.1


@dataclass(kw_only=True)
class MLM(Objective):
    """Predicts hidden tokens from both sides, in packed sequences framed as `[CLS] … [SEP]`.

    Of the chosen tokens 80% become `[MASK]`, 10% a random token, and 10% stay. Special tokens are
    never chosen. Each epoch chooses afresh, and validation always chooses alike.
    """

    causal: ClassVar[bool] = False

    rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of the tokens to predict."""
    whole_words: bool = False
    """Choose all the pieces of a word together."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        self.window(plan.train.seq_len)
        if plan.known_codec is not None:
            _markers(plan.known_codec)
        yield from ()

    def window(self, seq_len: int) -> Window:
        if seq_len < 3:
            raise Refused(f"train.seq_len: {seq_len} leaves no room between [CLS] and [SEP].")
        return Window(seq_len - 2)

    def example(
        self, sample: Sample, seq_len: int, codec: Codec, rng: np.random.Generator
    ) -> Example:
        cls, sep, mask = _markers(codec)
        is_text, text_ids, continues = _tables(codec)
        body = sample.tokens
        if 0 < len(body) < seq_len - 2 and body[-1] == sep:
            body = body[:-1]
        length = len(body) + 2
        targets = np.full(seq_len, codec.special.pad or 0, dtype=np.int64)
        targets[:length] = np.concatenate(([cls], body, [sep]))

        candidates = np.flatnonzero(is_text[targets[:length]])
        # Rounded at random, so that the rate holds on average for any length.
        count = max(1, int(self.rate * len(candidates) + rng.random()))
        count = min(count, self._most_targets(seq_len))
        if self.whole_words:
            chosen = _whole_words(candidates, continues[targets[candidates]], count, rng)
        else:
            chosen = rng.permutation(candidates)[:count]
        fates = rng.random(len(chosen))
        swapped = chosen[fates >= 1 - _RANDOM]
        tokens, weights = targets.copy(), np.zeros(seq_len, dtype=np.float32)
        tokens[chosen[fates < _MASKED]] = mask
        tokens[swapped] = text_ids[rng.integers(len(text_ids), size=len(swapped))]
        weights[chosen] = 1
        return Example(
            tokens=tokens,
            targets=targets,
            weights=weights,
            segments=None if length == seq_len else (np.arange(seq_len) >= length).astype(np.int32),
        )

    def loss(self, head: Head, hidden: Tensor, batch: Batch) -> Tensor:
        """Runs the head on the chosen tokens alone. Counting them would wait for the device."""
        most = self._most_targets(batch.seq_len or hidden.shape[1])
        # A stable sort, as ranks that divide the head must all take the same positions.
        places = batch.weights.argsort(dim=1, descending=True, stable=True)[:, :most]
        return head.cross_entropy(
            hidden.gather(1, places[..., None].expand(-1, -1, hidden.shape[2])),
            batch.targets.gather(1, places),
            batch.weights.gather(1, places),
        )

    def _most_targets(self, seq_len: int) -> int:
        return math.ceil(self.rate * (seq_len - 2))


def _whole_words(
    candidates: NDArray[Any], continues: NDArray[np.bool_], count: int, rng: np.random.Generator
) -> NDArray[Any]:
    """Random words that together have `count` tokens, or as near as whole words come."""
    starts = np.flatnonzero(~continues | (np.diff(candidates, prepend=-2) != 1))
    ends = np.append(starts[1:], len(candidates))
    chosen: list[int] = []
    for word in rng.permutation(len(starts)):
        if len(chosen) + ends[word] - starts[word] <= count:
            chosen.extend(candidates[starts[word] : ends[word]])
        if len(chosen) == count:
            break
    return np.array(chosen, dtype=np.int64)


def _markers(codec: Codec) -> tuple[int, int, int]:
    special = codec.special
    cls = next((i for i in (special.cls, special.start, special.end) if i is not None), None)
    sep = special.end if special.sep is None else special.sep
    if special.mask is None or cls is None or sep is None:
        raise Refused(
            f"tokenizer: `mlm` needs a {'mask' if special.mask is None else 'separator'} token, "
            "and this has none. Use an encoder's tokenizer, or tokenizer=bpe."
        )
    return cls, sep, special.mask


@lru_cache(maxsize=4)
def _tables(codec: Codec) -> tuple[NDArray[np.bool_], NDArray[np.intp], NDArray[np.bool_]]:
    """Whether each id stands for text, those that do, and whether each continues a word."""
    is_text = np.ones(codec.size, dtype=np.bool_)
    is_text[[*codec.special.all, *_markers(codec)]] = False
    return is_text, np.flatnonzero(is_text), codec.continues_word()
