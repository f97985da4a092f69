"""Copies files from fsspec URLs into the cache."""

import glob
import re
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from treadle import Failed, Refused, import_extra, without_secrets
from treadle.data import Progress, digest, locked
from treadle_plugins.datasets.answers import keep_answer, kept_answer, warn_of_kept
from treadle_plugins.datasets.files import BLOCK, File, LeftOut, Selection, printable

T = TypeVar("T")

RETRY_SECONDS: tuple[float, ...] = (0.5, 2, 8, 20)

_VERSION_FIELDS = (
    "etag", "md5hash", "content-md5", "digest", "blob_id", "generation", "last-modified",
    "lastmodified", "last_modified", "mtime", "updated", "created",
)  # fmt: skip


def _shown(text: str) -> str:
    """Without any query, since a secret in one may have a name that nobody would guess."""
    return printable(re.sub(r"\?[^\s'\"]*=[^\s'\"]*", "", without_secrets(text)))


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
        raise Refused(f"{key}: can't read {_shown(url)}: {_shown(str(error))}") from None
    return system, path


def download(url: str, selection: Selection, cache: Path, key: str) -> list[File | LeftOut]:
    """Local copies of the file, folder or pattern at `url`. What is unchanged is fetched once.

    If the server can't be asked, as from a node without a network, the last copies are used.
    """
    question = digest("download", without_secrets(url), selection.include, selection.exclude)
    kept = kept_answer(cache, question)
    has_copies = kept is not None and all((cache / path).is_file() for path, *_ in kept["files"])
    try:
        answer = _fetch_all(url, selection, cache, key, () if has_copies else RETRY_SECONDS)
    except _UnansweredError as error:
        if not has_copies:
            raise error.problem from None
        warn_of_kept(str(error.problem))
        answer = kept
    else:
        keep_answer(cache, question, answer)
    files = [File.at(cache / path, named=named, name=name) for path, named, name in answer["files"]]
    return [*files, *(LeftOut(Path(name), reason) for name, reason in answer["left_out"])]


class _UnansweredError(Exception):
    """The server didn't say what it has."""

    def __init__(self, problem: Failed | Refused) -> None:
        self.problem = problem


def _fetch_all(
    url: str, selection: Selection, cache: Path, key: str, pauses: Sequence[float]
) -> dict[str, list[Any]]:
    """The copies' places in the cache, and what was left out. `pauses` are for the listing."""
    system, path = file_system(url, key)
    try:
        root, listed = _retried(lambda: _listing(system, path), url, key, pauses)
    except (Failed, _ClosedError) as error:
        raise _UnansweredError(error) from None
    names = {name: _relative(name, root) for name in sorted(listed)}
    reasons = {name: selection.reason_to_leave(names[name]) for name in names if name != path}
    chosen = [name for name in names if not reasons.get(name)]
    if not chosen:
        raise Refused(f"{key}: there are no files to read at {_shown(url)}.")
    received = dict.fromkeys(chosen, 0)

    def fetch(name: str) -> Path:
        details = listed[name] or _retried(lambda: system.info(name), name, key, RETRY_SECONDS)
        info = {field.lower(): value for field, value in details.items()}
        version = [str(info[field]) for field in _VERSION_FIELDS if info.get(field)]
        address = without_secrets(system.unstrip_protocol(name))
        folder = cache / "downloads" / digest(address, info["size"], version)
        target = folder / (names[name].rpartition("/")[2].strip(".") or "data")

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

        with locked(folder, f"downloading {printable(target.name)}"):
            if not version or not target.exists():  # With no version, only the content can tell.
                _retried(copy, name, key, RETRY_SECONDS)
        return target.relative_to(cache)

    total = sum(listed[name].get("size") or 0 for name in chosen)
    with Progress("Downloading", total) as progress:
        pool = ThreadPoolExecutor(4)
        try:
            copies = dict(zip(chosen, pool.map(fetch, chosen), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
    return {
        "files": [(str(copy), name == path, copy.name) for name, copy in copies.items()],
        "left_out": [(names[name], reason) for name, reason in reasons.items() if reason],
    }


def _relative(name: str, root: str) -> str:
    if name.startswith("http"):
        return unquote(name.partition("?")[0].removeprefix(root).lstrip("/"))
    return name.removeprefix(root).lstrip("/")


def _same_content(one: Path, other: Path) -> bool:
    return File.at(one).content_hash() == File.at(other).content_hash()


def _listing(system: Any, path: str) -> tuple[str, dict[str, dict[str, Any]]]:
    """The folder, and each file's details. A web server's index gives none."""
    on_web = path.startswith("http")
    address = path.partition("?")[0] if on_web else path
    if glob.has_magic(address):
        root = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        names = system.glob(path, detail=True)
    elif path.endswith("/") or (info := system.info(path))["type"] == "directory":
        root, names = path, system.find(path, detail=True)
    else:
        return address.rpartition("/")[0], {path: info}
    files = {name: entry for name, entry in names.items() if entry["type"] == "file"}
    if on_web and not files:
        system.info(root)  # A pattern hides a server that is down behind an empty list.
    return root, {name: {} if on_web else entry for name, entry in files.items()}


class _ClosedError(Refused):
    """The server wants credentials, or the signature has expired."""


def _retried(action: Callable[[], T], url: str, key: str, pauses: Sequence[float]) -> T:
    left = iter(pauses)
    while True:
        try:
            return action()
        except Exception as error:
            # fsspec reports every failed HTTP request as a missing file, with the truth as cause.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            cause = cause or error
            status = getattr(cause, "status", None)
            is_missing = isinstance(cause, FileNotFoundError) or status in (404, 410)
            if is_missing or isinstance(cause, PermissionError) or status in (400, 401, 403):
                raise (Refused if is_missing else _ClosedError)(
                    f"{key}: {_shown(url)} is missing or not open to you"
                    f"{f' (HTTP {status})' if status else ''}. Check the address and credentials."
                ) from None
            if (pause := next(left, None)) is None:
                attempts = f" in {len(pauses) + 1} attempts" if pauses else ""
                raise Failed(
                    f"{key}: couldn't download {_shown(url)}{attempts} "
                    f"({type(cause).__name__}: {_shown(str(cause))}). Finished files are kept."
                ) from None
            time.sleep(pause)
