"""Document masking against transformers run on each document alone."""

import itertools

import numpy as np
import pytest
import torch

import hf_models as hf
from treadle import Sample
from treadle.nn import Batch
from treadle_plugins.models import GPT, Llama
from treadle_plugins.objectives import Causal


@pytest.mark.parametrize(("kind", "plugin"), [("llama", Llama), ("gpt2", GPT)])
@torch.no_grad()
def test_each_packed_document_is_seen_as_if_alone(kind, plugin, tmp_path):
    theirs = hf.save(kind, tmp_path)
    network, rng = hf.load(plugin(pretrained=str(tmp_path))), np.random.default_rng(0)
    cases = [([], 33), ([0, 1, 2, 31, 32], 33), ([7], 20)]
    cases += [(sorted(rng.choice(33, 4, replace=False)), 33) for _ in range(5)]
    samples = [Sample(rng.integers(256, size=n), np.array(s, int), "", 0) for s, n in cases]

    def logits(objective):
        batch = Batch.of([objective.example(sample, 32, hf.CODEC, rng) for sample in samples])
        assert batch.weights.sum(1).tolist() == [length - 1 for _, length in cases]
        return hf.logits(network, batch, hf.CODEC.size)

    masked = logits(Causal(mask_documents=True))
    for row, sample in zip(masked, samples, strict=True):
        for start, end in itertools.pairwise(sorted({0, *sample.starts, len(sample.tokens) - 1})):
            alone = theirs(torch.tensor(sample.tokens[None, start:end])).logits[0]
            torch.testing.assert_close(row[start:end], alone, atol=1e-4, rtol=0)
    assert (logits(Causal()) - masked).abs().max() > 0.1
