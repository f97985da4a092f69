import pytest
import torch

from treadle_tools.starting import uploads


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(), (0, 3), (1, 999), (301, 7), (5, 40, 9)])
def test_any_tensor_arrives_whole(shape, device, monkeypatch):
    """Even one of another type and order, that is overwritten at once."""
    monkeypatch.setattr(uploads, "PIECE_BYTES", 256)
    source = torch.randn(shape[::-1]).bfloat16().permute(tuple(reversed(range(len(shape)))))
    target, expected = torch.zeros(shape, device=device), source.float()
    uploads.copy_in(target, source)
    source.zero_()
    assert torch.equal(target.cpu(), expected)
