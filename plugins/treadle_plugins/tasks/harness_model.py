"""A `Scorer` as one of lm-eval's models."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

if TYPE_CHECKING:
    from treadle import Scorer


class HarnessModel(LM):  # type: ignore[misc]
    """To lm-eval there is one rank, since the scorer divides the work."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self._scorer = scorer
        self.cut_prompts: set[str] = set()

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs = [request.args for request in requests]
        found = self._scorer.likelihoods(pairs)
        self.cut_prompts |= {
            pair[0] for pair, each in zip(pairs, found, strict=True) if each.is_cut
        }
        return [(each.log_prob, each.is_greedy) for each in found]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return self._scorer.text_likelihoods([request.args[0] for request in requests])

    def generate_until(self, requests: list[Any]) -> list[str]:
        alike = defaultdict(list)
        for number, request in enumerate(requests):
            options = normalize_gen_kwargs(request.args[1])
            alike[options["max_gen_toks"], tuple(options["until"])].append(number)
        texts = [""] * len(requests)
        for (max_tokens, stops), numbers in alike.items():
            prompts = [requests[number].args[0] for number in numbers]
            completions = self._scorer.complete(prompts, max_tokens, stops)
            for number, prompt, completion in zip(numbers, prompts, completions, strict=True):
                texts[number] = completion.text
                if completion.is_cut:
                    self.cut_prompts.add(prompt)
        return texts
