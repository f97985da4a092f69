"""LoRA's GPU paths against the same sums in fp32."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional

import tiny
from treadle.nn import Fused
from treadle.testing import run, sample_documents
from treadle_plugins.adapters.lora import quantized
from treadle_plugins.adapters.lora.layer import LoRALinear

pytestmark = pytest.mark.gpu
WIDTH, GATES, GROUPS = 256, 384, 2


def layer_of(inputs, outputs, base, rank, device, fused=None):
    plain = nn.Linear(inputs, outputs, bias=False).bfloat16()
    parts = range(len(fused.sizes) if fused else 1)
    layer = LoRALinear(plain, base=base, fused=fused, parts=parts, rank=rank, scale=2.0)
    layer.to(device, torch.bfloat16)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if name.startswith("lora"):
                parameter.normal_(0, 0.05)
            else:
                parameter.copy_(layer.stored(plain.weight, name))
    return layer


@pytest.mark.parametrize("rank", [8, 16, 64])
@pytest.mark.parametrize(("base", "tolerance"), [("bf16", 0.02), ("nf4", 0.02), ("fp8", 0.08)])
def test_a_feed_forward_layer_fused_and_not(base, tolerance, rank, device):
    torch.manual_seed(0)
    up = layer_of(WIDTH, 2 * GATES * GROUPS, base, rank, device, Fused((GATES, GATES), GROUPS))
    down = layer_of(GATES * GROUPS, WIDTH, base, rank, device)
    x = torch.randn(3, 401, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True)
    dy = torch.randn_like(x)
    leaves = [x, *(p for layer in (up, down) for p in layer.parameters() if p.requires_grad)]

    def swiglu(z):
        gate, value = z.unflatten(-1, (GROUPS, -1)).chunk(2, -1)
        return (functional.silu(gate) * value).flatten(-2)

    def with_gradients(y):
        return [y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))]

    w1, w2 = (layer.merged(dict(layer.named_parameters())) for layer in (up, down))
    expected = with_gradients(swiglu(x.float() @ w1.T) @ w2.T)
    for y in (down(swiglu(up(x))), up.gated_feed_forward(x, down, GATES)):
        for got, wanted in zip(with_gradients(y), expected, strict=True):
            assert (got.float() - wanted).norm() < tolerance * wanted.float().norm()


@pytest.mark.parametrize("base", ["fp8", "nf4"])
def test_an_export_on_a_cpu_quantises_as_training_on_a_gpu_did(base):
    weight = torch.randn(2048, 4096).bfloat16() / 50
    for make in (quantized.codes_of, quantized.scales_of):
        assert torch.equal(make(base, weight), make(base, weight.cuda()).cpu())


@pytest.mark.parametrize("base", ["bf16", "fp8", "nf4"])
def test_compiled_and_sharded_matches_uncompiled(base, tmp_path):
    chats = [
        {
            "messages": [
                {"role": "user", "content": text[:50]},
                {"role": "assistant", "content": text[50:80]},
            ]
        }
        for text in sample_documents()
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    shape = ["model.width=128", "model.ffn=256", "model.adapter=lora", f"model.adapter.base={base}"]
    shape += ["train.eval_tokens=0", "train.seq_len=256"]
    shape += ["data=chat", f"data.paths={tmp_path / 'chats.jsonl'}"]
    plain = run(tiny.FILE, [*shape, "train.compile=false", "run.name=plain"])
    tuned = run(tiny.FILE, [*shape, "strategy=fsdp2", "run.name=tuned"])
    for name in ("train/loss", "train/grad_norm"):
        assert tiny.series(tuned, name) == pytest.approx(tiny.series(plain, name), rel=0.1)
