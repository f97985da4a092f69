"""Copies files from fsspec URLs into the cache."""

import glob
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from treadle import Failed, Refused, import_extra
from treadle.data import Progress, digest, locked
from treadle_plugins.datasets.files import BLOCK, File, Selection

T = TypeVar("T")

RETRY_SECONDS: tuple[float, ...] = (0.5, 2, 8, 20)

_URL = re.compile(r"(\w+::)*[a-z][\w+.-]*://", re.IGNORECASE)
_VERSION_FIELDS = (
    "etag", "md5hash", "content-md5", "digest", "blob_id", "generation", "last-modified",
    "lastmodified", "last_modified", "mtime", "updated", "created",
)  # fmt: skip


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


def _shown(text: str) -> str:
    """Without the passwords and signatures that URLs carry."""
    return re.sub(r"(?<=://)[^/@\s]*@|\?[^\s'\"]*=[^\s'\"]*", "", text)


def file_system(url: str, key: str) -> tuple[Any, str]:
    """The fsspec file system of `url` and the path in it."""
    import fsspec

    options = {}
    if url.startswith(("http://", "https://")):
        aiohttp = import_extra("aiohttp", "http", f"{key}: reading {_shown(url)}")
        # The default gives a whole download five minutes, however large it is.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    try:
        system, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise Refused(f"{key}: can't read {_shown(url)}: {error}") from None
    return system, path


def download(url: str, selection: Selection, cache: Path, key: str) -> list[File]:
    """Local copies of the file, folder or pattern at `url`. What is unchanged is fetched once."""
    system, path = file_system(url, key)
    listed = _retried(lambda: _listing(system, path, selection), url, key)
    if not listed:
        raise Refused(f"{key}: there are no files to read at {_shown(url)}.")
    received = dict.fromkeys(listed, 0)

    def fetch(name: str) -> File:
        info = {field.lower(): value for field, value in listed[name].items()}
        version = [str(info[field]) for field in _VERSION_FIELDS if info.get(field)]
        folder = cache / "downloads" / digest(system.unstrip_protocol(name), info["size"], version)
        target = folder / (unquote(name.partition("?")[0]).rpartition("/")[2].strip(".") or "data")

        def copy() -> None:
            draft, received[name] = folder / ".partial", 0
            folder.mkdir(exist_ok=True)
            streaming = {"block_size": 0} if name.startswith("http") else {}
            with system.open(name, "rb", **streaming) as source, draft.open("wb") as sink:
                while block := source.read(BLOCK):
                    received[name] += sink.write(block)
                    progress.update(sum(received.values()))
            if received[name] < (info["size"] or 0):
                raise ConnectionError(f"got {received[name]:,} of {info['size']:,} bytes")
            if version or not target.exists() or not _same_content(draft, target):
                shutil.move(draft, target)
            draft.unlink(missing_ok=True)

        with locked(folder, f"downloading {target.name}"):
            if not version or not target.exists():  # With no version, only the content can tell.
                _retried(copy, name, key)
        return File.at(target, named=name == path)

    total = sum(info["size"] or 0 for info in listed.values())
    with Progress("Downloading", total) as progress:
        pool = ThreadPoolExecutor(4)
        try:
            return list(pool.map(fetch, sorted(listed)))
        finally:
            pool.shutdown(cancel_futures=True)


def _same_content(one: Path, other: Path) -> bool:
    return File.at(one).content_hash() == File.at(other).content_hash()


def _listing(system: Any, path: str, selection: Selection) -> dict[str, dict[str, Any]]:
    on_web = path.startswith("http")
    if glob.has_magic(path.partition("?")[0] if on_web else path):
        root = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        names = system.glob(path, detail=True)
    elif path.endswith("/") or (info := system.info(path))["type"] == "directory":
        root, names = path, system.find(path, detail=True)
    else:
        return {path: info}
    return {
        name: system.info(name) if on_web else entry
        for name, entry in names.items()
        if entry["type"] == "file" and selection.takes(name.removeprefix(root).lstrip("/"))
    }


def _retried(action: Callable[[], T], url: str, key: str) -> T:
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return action()
        except Exception as error:
            # fsspec reports every failed HTTP request as a missing file, with the truth as cause.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            cause = cause or error
            status = getattr(cause, "status", None)
            absent = isinstance(cause, FileNotFoundError | PermissionError)
            if absent or status in (400, 401, 403, 404, 410):
                raise Refused(
                    f"{key}: {_shown(url)} is missing or not open to you"
                    f"{f' (HTTP {status})' if status else ''}. Check the address and credentials."
                ) from None
            if (pause := next(pauses, None)) is None:
                raise Failed(
                    f"{key}: couldn't download {_shown(url)} in {len(RETRY_SECONDS) + 1} attempts "
                    f"({type(cause).__name__}: {_shown(str(cause))}). Finished files are kept."
                ) from None
            time.sleep(pause)
