"""Small tasks, and what transformers makes of them."""

import random
import zlib

import torch

import chats
from hf_models import CODEC
from treadle import ItemResult, Task, TaskResult


def questions(count, seed=0):
    """Multiple choice, with contexts and choices that often begin alike."""
    rng = random.Random(seed)
    return [
        {
            "context": f"Q{number % 3} {chats.phrase(rng, 5)}{number}?",
            "choices": [chats.phrase(rng) for _ in range(rng.randint(2, 4))],
            "answer": rng.randrange(2),
        }
        for number in range(count)
    ]


class Echo(Task):
    """Its metric is a checksum of what the model writes. Some rows end sooner than others."""

    def metric_names(self):
        return ["checksum"]

    def score(self, scorer):
        prompts = [list(row["context"].encode()) for row in questions(5)]
        written = scorer.token_complete(prompts, 4, stop_ids=range(0, 256, 4))
        sums = [zlib.crc32(each.text.encode()) % 100 * n for n, each in enumerate(written, 1)]
        return TaskResult([ItemResult(values={"checksum": each}) for each in sums])


@torch.no_grad()
def log_prob(model, context, continuation):
    """Of ids, or of texts."""
    if isinstance(context, str):
        context, continuation = CODEC.encode(context), CODEC.encode(continuation)
    ids = torch.tensor([[*context, *continuation]])
    log_probs = model(ids[:, :-1]).logits[0].log_softmax(1).gather(1, ids[0, 1:, None])
    return log_probs[len(context) - 1 :].sum().item()


def greedy(model, ids, count, stops=()):
    """The new ids, with the one that ended them."""
    stops = [CODEC.special.end, *stops]
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": stops}
    return model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()
