"""What `treadle check` says about CUDA graphs."""

import pytest

import tiny
import treadle


def findings(overrides, gpu="h100-80gb"):
    found = treadle.check(tiny.FILE, ["launcher.devices=1", *overrides], gpu=gpu).findings
    return [each for each in found if each.key == "train.cuda_graphs"]


@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ("train.precision=fp8", "note"),
        ("train.precision=fp8 strategy=ddp launcher.devices=2", "note"),
        ("train.precision=fp8 strategy=fsdp2", None),
        ("train.precision=fp8 train.global_batch=1024", None),
        ("train.precision=bf16", None),
        ("train.cuda_graphs=true", None),
        ("train.cuda_graphs=true strategy=fsdp2", "warning"),
        ("train.cuda_graphs=true strategy=tp launcher.devices=2", "warning"),
        ("train.cuda_graphs=true train.compile=false", "warning"),
    ],
)
def test_the_advice_is_given_where_it_holds_and_ends_when_followed(settings, level):
    found = findings(settings.split())
    assert [each.level for each in found] == ([level] if level else [])
    for each in found:
        assert not findings([*settings.split(), each.fix])
