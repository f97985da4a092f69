"""Attention with a block mask against the same with a dense one."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

from treadle.nn import Attention, Batch, attention, attention_mask
from treadle.nn.attention import _block_mask


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("width", [8, 24])  # The first is padded.
def test_a_block_mask_keeps_segments_apart(width):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 20, heads, width) for heads in (4, 2, 2))
    segments = (torch.rand(2, 20) < 0.2).cumsum(1)
    dense = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
    attend = Attention()
    torch.testing.assert_close(attend(q, k, v, _block_mask(segments, True)), attend(q, k, v, dense))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("settings", [{"window": 3}, {"cap": 0.5}, {"window": 3, "cap": 0.5}])
def test_a_block_mask_has_the_window_and_the_cap(settings, monkeypatch):
    monkeypatch.setattr(attention, "_compiled_block_mask", lambda: _block_mask)
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 20, heads, 16) for heads in (4, 2, 2))
    attend = Attention(**settings)
    attend.sparse = True
    half = Batch.of_tokens(torch.zeros(2, 10).long()).replace(seq_len=20)  # As under cp=2.
    mask = attention_mask(half, attend)
    assert isinstance(mask, BlockMask)
    torch.testing.assert_close(attend(q, k, v, mask), attend(q, k, v))
