"""skips.json: the training samples that a run has decided to leave out, as after a loss spike."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import Refused
from treadle.files import write_json

FORMAT = 1


@dataclass(frozen=True)
class Skip:
    """Training passes over the samples with an index from `start` up to, and not with, `stop`."""

    start: int
    stop: int
    reason: str


def read(folder: Path) -> list[Skip]:
    """In the order in which they were decided."""
    file = folder / "skips.json"
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise Refused(f"{file} was written by a newer Treadle. Upgrade to open it.")
        return [Skip(int(s["start"]), int(s["stop"]), s["reason"]) for s in stored["skips"]]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, KeyError) as error:
        raise Refused(
            f"{file} is damaged ({error!r}). Restore it, or delete it to skip no more samples."
        ) from None


def write(folder: Path, skips: Sequence[Skip]) -> None:
    entries = [dataclasses.asdict(skip) for skip in skips]
    write_json(folder / "skips.json", {"format": FORMAT, "skips": entries})


def next_kept(index: int, skips: Sequence[Skip]) -> int:
    """`index`, or if that is skipped, the first one after it that isn't."""
    for skip in sorted(skips, key=lambda skip: skip.start):
        if skip.start <= index < skip.stop:
            index = skip.stop
    return index
