"""Writes a trained model into a folder, and never over files that no export wrote."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from treadle import tools
from treadle.config.tree import walk
from treadle.errors import Refused
from treadle.files import write_json
from treadle_tools.inference.trained import Trained

if TYPE_CHECKING:
    from torch import Tensor

RECORD = "treadle_export.json"
FORMAT = 1

_DRAFT, _LOCK = ".treadle-export-unfinished", ".treadle-export-lock"
_NO_FORMATS = "There is `gguf`, and for a run with model.adapter=lora, `peft`."
TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def export(
    trained: Trained, out: Path, dtype: str | None = None, format: str | None = None
) -> list[str]:
    """Returns the names written. An earlier export is replaced, and files added to it are kept."""
    _earlier_files(out)
    if any(_is_path(value, out) for value in walk(trained.plan.config.tree["model"])):
        raise Refused(f"{out} holds the model that this run began with. Choose another folder.")
    import torch

    from treadle.loop.origin import merged_weights

    plan, adapter = trained.plan, trained.plan.adapter
    formats = adapter.formats if adapter else ()
    if format not in (None, "gguf", *formats):
        raise Refused(
            f"--format: this run can't be exported as '{format}'. "
            + (f"Its adapter writes: {', '.join(formats)}." if formats else _NO_FORMATS)
        )
    is_adapter_alone = format in formats
    read = trained.weights() if is_adapter_alone else merged_weights(plan, trained.weights())
    parameters = dict(plan.network.named_parameters())
    saved_type = trained.plan.optimizer.weight_precision if trained.checkpoint else "fp32"
    wanted = getattr(torch, TYPES[saved_type if format == "gguf" else dtype or saved_type])

    def weights(name: str) -> Tensor | None:
        tensor = read(name)
        if tensor is None or name not in parameters or not tensor.is_floating_point():
            return tensor
        if wanted == torch.float16 and tensor.abs().max() > torch.finfo(wanted).max:
            raise Refused(f"--dtype: {name} has values too large for fp16. Use bf16.")
        return tensor.to(wanted)

    with _draft(out) as draft:
        earlier = _earlier_files(out)
        if adapter and format and is_adapter_alone:
            adapter.export(format, plan, weights, draft)
        elif format == "gguf":
            with tempfile.TemporaryDirectory(dir=draft) as whole:
                plan.model.export(plan.base_network, weights, trained.codec, Path(whole))
                tools.load("gguf")(Path(whole), draft, dtype or "bf16", Path(trained.name).name)
        else:
            plan.model.export(plan.base_network, weights, trained.codec, draft)
        names = sorted(entry.name for entry in draft.iterdir())
        for name in names:
            if name not in earlier and os.path.lexists(out / name):
                raise Refused(f"{out / name} is not from an export. Move it, or export elsewhere.")
        record = {"format": FORMAT, "run": Path(trained.name).name, "step": trained.step}
        # Listed before they move, so that an export which dies here can be run again.
        write_json(out / RECORD, record | {"step": None, "files": sorted({*earlier, *names})})
        for name in earlier:
            _remove(out / name)
        for name in names:
            (draft / name).rename(out / name)
        write_json(out / RECORD, record | {"files": names})
    return names


def _earlier_files(out: Path) -> list[str]:
    """What an earlier export wrote in `out`. Any other folder must be empty."""
    if not out.exists():
        return []
    if out.is_dir() and all(entry.name in (_DRAFT, _LOCK) for entry in out.iterdir()):
        return []
    try:
        record: dict[str, Any] = json.loads((out / RECORD).read_bytes())
        if record["format"] > FORMAT:
            raise Refused(f"{out} was exported by a newer Treadle. Choose another folder.")
        listed = [entry for entry in out.iterdir() if entry.name in list(record["files"])]
        # An export writes only files and folders. A link or a pipe in their place is another's.
        return [e.name for e in listed if not e.is_symlink() and (e.is_file() or e.is_dir())]
    except (OSError, ValueError, KeyError, TypeError):
        raise Refused(
            f"{out} exists and was not written by `treadle export`. Choose a new or empty folder."
        ) from None


@contextlib.contextmanager
def _draft(out: Path) -> Iterator[Path]:
    """A folder inside `out`, which may be the only writable place, or a mount of its own."""
    is_new, lock = not out.exists(), filelock.FileLock(out / _LOCK)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise Refused(f"Another export is writing {out}. Wait for it to finish.") from None
    except OSError as error:
        raise Refused(f"Can't write in {out}: {error.strerror}. Choose another folder.") from None
    try:
        _remove(out / _DRAFT)
        (out / _DRAFT).mkdir()
        yield out / _DRAFT
    finally:
        _remove(out / _DRAFT)
        _remove(out / _LOCK)
        lock.release()
        if is_new and not any(out.iterdir()):
            out.rmdir()


def _is_path(value: object, path: Path) -> bool:
    return (
        isinstance(value, str) and value.startswith("/") and Path(value).resolve() == path.resolve()
    )


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
