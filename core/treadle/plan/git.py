"""The state of the git checkout around a recipe. Remotes aren't read: their URLs hold tokens."""

import os
import subprocess
from pathlib import Path
from typing import Any

_LONGEST_DIFF = 256 * 1024
_SECRETS = (".env*", "*.env", "*.pem", "*.key", "*netrc", "*secret*", "*credential*")


def state(folder: Path) -> dict[str, Any] | None:
    """`commit`, `branch`, `dirty` and the `diff` of tracked files, or None outside a checkout."""
    if not (head := _git(folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")):
        return None
    commit, _, branch = head.strip().partition("\n")
    compare = ("diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
    left_out = (f":(top,exclude,icase,glob)**/{name}" for name in _SECRETS)
    diff = _git(folder, *compare, "--", ":/", *left_out) or ""
    dirty = bool(diff or _git(folder, *compare, "--name-only"))
    if len(diff) > _LONGEST_DIFF:
        diff = f"{diff[:_LONGEST_DIFF]}\n[{len(diff) - _LONGEST_DIFF:,} more characters]\n"
    return {"commit": commit, "branch": branch, "dirty": dirty, "diff": diff}


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        return subprocess.run(
            ["git", "-c", "core.fsmonitor=false", "-C", str(folder), *arguments],
            env={**os.environ, "GIT_OPTIONAL_LOCKS": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=20,
            check=True,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None
