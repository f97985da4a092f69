"""Tiny settings, with which `treadle plugins test` tries this package's plugins."""

import sqlite3
from contextlib import closing
from pathlib import Path

from treadle import conf
from treadle.testing import Trial, sample_documents
from treadle_moe.dataset import SQLite
from treadle_moe.model import MoE
from treadle_moe.recipe import recipe


def trials(folder: Path) -> list[Trial]:
    """`folder` is empty, for any files that the trials need. `average` works with its defaults."""
    path = folder / "corpus.db"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE documents (text TEXT)")
        database.executemany("INSERT INTO documents VALUES (?)", zip(sample_documents()))
    return [
        Trial(conf(MoE)(layers=2, width=32, experts=4)),
        Trial(conf(SQLite)(path=str(path))),
        Trial(recipe, overrides=[f"data.path={path}"]),
    ]
