"""How much of the corpus a tokenizer can't spell."""

from collections.abc import Iterator

import numpy as np

from treadle import Finding, Plan
from treadle_plugins.tokenizers.codec import JsonCodec

_SAMPLED_TOKENS = 2**18
_HIGH_SHARE = 0.01


def unknown_tokens(plan: Plan) -> Iterator[Finding]:
    """Their share in the first training samples, which are drawn from all over the corpus."""
    codec = plan.codec
    if plan.prepared is None or not isinstance(codec, JsonCodec):
        return
    token = codec.definition.unknown_token
    if token is None or token in (codec.definition.start, codec.definition.end):
        return
    samples = plan.samples("train")
    count = min(len(samples), _SAMPLED_TOKENS // plan.train.seq_len + 1)
    if not count:
        return
    ids = np.concatenate([samples[index].tokens for index in range(count)])
    share = np.count_nonzero(ids == codec.definition.ids[token]) / len(ids)
    message = f"{share:.2%} of {len(ids):,} sampled tokens are {token!r}, the unknown token."
    if share >= _HIGH_SHARE:
        advice = (
            "The model never sees the text that it stands for. Choose a tokenizer made for this "
            "language; from scratch, tokenizer=bpe can spell anything."
        )
        yield Finding("warning", "tokenizer", f"{message} {advice}")
    elif share:
        yield Finding("note", "tokenizer", message)
