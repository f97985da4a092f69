"""Finds the files that paths name, and tells whether they have changed."""

from __future__ import annotations

import errno
import glob
import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from treadle import Component, Failed, Refused, did_you_mean

if TYPE_CHECKING:
    from treadle import Plan

BLOCK = 2**20
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".tbz", ".txz", ".tzst")

_BOOKKEEPING = re.compile(r"_(SUCCESS|(common_)?metadata|temporary|(committed|started)_.*)")
"""What Spark and Hadoop write beside their output."""


def printable(text: object) -> str:
    """With control codes spelled out, so that a file's name can't command the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def pattern_for(name: str) -> str:
    """A pattern that matches `name`, and that an override can hold without quotes."""
    return re.sub(r"[^A-Za-z0-9_./+-]", "?", name)


def ends_like(path: str, pattern: str) -> bool:
    """Whether a pattern matches a path's name, its last few names, or one of its folders."""
    path, pattern = f"/{path.lower()}/", pattern.lower().removeprefix("./").strip("/")
    return fnmatch(path, f"*/{pattern}/*")


def key_of(dataset: Component, plan: Plan) -> str:
    """What overrides call this dataset: `data`, or `data.sources.NAME` in a blend."""
    return next((key for key, component in plan.components() if component is dataset), "data")


