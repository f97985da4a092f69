"""A chain's folder: `chain.json`, a folder for each version of a step, and links to the latest."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.tree import PLUGIN
from treadle.errors import Refused
from treadle.files import write_json

if TYPE_CHECKING:
    from treadle_tools.chains.resolved import ResolvedChain

RECORD = "chain.json"
FORMAT = 1


def write_record(chain: ResolvedChain) -> None:
    """Write `RECORD`, and give each step a link without a hash, to its present result."""
    chain.folder.mkdir(parents=True, exist_ok=True)
    earlier = read_record(chain.folder).get("steps", {})
    launcher = chain.runs[0].config.tree["launcher"].get(PLUGIN)
    folders = {name: link.folder.name for name, link in chain.links.items()}
    for name in chain.links:
        if (path := chain.folder / name).exists() and not path.is_symlink():
            raise Refused(f"{path} is in the way of the link to that step's result. Move it.")
    write_json(chain.folder / RECORD, {"format": FORMAT, "launcher": launcher, "steps": folders})
    for name in earlier | folders:
        if (path := chain.folder / Path(name).name).is_symlink():
            path.unlink(missing_ok=True)
    for name, link in chain.links.items():
        (chain.folder / name).symlink_to(link.result.relative_to(chain.folder))


def read_record(folder: Path) -> Mapping[str, Any]:
    """Empty for a new folder. One that holds something else is refused."""
    file = folder / RECORD
    if not file.exists():
        if folder.is_file() or any(not entry.name.startswith(".") for entry in folder.glob("*")):
            raise Refused(f"run.dir: {folder} exists and is not a chain's folder. Choose another.")
        return {}
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise Refused(f"{folder} was written by a newer Treadle. Upgrade to open it.")
        return {"launcher": stored["launcher"], "steps": dict(stored["steps"])}
    except (ValueError, KeyError, TypeError):  # It is written again at each start.
        return {}
