"""Learns further BPE merges over words that a tokenizer has already encoded."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import TypeAlias

Pair: TypeAlias = tuple[str, str]


def learn_merges(
    words: Mapping[tuple[str, ...], int], allowed: Callable[[str], bool]
) -> Iterator[tuple[Pair, int]]:
    """Yield the most frequent pair and how many tokens merging it saves, again and again.

    `words` counts each sequence of tokens. Every merge makes a different token, and one that is
    `allowed`. Ties go to the pair that sorts first, so the order of `words` doesn't matter.
    """
    spelled = [list(word) for word in words]
    weights = list(words.values())
    counts: Counter[Pair] = Counter()
    homes: defaultdict[Pair, set[int]] = defaultdict(set)
    for index, word in enumerate(spelled):
        for pair in pairwise(word):
            counts[pair] += weights[index]
            homes[pair].add(index)
    heap = [(-count, pair) for pair, count in counts.items() if count > 1]
    heapq.heapify(heap)
    made: set[str] = set()
    while heap:
        negated, best = heapq.heappop(heap)
        if -negated != counts[best]:  # A pair's count only falls once it is in the heap.
            if counts[best] > 1:
                heapq.heappush(heap, (-counts[best], best))
            continue
        token = "".join(best)
        if token in made or not allowed(token):
            continue
        made.add(token)
        saved, fresh = 0, set()
        for index in homes.pop(best):
            old, new = spelled[index], _merged(spelled[index], best)
            for pair in pairwise(old):
                counts[pair] -= weights[index]
            for pair in pairwise(new):
                counts[pair] += weights[index]
                if token in pair:
                    homes[pair].add(index)
                    fresh.add(pair)
            spelled[index] = new
            saved += (len(old) - len(new)) * weights[index]
        for pair in fresh:
            if counts[pair] > 1:
                heapq.heappush(heap, (-counts[pair], pair))
        yield best, saved


def _merged(word: list[str], pair: Pair) -> list[str]:
    result: list[str] = []
    for token in word:
        if token == pair[1] and result and result[-1] == pair[0]:
            result[-1] += token
        else:
            result.append(token)
    return result
