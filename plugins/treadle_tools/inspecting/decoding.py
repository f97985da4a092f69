"""A sample as text, cut into spans that are targets or aren't."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.dataset import Sample
from treadle.contracts.objective import Example
from treadle.contracts.tokenizer import Codec

_CONTEXT = 4
_SIDES = ("chosen", "rejected")


class Decoder:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._vocabulary = codec.vocabulary()

    def sample(self, sample: Sample, example: Example) -> dict[str, Any]:
        """As JSON values. Each chat, and each side of a pair, is a part of its own."""
        # DPO weighs whole pairs, and gives their targets a sign.
        is_target = example.extras.get("sign", example.weights) != 0
        inputs = ids = example.tokens
        if np.array_equal(example.tokens[1:], example.targets[:-1]):  # Each predicts the next.
            inputs = ids = np.append(example.tokens, example.targets[-1])
            is_target = np.append(False, is_target)
        else:
            ids = np.where(is_target, example.targets, example.tokens)
        is_used = is_target | ((inputs != 0) & (inputs != self._codec.special.pad))
        length = max(int(np.flatnonzero(is_used).max(initial=-1)) + 1, len(sample.tokens))
        length = min(length, len(ids))
        starts = sample.starts.tolist() if "mask" in sample.extras else []
        parts = []
        for start, stop in pairwise(sorted({0, *starts, length})):
            side = _SIDES[sample.extras["side"][start]] if "side" in sample.extras else None
            own = slice(start, stop)
            spans = list(self._spans(ids[own], inputs[own], is_target[own]))
            parts.append({"side": side, "spans": spans})
        return {
            "source": sample.source,
            "targets": int(is_target.sum()),
            "padding": len(ids) - length,
            "parts": parts,
        }

    def _spans(
        self, ids: NDArray[Any], inputs: NDArray[Any], is_target: NDArray[np.bool_]
    ) -> Iterator[dict[str, Any]]:
        """`input` is what the model is given in a target's place, if that differs."""
        special = np.isin(ids, list(self._codec.special.all))
        kinds = zip(is_target.tolist(), special.tolist(), (ids != inputs).tolist(), strict=True)
        start = 0
        for (target, is_special, is_hidden), run in groupby(kinds):
            stop = start + len(list(run))
            before = ids[max(start - _CONTEXT, 0) : start].tolist()
            yield {
                "text": self._text(ids[start:stop].tolist(), before),
                "target": target,
                "special": is_special,
                "input": self._text(inputs[start:stop].tolist(), []) if is_hidden else None,
            }
            start = stop

    def _text(self, ids: list[int], before: list[int]) -> str:
        """Special tokens are spelled out. The tokens `before` decide on a space at the start."""
        decode, pieces = self._codec.decode, []
        for is_special, run in groupby(ids, self._codec.special.all.__contains__):
            if is_special:
                pieces += [self._vocabulary[i] if self._vocabulary else f"<{i}>" for i in run]
                continue
            own = list(run)
            context, whole = decode(before), decode([*before, *own])
            pieces.append(whole[len(context) :] if whole.startswith(context) else decode(own))
        return "".join(pieces)
