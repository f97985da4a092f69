"""Text in files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from treadle import LocalPath
from treadle.data import DocumentDataset


@dataclass(kw_only=True)
class Text(DocumentDataset):
    """Documents from files and folders."""

    paths: tuple[LocalPath, ...] = ()
    """Files and folders."""
    field: str = "text"
    """The field that holds the text."""
    include: tuple[str, ...] = ()
    """Patterns for the names of the files to take from folders, such as `*.py`."""
    exclude: tuple[str, ...] = ()
    """Patterns for the names of files and folders to leave out, such as `site-packages`."""
    skip_bad: bool = False
    """Skip and count what can't be read, instead of stopping."""

    def documents(self) -> Iterator[str]:
        for root in map(Path, self.paths):
            for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
                names = path.relative_to(root).parts
                if not path.is_file() or any(fnmatch(n, p) for n in names for p in self.exclude):
                    continue
                if path.suffix == ".jsonl":
                    with path.open("rb") as file:
                        yield from (json.loads(line)[self.field] for line in file if line.strip())
                elif any(fnmatch(path.name, pattern) for pattern in self.include or ["*"]):
                    yield path.read_text(encoding="utf-8")
