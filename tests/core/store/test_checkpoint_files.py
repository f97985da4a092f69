"""Checkpoints on disk, without a training run."""

import json
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from treadle import Checkpoints, Refused
from treadle.nn import Shard
from treadle.store.checkpoints import catalog, state, writing
from treadle.store.checkpoints.reading import SavedState, TensorFiles
from treadle.store.checkpoints.writing import CheckpointWriter
from treadle.store.lease import Lease


def save(folder, models, kept=None):
    """A checkpoint of step 1, from one mapping of shards for each rank."""
    files, tensors = {}, {}
    skeleton = state.flatten(kept, "kept", tensors, True)
    for rank, model in enumerate(models):
        writer = CheckpointWriter(folder, rank, Lease(folder, 0), torch.device("cpu"))
        files |= writer.start(1, model, {} if rank else tensors, skeleton).result()
        writer.close()
    writer.commit(1, {"metrics": {"val/loss": 1.5}}, files)
    return Checkpoints(folder).select("last")


def boxes(whole, chance):
    """`whole` cut at random along both dimensions. Some boxes are empty."""
    rows, columns = ([0, *sorted(chance.choices(range(n + 1), k=2)), n] for n in whole.shape)
    return [
        Shard(name="w", local=whole[a:b, c:d], shape=tuple(whole.shape), offset=(a, c), owner=True)
        for a, b in zip(rows, rows[1:], strict=False)  # noqa: RUF007
        for c, d in zip(columns, columns[1:], strict=False)  # noqa: RUF007
    ]


@pytest.mark.parametrize("seed", range(12))
def test_any_cut_loads_from_any_other(tmp_path, seed):
    chance = random.Random(seed)
    shape = (chance.randint(1, 9), chance.randint(1, 9))
    whole = (torch.randn(shape) * 50).to(chance.choice([torch.float32, torch.bfloat16, torch.int8]))
    checkpoint = save(tmp_path, [{"w": box} for box in boxes(whole, chance)])
    assert torch.equal(checkpoint.weights()("w"), whole)
    for box in boxes(whole, chance):
        assert torch.equal(TensorFiles(checkpoint, "model-").like("w", box), box.local)


def test_it_is_plain_safetensors_and_json(tmp_path):
    tensors = {str(t): torch.arange(3).to(t) for t in state.TYPE_NAMES}
    checkpoint = save(tmp_path, [{n: Shard.whole(n, t) for n, t in tensors.items()}], {"a": 1})
    names = sorted(file.name for file in checkpoint.path.iterdir())
    assert names == ["manifest.json", "model-00000.safetensors", "state.json"]
    assert json.loads((checkpoint.path / "state.json").read_text()) == {"a": 1}
    loaded = load_file(checkpoint.path / names[1])
    assert {n: (t.dtype, t.tolist()) for n, t in loaded.items()} == {
        n: (t.dtype, t.tolist()) for n, t in tensors.items()
    }


def test_a_large_save_is_cut_into_files_between_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_FILE_BYTES", 1000)
    tensors = {f"w{n}": torch.randn(size) for n, size in enumerate([100, 100, 600, 0, 1, 300])}
    model = {name: Shard.whole(name, tensor) for name, tensor in tensors.items()}
    checkpoint = save(tmp_path, [model], {"t": torch.arange(3)})
    assert sorted(checkpoint.manifest["files"]) == [
        "model-00000-3.safetensors",
        "model-00000.safetensors",
        "state-00000-4.safetensors",
        "state.json",
    ]
    checkpoint.verify()
    weights = checkpoint.weights()
    assert all(torch.equal(weights(name), tensor) for name, tensor in tensors.items())
    saved = SavedState(checkpoint, model)
    assert saved.load(saved.stored)["t"].tolist() == [0, 1, 2]
    checkpoint.drop_state()
    assert not list(checkpoint.path.glob("state*"))


def test_every_changed_byte_and_every_missing_file_is_found(tmp_path):
    model = {"w": Shard.whole("w", torch.ones(2))}
    path = save(tmp_path, [model], {"t": torch.ones(1)}).path
    files = list(path.iterdir())
    assert len(files) == 4
    for file in files:
        sound = file.read_bytes()
        changed = [sound[:i] + bytes([b ^ 1]) + sound[i + 1 :] for i, b in enumerate(sound)]
        changed += [sound.replace(b"\n", b"\r", 1)] if b"\n" in sound else []
        for content in [*changed, sound[:-1], sound + b" ", b"", b"\xff" + sound[1:], None]:
            file.unlink() if content is None else file.write_bytes(content)
            with pytest.raises(catalog.Damaged, match=file.name):
                Checkpoints(tmp_path).select("last").verify()
        file.write_bytes(sound)
    Checkpoints(tmp_path).select("last").verify()


def test_a_renamed_checkpoint_and_a_newer_format_are_refused(tmp_path):
    checkpoint = save(tmp_path, [{}])
    manifest, path = checkpoint.manifest, checkpoint.path.rename(tmp_path / "step-00000002")
    with pytest.raises(catalog.Damaged, match="holds step 1"):
        Checkpoints(tmp_path).select("2").verify()
    catalog.write_manifest(path, manifest | {"format": catalog.FORMAT + 1})
    with pytest.raises(Refused, match="newer Treadle") as refusal:
        Checkpoints(tmp_path).select("2").verify()
    assert not isinstance(refusal.value, catalog.Damaged)


def test_state_comes_back_as_it_was(tmp_path):
    plain = {
        "$": "shard",
        "tuple": (1, [2.5, None], "é"),
        "keys": {1: "a", (2, 3): "b"},
        "floats": [float("inf"), 0.1 + 0.2, 2**80],
    }
    tensors = OrderedDict({"a/": {"b": torch.ones(2)}, "a": {"/b": torch.tensor(3.0)}})
    more = [np.arange(4)[::-1], torch.nn.Parameter(torch.ones(1)), torch.zeros(0, 3)]
    saved = SavedState(save(tmp_path, [{}], [plain, tensors, more]), {})
    got = saved.load(saved.stored)
    assert got[0] == plain
    assert (got[1]["a/"]["b"].tolist(), got[1]["a"]["/b"].tolist()) == ([1, 1], 3)
    assert isinstance(got[2][0], np.ndarray)
    assert [value.tolist() for value in got[2]] == [[3, 2, 1, 0], [1], []]


@pytest.mark.parametrize(
    "value", [{1, 2}, b"bytes", np.array(["text"]), torch.ones(1) * 1j, torch.ones(1).to_sparse()]
)
def test_what_cannot_be_held_is_refused_by_key(value):
    with pytest.raises(Refused, match="callbacks/mine/0: a checkpoint can't hold"):
        state.flatten({"mine": [value]}, "callbacks", {}, True)


def test_nodes_that_share_no_folder_fail_the_save(tmp_path):
    writer = CheckpointWriter(tmp_path, 0, Lease(tmp_path, 0), torch.device("cpu"))
    files = writer.start(1, {}, {}, {}).result() | {"model-00008.safetensors": {}}
    with pytest.raises(OSError, match="don't share the run folder"):
        writer.commit(1, {}, files)
    assert Checkpoints(tmp_path).list() == []
