"""Attention with a block mask against the same with a dense one."""

import pytest
import torch

from treadle.nn import Attention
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
