"""Runs each page's `bash` blocks in one shell, in an empty folder that holds `corpus/`.

A block with `title="NAME"` is written to that file first. Commands that can't run here go in
`console` blocks, whose keys and flags test_names.py checks.
"""

import json
import shlex
from pathlib import Path

import pytest

from manual import PAGES, ROOT, blocks
from treadle.config.resolved import Config
from treadle.testing import sample_documents
from warm_shell import shell

RUNNABLE = [page for page in PAGES if any(b.language == "bash" or b.title for b in blocks(page))]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_commands_and_recipes_work_as_typed(page, tmp_path, monkeypatch):
    folder, rows = tmp_path / "page", [json.dumps({"text": text}) for text in sample_documents()]
    (folder / "corpus").mkdir(parents=True)
    for index in range(2):
        (folder / f"corpus/part-{index}.jsonl").write_text("\n".join(rows[index::2]) + "\n")
    script = ["unset TREADLE_RUNS", "set -v"]
    for block in blocks(page):
        script.append(f"# {page.relative_to(ROOT)}, line {block.line}")
        if block.title:
            file = shlex.quote(str(folder / block.title))
            script.append(f'mkdir -p "$(dirname {file})"; cat > {file} <<"END OF BLOCK"')
            script.append(f"{block.text}END OF BLOCK")
        elif block.language == "bash":
            script.append(block.text)
    shorten = str(Path(__file__).with_name("shorten.py"))
    shell().must("\n".join(script), folder, tmp_path / "site", SHORTEN=shorten)

    monkeypatch.chdir(folder)
    for block in blocks(page):
        if block.title and "\nrecipe = " in block.text and "/src/" not in block.title:
            Config.resolve(block.title)
