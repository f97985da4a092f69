"""The files under a URL, through fsspec, with every failure turned into one of two errors."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from treadle.console import log
from treadle.errors import Failed, Refused, TreadleError, import_extra

T = TypeVar("T")

_EXTRAS = {
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
}
_OBJECT_STORES = (*_EXTRAS, "az", "abfs", "memory")
"""Where an upload appears whole or not at all. Elsewhere it goes under another name first."""
_BAD_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")
_LONGEST_PAUSE = 30.0


class Unavailable(Failed):
    """The storage is out of reach, or full. That may pass."""


class Denied(Refused):
    """The storage answered, and said no: the bucket or the credentials are wrong."""


def patience() -> float:
    """Seconds for which to retry a transfer that can't be put off."""
    return float(os.environ.get("TREADLE_REMOTE_SECONDS", 300))


def pauses() -> Iterator[float]:
    """Seconds to wait after each failure in a row."""
    pause = 0.5
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def retried(action: Callable[[], T], seconds: float = 60) -> T:
    """The result of `action`, which is repeated for `seconds` after it first fails."""
    seconds, deadline = min(seconds, patience()), None
    for pause in pauses():
        try:
            return action()
        except Unavailable as error:
            if deadline is None:
                deadline = time.monotonic() + seconds
                log.warning(f"{error} Trying again for {seconds:g} s.")
            if time.monotonic() >= deadline:
                raise
        time.sleep(max(0, min(pause, deadline - time.monotonic())))
    raise AssertionError("the pauses never end")


class Storage:
    """Names are relative to the URL. `key` is the setting or argument that messages blame."""

    def __init__(self, url: str, key: str) -> None:
        import fsspec

        self.url, self.key = url.rstrip("/"), key
        scheme = url.partition("://")[0]
        if scheme in ("http", "https"):
            raise Refused(
                f"{key}: {url} is a web address, where files can't be listed or written. For an "
                "S3 server, write s3://BUCKET/NAME and put its address in AWS_ENDPOINT_URL."
            )
        if scheme == "file" and not url.startswith("file:///"):
            # fsspec would take it for a folder in the working directory, on the disk at risk.
            raise Refused(
                f"{key}: {url} has two slashes after file:, and needs three and the folder's "
                "whole path, as in file:///mnt/disk/NAME."
            )
        if scheme in _EXTRAS:
            import_extra(*_EXTRAS[scheme], f"{key}: {url}")
        self._is_object_store = scheme in _OBJECT_STORES
        try:
            self._system, root = fsspec.core.url_to_fs(
                url, use_listings_cache=False, skip_instance_cache=True
            )
        except (ImportError, ValueError) as error:
            raise Refused(f"{key}: can't open {url}: {error}") from None
        except OSError as error:
            raise Unavailable(f"{key}: {url} doesn't answer: {error}") from None
        self._root: str = root.rstrip("/")
        if not self._root:
            raise Refused(f"{key}: {url} names no bucket or folder. Write {scheme}://BUCKET/NAME.")
        self.local_path = Path(self._root) if scheme in ("file", "local") else None

    def entries(self) -> list[str]:
        """The files and folders that lie directly in it."""
        with self._explained("list"), contextlib.suppress(FileNotFoundError):
            paths = self._system.ls(self._root, detail=False)
            return [
                path.rstrip("/").rpartition("/")[2] for path in paths if path != f"{self._root}/"
            ]
        return []

    def files(self, folder: str = "") -> dict[str, int]:
        """The size of each file at any depth."""
        found = {}
        with self._explained("list"), contextlib.suppress(FileNotFoundError):
            found = self._system.find(self._path(folder), detail=True)
        files = {path: facts for path, facts in found.items() if facts["type"] == "file"}
        sizes = {p.removeprefix(f"{self._root}/"): facts["size"] for p, facts in files.items()}
        # An object's name is any text, and must not lead out of the folder that it is fetched to.
        return {name: size for name, size in sizes.items() if not {"", ".."} & {*name.split("/")}}

    def read(self, name: str) -> bytes | None:
        with self._explained("read"), contextlib.suppress(FileNotFoundError):
            return bytes(self._system.cat_file(self._path(name)))
        return None

    def download(self, name: str, target: Path) -> bool:
        """False if there is no such file."""
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.partial")
        with self._explained("read"), contextlib.suppress(FileNotFoundError):
            self._system.get_file(self._path(name), str(draft))
            draft.replace(target)
            return True
        return False

    def write(self, name: str, content: bytes) -> None:
        self._create(name, lambda path: self._system.pipe_file(path, content))

    def upload(self, source: Path, name: str) -> None:
        self._create(name, lambda path: self._system.put_file(str(source), path))

    def delete(self, name: str) -> None:
        with self._explained("delete from"), contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))
        if not self._is_object_store and "/" in name:
            with contextlib.suppress(OSError):  # It goes with its last file.
                self._system.rmdir(self._path(name.rpartition("/")[0]))

    def _create(self, name: str, write: Callable[[str], object]) -> None:
        with self._explained("write to"):
            if self._is_object_store:
                write(self._path(name))
                return
            folder = self._path(name.rpartition("/")[0])
            self._system.makedirs(folder, exist_ok=True)
            draft = f"{folder}/.partial-{uuid.uuid4().hex[:8]}"
            try:
                write(draft)
                self._system.mv(draft, self._path(name))
            except OSError:
                with contextlib.suppress(OSError):
                    self._system.rm_file(draft)
                raise

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except TreadleError:
            raise
        except Exception as error:  # Each driver has errors of its own.
            kind = type(error).__name__
            problem = f"{self.key}: can't {verb} {self.url} ({kind}: {str(error).rstrip('.')})."
            if isinstance(error, PermissionError | FileNotFoundError) or kind in _BAD_CREDENTIALS:
                advice = "See that the bucket exists, and that your credentials allow this."
                raise Denied(f"{problem} {advice}") from None
            raise Unavailable(problem) from None
