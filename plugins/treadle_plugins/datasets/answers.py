"""Keeps what servers last answered, for nodes that share the cache and have no network."""

import json
import logging
import uuid
from pathlib import Path
from typing import Any


def keep_answer(cache: Path, question: str, answer: Any) -> None:
    path, text = cache / "answers" / f"{question}.json", json.dumps(answer)
    if not path.is_file() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(text)
        draft.replace(path)


def kept_answer(cache: Path, question: str) -> Any:
    """None if the question has never been answered."""
    try:
        return json.loads((cache / "answers" / f"{question}.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def warn_of_kept(problem: str) -> None:
    logging.getLogger("treadle").warning(f"{problem} Going on with the version in the cache.")
