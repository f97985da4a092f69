"""An unchanged tokenizer's rows are taken as they are, and padding is zero whatever was stored."""

import pytest
import torch

from treadle_plugins.models.huggingface.vocabulary import RowMap


@pytest.mark.parametrize(("stored", "wanted"), [(5, 5), (5, 8), (8, 8), (8, 5)])
def test_the_same_tokenizer_keeps_its_rows(stored, wanted):
    old = torch.randn(stored, 3).bfloat16()
    new = RowMap.by_id(5).apply(old, wanted)
    assert new.tolist() == old[:5].tolist() + [[0, 0, 0]] * (wanted - 5)
