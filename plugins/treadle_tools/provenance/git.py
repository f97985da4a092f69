"""The state of the git checkout around a recipe. Remotes aren't read: their URLs hold tokens."""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

from treadle.config.secrets import scrub
from treadle.redaction import WITHHELD, is_secret_variable, without_secrets

_LONGEST_DIFF = 256 * 1024
_SECRETS = (
    ".env*", "*.env", "*.pem", "*.key", "*netrc", "*secret*", "*credential*", "*secret*/**",
    "*credential*/**",
)  # fmt: skip
# NAME = "text" in any language, or NAME=text and NAME: text up to the end of a line.
_ASSIGNMENT = re.compile(r"""\b(\w+)["'\]]* ?[=:] ?(?:["']([^\s"']+)["']|([\w+/=-]+)\r?$)""", re.M)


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
        kept = diff[:_LONGEST_DIFF].rpartition("\n")[0]  # Half a secret wouldn't be recognised.
        diff = f"{kept}\n[{len(diff) - len(kept):,} more characters]\n"
    return {"commit": commit, "branch": branch, "dirty": dirty, "diff": _scrubbed(diff)}


def _scrubbed(diff: str) -> str:
    """Without the values of secret variables: the environment's, and those that it assigns."""
    diff = without_secrets(scrub(diff))
    assigned = [(name, quoted or bare) for name, quoted, bare in _ASSIGNMENT.findall(diff)]
    # In code, `key = "a_setting"` is common. A secret has a digit, or a name in capitals.
    likely = [(name, text) for name, text in assigned if name.isupper() or re.search(r"\d", text)]
    for name, value in (*os.environ.items(), *likely):
        if is_secret_variable(name, value):
            diff = diff.replace(value, WITHHELD)
    return diff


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
