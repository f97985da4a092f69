"""What `treadle check` and a failed run say about CUDA graphs."""

import pytest

import tiny
import treadle
from treadle import Config, Hardware, Plan
from treadle_tools.preflight.fit import out_of_memory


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
        ("train.precision=fp8 model.width=8192 model.heads=64 model.layers=16", None),  # No room.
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


@pytest.mark.parametrize(
    ("setting", "applies"),
    [("strategy=single", True), ("strategy=fsdp2", False), ("train.compile=false", False)],
)
def test_graphs_count_for_memory_only_where_they_apply(setting, applies):
    gpu = Hardware(kind="cuda", name="", memory=2**36, capability=(9, 0))
    settings = [setting, "launcher.devices=1", "model.ffn=4096"]
    plain, graphed = (
        Plan.of(Config.resolve(tiny.FILE, [*settings, flag]), assumed_hardware=gpu)
        for flag in ("train.cuda_graphs=false", "train.cuda_graphs=true")
    )
    assert (graphed.memory().total > plain.memory().total) == applies
    advice = str(out_of_memory(graphed, MemoryError()))
    assert advice.endswith("Try: train.cuda_graphs=false") == applies