def rekeyed(message: str, key: str) -> str:
    """A message about `data`, with the keys that overrides need for the dataset at `key`."""
    bare, quoted = r"(?<![^\s])data(?=\.[\w.]+[=:])", r"(?<= ')data(?=\.[\w.]+=)"
    return re.sub(rf"^data(?=:)|{bare}|{quoted}", lambda _: key, message)


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    stamp: tuple[int, int, int]
    """Its inode and times. Unlike the time of modification, that of change can't be set back."""
    named: bool = True
    """Whether the user named this very file, rather than a folder or a pattern."""
    name: str = ""
    """Its path below that folder."""

    @staticmethod
    def at(path: Path, *, named: bool = True, name: str = "") -> File:
        try:
            stat = path.stat()
        except OSError as error:
            raise Refused(f"{printable(path)}: can't be read: {error.strerror}.") from None
        stamp = (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
        return File(path, stat.st_size, stamp, named, name)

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
            raise Refused(f"{printable(self.path)}: can't be read: {error.strerror}.") from None
        self.confirm_unchanged()
        return state.hexdigest()

    def confirm_unchanged(self) -> None:
        if File.at(self.path, named=self.named, name=self.name) != self:
            raise Failed(
                f"{printable(self.path)} changed while it was being read. Run the command again "
                "once nothing writes to it."
            )


@dataclass(frozen=True)
class LeftOut:
    """Something in a folder that isn't read."""

    path: Path
    reason: str
    """A plural phrase, by which these are counted."""
    fault: str = ""
    """What is wrong, if it may have been meant to be read."""

    def refusal(self) -> str:
        return f"{printable(self.path)} is {self.fault}"


@dataclass(frozen=True)
class Selection:
    """Which files to take from folders, from archives and from what patterns match."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    cache: Path | None = None
    takes_bookkeeping: bool = False
    unwanted: str = "`include` doesn't match"
    """How to describe the files that `include` leaves."""

    def reason_to_leave(self, relative: str, *, folder: bool = False) -> str | None:
        names = relative.split("/")
        if any(name.startswith(".") or name in ("__pycache__", "__MACOSX") for name in names):
            return "hidden files and folders"
        if not self.takes_bookkeeping and any(map(_BOOKKEEPING.fullmatch, names)):
            return "bookkeeping files"
        ancestry = ("/".join(names[: depth + 1]) for depth in range(len(names)))
        if any(_matches(each, self.exclude) for each in ancestry):
            return "files and folders that `exclude` matches"
        if self.include and not folder and not _matches(relative, self.include):
            return f"files that {self.unwanted}"
        return None

    def excluding(self, name: str) -> str:
        """The override that would leave a file out, as well as what is left out already."""
        patterns = [*self.exclude, pattern_for(name.rpartition("/")[2])]
        return shlex.quote(f"data.exclude={','.join(patterns)}")

    def within(self, archive: str) -> Selection:
        """For the files in an archive. If `include` chose the archive, it chose all of them."""
        return replace(self, include=()) if _matches(archive, self.include) else self

    def walk(
        self, folder: Path, relative: str = "", above: tuple[Path, ...] = ()
    ) -> Iterator[File | LeftOut]:
        """Everything below `folder`, in an order that is the same on every machine."""
        if (real := folder.resolve()) in above:
            yield LeftOut(folder, "links that loop back to a folder above them")
            return
        try:
            names = sorted(os.listdir(folder))  # noqa: PTH208
        except OSError as error:
            raise Refused(f"{printable(folder)}: can't be read: {error.strerror}.") from None
        if above and {"config.yaml", "manifest.json", "recipe"} <= set(names):
            return  # A run folder, which appears once training starts.
        for name in names:
            path = folder / name
            is_folder = os.path.isdir(path)  # noqa: PTH112  (it raises nothing)
            if is_folder and self.cache and path.resolve() == self.cache.resolve():
                continue
            if reason := self.reason_to_leave(relative + name, folder=is_folder):
                yield LeftOut(path, reason)
            elif is_folder:
                yield from self.walk(path, f"{relative}{name}/", (*above, real))
            else:
                yield _entry(path, relative + name)


def _entry(path: Path, name: str) -> File | LeftOut:
    if os.path.isfile(path):  # noqa: PTH113  (it raises nothing)
        return File.at(path, named=False, name=name)
    return _broken_link(path) or LeftOut(path, "pipes, sockets and devices")


def _broken_link(path: Path) -> LeftOut | None:
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            return LeftOut(path, "loops of links", "a loop of symbolic links")
        if os.path.islink(path):  # noqa: PTH114  (it raises nothing)
            target = printable(path.readlink())
            return LeftOut(path, "dangling links", f"a link to {target} ({error.strerror})")
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise Refused(f"{printable(path)}: can't be read: {error.strerror}.") from None
    return None


def _matches(relative: str, patterns: Sequence[str]) -> bool:
    candidates = (relative.lower(), relative.lower().rpartition("/")[2])
    return any(fnmatch(each, p.lower().rstrip("/")) for p in patterns for each in candidates)


def survey(source: str, selection: Selection, key: str) -> Iterator[File | LeftOut]:
    """Everything at one path, folder or pattern, read or not. Having no file is refused."""
    path = Path(source)
    if not glob.has_magic(source) and (broken := _broken_link(path)):
        raise Refused(f"{key}: {broken.refusal()}. Mend the link, or name the file itself.")
    if path.is_file():
        yield File.at(path)
        return
    if path.exists() and not path.is_dir():
        raise Refused(
            f"{key}: {printable(path)} is a pipe or a device. Save its content to a file first."
        )
    root, pattern = _existing_prefix(path)
    matches = glob.glob(pattern, root_dir=root, recursive=True) if pattern else [""]  # noqa: PTH207
    found, broken = False, None
    for match in sorted(matches, key=lambda name: name.split("/")):
        for entry in _matched(root, match, pattern, selection):
            found = found or isinstance(entry, File)
            if isinstance(entry, LeftOut) and entry.fault:
                broken = entry
            yield entry
    if not found:
        cause = (
            f"{broken.refusal()}." if broken else _nothing_at(path, root, pattern, bool(matches))
        )
        raise Refused(f"{key}: {printable(cause)}")


def _matched(
    root: Path, match: str, pattern: str, selection: Selection
) -> Iterator[File | LeftOut]:
    path = root / match
    if not path.is_dir():
        # `include` chooses inside an archive that a pattern matched, as it does inside a folder.
        is_archive = bool({*Path(match.lower()).suffixes[-2:]} & {*ARCHIVE_SUFFIXES})
        reason = selection.reason_to_leave(match.lstrip("."), folder=is_archive)
        yield LeftOut(path, reason) if reason else _entry(path, match)
    elif "**" in pattern:
        return  # It has been through the folders itself.
    elif pattern and (reason := selection.reason_to_leave(match, folder=True)):
        yield LeftOut(path, reason)
    else:
        yield from selection.walk(path)


def find(source: str, selection: Selection, key: str) -> Iterator[File]:
    """The files of one path, folder or pattern. Having none is refused, as is a broken link."""
    for entry in survey(source, selection, key):
        if isinstance(entry, File):
            yield entry
        elif entry.fault:
            raise Refused(f"{key}: {entry.refusal()}. Mend the link or delete it.")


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
