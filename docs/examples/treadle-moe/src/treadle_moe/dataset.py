"""Documents from a SQLite database."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from treadle import Finding, LocalPath, Plan, Refused
from treadle.data import DocumentDataset


@dataclass(kw_only=True)
class SQLite(DocumentDataset):
    """One document for each row of a query."""

    api_version = 1

    path: LocalPath = "corpus.db"
    """The database, which is opened read-only."""
    query: str = "SELECT text FROM documents ORDER BY rowid"
    """Its first column is the text. Order the rows, so that they come alike each time."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        if not Path(self.path).is_file():
            yield Finding("error", "data.path", f"there is no database {self.path}.")

    def documents(self) -> Iterator[str]:
        address = f"{Path(self.path).absolute().as_uri()}?mode=ro"
        try:
            with closing(sqlite3.connect(address, uri=True)) as database:
                for number, (text, *_) in enumerate(database.execute(self.query), 1):
                    if not isinstance(text, str | None):
                        raise Refused(f"data.query: row {number} holds {text!r:.40}, not text.")
                    yield text or ""
        except sqlite3.Error as error:
            raise Refused(f"data.query: {self.query!r} failed on {self.path}: {error}") from None
