"""Draws text from a model in training, on any layout, without a KV cache."""

from __future__ import annotations

import torch
from torch import Tensor

from treadle.contracts.strategy import Engine
from treadle.contracts.tokenizer import Codec
from treadle.plan.plan import Plan


def draw(
    logits: Tensor,
    generator: torch.Generator,
    temperature: float,
    top_k: int | None = None,
    top_p: float | None = None,
) -> int:
    """One token from a row of logits. A temperature of 0 takes the likeliest."""
    logits = logits.float().cpu().nan_to_num()
    if temperature == 0:
        return int(logits.argmax())
    values, ids = logits.topk(min(top_k or len(logits), len(logits)))
    chances = ((values - values[0]) / temperature).softmax(0)
    if top_p is not None:
        chances[1:][chances.cumsum(0)[:-1] >= top_p] = 0
    return int(ids[torch.multinomial(chances, 1, generator=generator)])


def prompt_ids(codec: Codec, prompt: str) -> list[int]:
    """`prompt`, framed as the beginning of a document. It has at least one token."""
    ids = codec.encode(prompt)
    if codec.special.start is not None:
        return [codec.special.start, *ids]
    return ids or [codec.special.end or 0]  # Without a start token, documents follow an end.


def continue_text(
    engine: Engine,
    plan: Plan,
    device: torch.device,
    prompt: str,
    max_tokens: int,
    temperature: float,
    top_k: int | None,
) -> str:
    codec = plan.codec
    assert codec is not None
    given, end = prompt_ids(codec, prompt), codec.special.end
    ids, generator = list(given), torch.Generator().manual_seed(plan.run.seed)
    # Always `max_tokens` passes: a rank that drew an end token alone would leave the rest waiting.
    for _ in range(max_tokens):
        recent = torch.tensor([ids[-plan.train.seq_len :]], device=device)
        ids.append(draw(engine.logits(recent)[0], generator, temperature, top_k))
    length = ids.index(end, len(given)) if end is not None and end in ids[len(given) :] else None
    return codec.decode(ids[:length]).removeprefix(codec.decode(given))
