"""Says where two runs differ: in their metrics, texts, and last weights and state."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.store.checkpoints import state
from treadle.store.checkpoints.catalog import SavedCheckpoint
from treadle.store.checkpoints.reading import TensorFiles
from treadle.store.folder import RunFolder

ROUNDING = 2e-4
"""How far, relatively, a metric may move with the layout in fp32. Tensors get ten times that."""
BF16_ROUNDING = 5e-2


def differences(expected: RunFolder, got: RunFolder, tolerance: float = 0.0) -> dict[str, str]:
    """A phrase for each thing that differs, by its name. Metrics come first, earliest first."""
    found: dict[str, str] = {}
    ours, theirs = _metrics(expected), _metrics(got)
    for step, name in sorted({*ours, *theirs}, key=lambda at: (at[0], at[1] != "train/loss", at)):
        one, other = ours.get((step, name)), theirs.get((step, name))
        if not _close(one, other, tolerance):
            found.setdefault(name, f"{name} at step {step} is {_shown(other)}, not {_shown(one)}")
    if not tolerance and expected.texts() != got.texts():
        found["texts"] = "the logged texts differ"
    if tolerance >= BF16_ROUNDING:
        return found
    earliest = dict(weights_in(expected.checkpoints.list()[0]))
    before, after = (_contents(run.checkpoints.select("last")) for run in (expected, got))
    distances = {
        name: _distance(before.get(name), after.get(name), earliest.get(name), tolerance)
        for name in {**before, **after}
    }
    for name in sorted(distances, key=distances.__getitem__, reverse=True):
        one, other = before.get(name), after.get(name)
        if distances[name] > 10 * tolerance:
            alike = isinstance(one, Tensor) and math.isfinite(distances[name])
            how = f"is off by {distances[name]:.1%}" if alike and tolerance else "differs"
            found[name] = f"{name} " + (how if alike else f"is {_shown(other)}, not {_shown(one)}")
    return found


def summary(found: Mapping[str, str], ignored: Collection[str] = ()) -> str:
    """The first two metrics that differ, and the two tensors or values that differ most."""
    kept = {name: phrase for name, phrase in found.items() if name not in ignored}
    metrics = [phrase for phrase in kept.values() if " at step " in phrase]
    others = [phrase for phrase in kept.values() if phrase not in metrics]
    return "; ".join([*metrics[:2], *others[:2]])


def weights_in(checkpoint: SavedCheckpoint) -> Iterator[tuple[str, Tensor | None]]:
    read = checkpoint.weights()
    return ((name, read(name)) for name in checkpoint.manifest["shapes"])


def _metrics(run: RunFolder) -> dict[tuple[int, str], float]:
    rows = run.metrics()
    return {(r["step"], k): v for r in rows for k, v in r.items() if not k.startswith("perf/")}


def _contents(checkpoint: SavedCheckpoint) -> dict[str, Any]:
    files = TensorFiles(checkpoint, "state-")
    read: Any = lambda key, *_: files.whole(key)  # noqa: E731
    stored = json.loads((checkpoint.path / "state.json").read_bytes())
    parts = {part: state.restore(stored[part], read, read) for part in ("optimizer", "callbacks")}
    return dict(weights_in(checkpoint)) | dict(_leaves("state", parts))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}/{key}", child)
    else:
        yield name, torch.as_tensor(value) if hasattr(value, "__array__") else value


def _distance(one: Any, other: Any, earlier: Tensor | None, tolerance: float) -> float:
    """As a share of `one`, or for a weight, of how far it has moved since `earlier`."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return 0.0 if _close(one, other, tolerance) else math.inf
    if one.shape != other.shape:
        return math.inf
    one, other = one.double().nan_to_num(), other.double().nan_to_num()
    gap = float((one - other).norm())
    if tolerance and gap <= 1e-6 * float(one.norm()) + 1e-7 * one.numel() ** 0.5:
        return 0.0
    return gap / (float((one if earlier is None else one - earlier).norm()) or 1e-30)


def _close(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        near = math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100)
        return near or (math.isnan(one) and math.isnan(other))
    return not isinstance(one, Tensor) and not isinstance(other, Tensor) and bool(one == other)


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"of shape {tuple(value.shape)}"
    return (
        "absent" if value is None else f"{value:.8g}" if isinstance(value, float) else repr(value)
    )
