"""Continues a prompt, keeping the keys and values of the tokens so far."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from treadle.errors import Refused
from treadle.loop.frozen import ForwardEngine
from treadle.nn import Attention, KVCache
from treadle_tools.inference.sampling import draw, prompt_ids
from treadle_tools.inference.trained import Trained


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    stops: Sequence[int] = ()
    """Ids that end the text, besides the tokenizer's own."""

    def __post_init__(self) -> None:
        ranges = {
            "max-tokens": (self.max_tokens, 1, math.inf),
            "temperature": (self.temperature, 0, math.inf),
            "top-k": (self.top_k, 1, math.inf),
            "top-p": (self.top_p, 0, 1),
            "repetition-penalty": (self.repetition_penalty, 0.01, math.inf),
        }
        for name, (value, least, most) in ranges.items():
            if value is None:
                continue
            if not math.isfinite(value):
                raise Refused(f"--{name}: {value} is not a finite number.")
            if not least <= value <= most:
                raise Refused(f"--{name}: {value} is outside the range from {least} to {most}.")


class TextGenerator:
    def __init__(self, trained: Trained, seed: int) -> None:
        plan, self.codec = trained.plan, trained.codec
        structure = plan.network.structure
        if not structure.causal:
            raise Refused(
                f"{trained.name} is an encoder, which can't continue a text. Export "
                "it, and use transformers' fill-mask pipeline."
            )
        self.context = structure.max_positions or plan.train.seq_len
        self._engine = ForwardEngine.of(plan, trained.weights())
        self._generator = torch.Generator().manual_seed(seed)
        # Caches are enough only where tokens meet nowhere else, which `kv_heads` declares.
        modules = self._engine.root.modules() if structure.kv_heads else ()
        self._attentions = [module for module in modules if isinstance(module, Attention)]

    def prompt_ids(self, prompt: str) -> list[int]:
        ids = prompt_ids(self.codec, prompt)
        if len(ids) > self.context:
            raise Refused(
                f"--prompt: it has {len(ids):,} tokens, but the model sees only {self.context:,}."
            )
        return ids

    def tokens(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
        """New ids, up to the end of the document or of the turn."""
        ids, first, cached = list(prompt), 0, 0
        for _ in range(sampling.max_tokens):
            if len(ids) - first > self.context:  # It is full: go on from its later half.
                first, cached = len(ids) - max(1, self.context // 2), 0
            if cached == 0:
                for attention in self._attentions:
                    attention.cache = KVCache()
            fresh = torch.tensor([ids[first + cached :]], device=self._engine.device)
            logits = self._engine.logits(fresh, cached)[0]
            cached = len(ids) - first if self._attentions else 0
            if (penalty := sampling.repetition_penalty) != 1:
                seen = logits[ids]
                logits[ids] = torch.where(seen > 0, seen / penalty, seen * penalty)
            token = draw(
                logits, self._generator, sampling.temperature, sampling.top_k, sampling.top_p
            )
            if token in (self.codec.special.end, *self.codec.special.stops, *sampling.stops):
                return
            ids.append(token)
            yield token

    def text(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[str]:
        """The continuation in pieces, each as soon as its characters are whole."""
        ids = list(prompt)
        shown = len(text := self.codec.decode(ids))
        for token in self.tokens(prompt, sampling):
            ids.append(token)
            text = self.codec.decode(ids)
            if not text.endswith("\ufffd"):
                yield text[shown:]
                shown = len(text)
        yield text[shown:]
