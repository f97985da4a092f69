"""Continues a prompt, keeping the keys and values of the tokens so far."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from treadle.errors import Refused
from treadle.loop.frozen import ForwardEngine
from treadle.loop.sampling import draw
from treadle.nn import Attention, KVCache
from treadle_tools.inference.trained import Trained


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0


class Writer:
    def __init__(self, trained: Trained, seed: int) -> None:
        plan, self.codec = trained.plan, trained.codec
        structure = plan.network.structure
        if not structure.causal:
            raise Refused(
                f"{trained.folder.path} trained an encoder, which can't continue a text. Export "
                "it, and use transformers' fill-mask pipeline."
            )
        self._context = structure.max_positions or plan.train.seq_len
        self._engine = ForwardEngine.of(plan, trained.weights())
        self._generator = torch.Generator().manual_seed(seed)
        # Caches are enough only where tokens meet nowhere else, which `kv_heads` declares.
        modules = self._engine.root.modules() if structure.kv_heads else ()
        self._attentions = [module for module in modules if isinstance(module, Attention)]

    def prompt_ids(self, prompt: str) -> list[int]:
        """Framed as the beginning of a document."""
        start, end = self.codec.special.start, self.codec.special.end
        ids = ([] if start is None else [start]) + self.codec.encode(prompt) or [end or 0]
        if len(ids) > self._context:
            raise Refused(
                f"--prompt: it has {len(ids):,} tokens, but the model sees only {self._context:,}."
            )
        return ids

    def tokens(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
        """New ids, up to the end of the document."""
        ids, first, cached = list(prompt), 0, 0
        for _ in range(sampling.max_tokens):
            if len(ids) - first > self._context:  # It is full: go on from its later half.
                first, cached = len(ids) - max(1, self._context // 2), 0
            for attention in self._attentions if cached == 0 else ():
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
            if token == self.codec.special.end:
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
