"""Greedy continuations of many prompts at once, with the prompts divided among the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from treadle.nn import Batch, Head, KVCache
from treadle_tools.benchmarking.passes import Passes
from treadle_tools.benchmarking.predictions import Query, predict

_CACHED_TOKENS = {"cuda": 32_768, "cpu": 16_384}
_MOST_ROWS = 64

IsDone: TypeAlias = Callable[[int, list[int]], bool]
"""Given a prompt's number, and the ids that were written after it."""


def decode(
    passes: Passes, prompts: Sequence[list[int]], max_tokens: int, is_done: IsDone
) -> list[list[int]]:
    """All ranks give the same prompts, and get all the new ids."""
    if not (passes.takes_masks and passes.takes_single_tokens):
        return _without_cache(passes, prompts, max_tokens, is_done)
    written: dict[int, list[int]] = {}
    for numbers in passes.share(list(_batches(passes, prompts, max_tokens)), filler=[]):
        written |= _with_cache(passes, {n: prompts[n] for n in numbers}, max_tokens, is_done)
    for of_rank in passes.peers.gather(written):
        written |= of_rank
    return [written[number] for number in range(len(prompts))]


def _without_cache(
    passes: Passes, prompts: Sequence[list[int]], max_tokens: int, is_done: IsDone
) -> list[list[int]]:
    written: list[list[int]] = [[] for _ in prompts]
    going = list(range(len(prompts)))
    for _ in range(max_tokens):
        queries = [Query([*prompts[n], *written[n], 0], targets=1) for n in going]
        for number, prediction in zip(going, predict(passes, queries), strict=True):
            written[number].append(int(prediction.likeliest[0]))
        if not (going := [number for number in going if not is_done(number, written[number])]):
            break
    return written


def _batches(passes: Passes, prompts: Sequence[list[int]], max_tokens: int) -> Iterator[list[int]]:
    """The numbers of prompts of like length, in at least as many batches as there are ranks."""
    waiting = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    most = min(_MOST_ROWS, -(-len(prompts) // passes.peers.size))
    while waiting:
        fitting = _CACHED_TOKENS[passes.device.type] // (len(prompts[waiting[0]]) + max_tokens)
        size = max(1, min(most, fitting))
        yield waiting[:size]
        waiting = waiting[size:]


def _with_cache(
    passes: Passes, prompts: dict[int, list[int]], max_tokens: int, is_done: IsDone
) -> dict[int, list[int]]:
    """Prompts are padded on the left, so that all end together. Rows that are done are dropped."""
    written: dict[int, list[int]] = {number: [] for number in prompts}
    going, rows = list(prompts), list(prompts.values()) or [[0]]
    length, device = max(map(len, rows)), passes.device
    tokens = torch.tensor([[0] * (length - len(ids)) + ids for ids in rows], device=device)
    padding = torch.tensor([[length - len(ids)] for ids in rows], device=device)
    caches = [KVCache() for _ in passes.attentions]
    try:
        for attention, cache in zip(passes.attentions, caches, strict=True):
            attention.cache = cache
        for step in range(max_tokens):
            tokens = _next_tokens(passes, tokens, padding, length + step)
            for number, [token] in zip(going, tokens.tolist(), strict=False):
                written[number].append(token)
            kept = [row for row, n in enumerate(going) if not is_done(n, written[n])]
            going = [going[row] for row in kept]
            if not passes.peers.max([len(going)])[0]:
                break
            kept = kept or [0]  # A rank that is done goes on, as the others need its weights.
            if len(kept) < len(tokens):
                tokens, padding = tokens[kept], padding[kept]
                for cache in caches:
                    if cache.keys is not None and cache.values is not None:
                        cache.keys, cache.values = cache.keys[kept], cache.values[kept]
    finally:
        for attention in passes.attentions:
            attention.cache = None
    return written


def _next_tokens(passes: Passes, tokens: Tensor, padding: Tensor, total: int) -> Tensor:
    """`tokens` are the last of each row's `total`, whose first `padding` stand for nothing."""
    keys = torch.arange(total, device=passes.device)
    queries = keys[total - tokens.shape[1] :, None]
    # Padding sees itself, as attention to nothing would give NaN.
    mask = ((keys >= padding)[:, None, :] & (keys <= queries)) | (keys == queries)
    found = []

    def read(head: Head, hidden: Tensor, _: Batch) -> None:
        found.append(head.logits(hidden[:, -1]).max(1, keepdim=True).indices)

    passes.run(tokens, (queries.T - padding).clamp(min=0), mask, read)
    return found[0]
