"""Streams the files in zip and tar archives, within limits on nesting and expansion."""

import stat
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, Self

from treadle import Refused
from treadle.data import Skipped
from treadle_plugins.datasets.files import Selection, printable
from treadle_plugins.datasets.streams import HEAD_BYTES, Read, Source, stream_of

MOST_NESTED = 3
MOST_EXPANSION = 200
FREE_BYTES = 256 * 10**6
"""An archive of any size may expand to this much."""

_BYTES_PER_MEMBER = 512
_LINKS = Skipped("links and devices in archives")


@dataclass
class Allowance:
    """What an archive and those inside it may still expand to."""

    archive: str
    limit: int
    spent: int = 0
    depth: int = 0

    @classmethod
    def of(cls, archive: str, size: int) -> Self:
        return cls(archive, max(FREE_BYTES, MOST_EXPANSION * size))

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self.limit:
            raise Refused(
                f"{printable(self.archive)}: it expands past the limit, which is {MOST_EXPANSION} "
                f"times an archive's size and at least {FREE_BYTES // 10**6} MB. If you trust "
                "it, unpack it and name the folder."
            )

    def metered(self, read: Read) -> Read:
        def counted(size: int) -> bytes:
            block = read(size)
            self.spend(len(block))
            return block

        return counted


def members(
    archive: Source, kind: str, selection: Selection, allowance: Allowance
) -> Iterator[Source | Skipped]:
    """The files of a zip in order of name, and those of a tar as stored. Read each at once."""
    if allowance.depth >= MOST_NESTED:
        raise Refused(
            f"{printable(archive.path)}: archives are nested deeper than the limit of "
            f"{MOST_NESTED}. Unpack the outer one and name the folder."
        )
    allowance.depth += 1
    for name, size, stream in _zipped(archive) if kind == "zip" else _tarred(archive, allowance):
        allowance.spend(_BYTES_PER_MEMBER)
        name = "/".join(part for part in name.split("/") if part not in ("", ".", ".."))
        allowance.spend(size if kind == "tar" else 0)  # A tar is read through, wanted or not.
        if reason := selection.reason_to_leave(name):
            yield Skipped(reason)
        elif stream is None:
            yield _LINKS
        else:
            allowance.spend(size if kind == "zip" else 0)
            yield Source(
                path=f"{archive.path}/{name}",
                name=f"{archive.name}/{name}" if archive.name else "",
                named=False,
                stream=stream_of(stream),
                size=size,
            )
    allowance.depth -= 1


def _zipped(source: Source) -> Iterator[tuple[str, int, Read | None]]:
    with source.seekable() as file:
        try:
            archive = zipfile.ZipFile(file)
        except NotImplementedError as error:
            raise zipfile.BadZipFile(error) from None
        entries = archive.infolist()
        _confirm_all_listed(file, entries)
        for entry in sorted(entries, key=lambda each: each.filename.split("/")):
            if entry.is_dir() and not entry.file_size:
                continue
            if stat.S_ISLNK(entry.external_attr >> 16):
                yield entry.filename, 0, None
                continue
            try:
                stream = archive.open(entry)
            except RuntimeError as error:
                cause = "it needs a password" if entry.flag_bits & 1 else str(error).lower()
                raise Refused(
                    f"{printable(f'{source.path}/{entry.filename}')}: {cause}. Unpack the archive "
                    "with the tool that made it, and name the folder."
                ) from None
            with stream:
                yield entry.filename, entry.file_size, stream.read


def _confirm_all_listed(file: IO[bytes], entries: list[zipfile.ZipInfo]) -> None:
    """`zipfile` ends a damaged directory early without a word. The last record has its length."""
    size = file.seek(0, 2)
    file.seek(max(size - 2**16 - 22, 0))
    tail = file.read()
    listed = int.from_bytes(tail[tail.rfind(b"PK\5\6") + 10 :][:2], "little")
    if listed not in (len(entries) % 2**16, 2**16 - 1):
        raise zipfile.BadZipFile(f"its directory has {len(entries):,} of {listed:,} entries")


def _tarred(source: Source, allowance: Allowance) -> Iterator[tuple[str, int, Read | None]]:
    after_zeros = False

    class Header(tarfile.TarInfo):
        """`tarfile` takes a damaged or missing header for the end. The true end is zeros."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal after_zeros
            allowance.spend(_BYTES_PER_MEMBER)
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if str(error) == "end of file header":
                    after_zeros = True
                elif not (after_zeros and str(error) in ("empty header", "truncated header")):
                    raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None
                raise
            after_zeros = False
            return header

    # Reading on past the zeros finds archives that were joined, and the compressor's checksum.
    with tarfile.open(
        fileobj=source.stream, mode="r|", bufsize=HEAD_BYTES, tarinfo=Header, ignore_zeros=True
    ) as archive:
        while (entry := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            if not entry.isdir():
                stream = archive.extractfile(entry) if entry.isfile() else None
                yield entry.name, entry.size, stream.read if stream else None
