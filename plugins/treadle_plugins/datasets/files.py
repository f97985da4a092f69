"""Finds the files that paths name, and tells whether they have changed."""

from __future__ import annotations

import glob
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from treadle import Component, Failed, Refused, did_you_mean

if TYPE_CHECKING:
    from treadle import Plan

BLOCK = 2**20


def key_of(dataset: Component, plan: Plan) -> str:
    """What overrides call this dataset: `data`, or `data.sources.NAME` in a blend."""
    return next((key for key, component in plan.components() if component is dataset), "data")


def rekeyed(message: str, key: str) -> str:
    """A message about `data`, with the keys that overrides need for the dataset at `key`."""
    return re.sub(r"^data(?=:)|(?<![^\s])data(?=\.[\w.]+[=:])", lambda _: key, message)


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    stamp: tuple[int, int, int]
    """Its inode and times. Unlike the time of modification, that of change can't be set back."""
    named: bool = True
    """Whether the user named this very file, rather than a folder or a pattern."""

    @staticmethod
    def at(path: Path, *, named: bool = True) -> File:
        try:
            stat = path.stat()
        except OSError as error:
            raise Refused(f"{path}: can't be read: {error.strerror}.") from None
        return File(path, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns), named)

    @property
    def signature(self) -> list[object]:
        """Stands for the content, once `content_hash` has been taken under it."""
        return [str(self.path), self.size, *self.stamp]

    def content_hash(self, start: int = 0, stop: int | None = None) -> str:
        # A write within the clock's tick of the last would leave the stamp as it is.
        tick = 2.0 if self.stamp[2] % 10**9 == 0 else 0.02
        if 0 < (rest := self.stamp[2] / 1e9 + tick - time.time()) <= tick:
            time.sleep(rest)
        state = xxhash.xxh3_128()
        left = (self.size if stop is None else stop) - start
        try:
            with self.path.open("rb") as stream:
                stream.seek(start)
                while block := stream.read(min(left, BLOCK)):
                    state.update(block)
                    left -= len(block)
        except OSError as error:
            raise Refused(f"{self.path}: can't be read: {error.strerror}.") from None
        self.confirm_unchanged()
        return state.hexdigest()

    def confirm_unchanged(self) -> None:
        if File.at(self.path, named=self.named) != self:
            raise Failed(
                f"{self.path} changed while it was being read. Run the command again once nothing "
                "writes to it."
            )


@dataclass(frozen=True)
class Selection:
    """Which files to take from folders and from what patterns match."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    cache: Path | None = None

    def takes(self, relative: str) -> bool:
        wanted = not self.include or _matches(relative, self.include)
        return wanted and not self.leaves(relative)

    def leaves(self, relative: str) -> bool:
        names = relative.split("/")
        if any(name.startswith(".") or name in ("__pycache__", "__MACOSX") for name in names):
            return True
        ancestry = ("/".join(names[: depth + 1]) for depth in range(len(names)))
        return any(_matches(each, self.exclude) for each in ancestry)

    def walk(
        self, folder: Path, relative: str = "", above: tuple[Path, ...] = ()
    ) -> Iterator[Path]:
        """The chosen files below `folder`, in an order that is the same on every machine."""
        if (real := folder.resolve()) in above:  # A link that leads back up.
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise Refused(f"{folder}: can't be read: {error.strerror}.") from None
        is_run = {"config.yaml", "manifest.json", "recipe"} <= {entry.name for entry in entries}
        if above and (is_run or (self.cache and real == self.cache.resolve())):
            return
        for entry in entries:
            name = relative + entry.name
            if entry.is_dir() and not self.leaves(name):
                yield from self.walk(Path(entry), f"{name}/", (*above, real))
            elif entry.is_file() and self.takes(name):
                yield Path(entry)


def _matches(relative: str, patterns: Sequence[str]) -> bool:
    candidates = (relative.lower(), relative.lower().rpartition("/")[2])
    return any(fnmatch(each, p.lower().rstrip("/")) for p in patterns for each in candidates)


def find(source: str, selection: Selection, key: str) -> Iterator[File]:
    """The files of one path, folder or pattern. Having none is refused."""
    path = Path(source)
    if path.is_file():
        yield File.at(path)
        return
    if path.exists() and not path.is_dir():
        raise Refused(f"{key}: {path} is a pipe or a device. Save its content to a file first.")
    root, pattern = _existing_prefix(path)
    matches = glob.glob(pattern, root_dir=root, recursive=True) if pattern else [""]  # noqa: PTH207
    found = False
    for match in sorted(matches, key=lambda name: name.split("/")):
        if (root / match).is_dir():
            # Where a pattern says which files it wants, `**` has already been through the folders.
            whole = not pattern or not ("**" in pattern or selection.leaves(match))
            paths = selection.walk(root / match) if whole else iter(())
        else:
            paths = iter([root / match] if selection.takes(match.lstrip(".")) else [])
        for each in paths:
            found = True
            yield File.at(each, named=False)
    if not found:
        raise Refused(f"{key}: {_nothing_at(path, root, pattern, bool(matches))}")


def _existing_prefix(path: Path) -> tuple[Path, str]:
    """The folders that exist are taken literally, even with `[` or `*` in their names."""
    root = next(each for each in (path, *path.parents) if each.is_dir())
    return root, "" if root == path else path.relative_to(root).as_posix()


def _nothing_at(path: Path, root: Path, pattern: str, matched: bool) -> str:
    if matched:
        return f"{path} has no files to read, or `include` and `exclude` leave none."
    if glob.has_magic(pattern):
        return f"no file matches {path}."
    names = os.listdir(root) if os.access(root, os.R_OK) else []  # noqa: PTH208
    hint = did_you_mean(pattern.partition("/")[0], names)
    return f"there is no file or folder {path}." + (f" {hint}" if hint.startswith("Did") else "")
