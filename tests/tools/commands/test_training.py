"""`treadle train` as a real process."""

import json
import os
import pty
import subprocess

import pytest

import tiny


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["quickstrat"], "Did you mean 'quickstart'?"),
        (["missing.py"], "No recipe file missing.py"),
        (["quickstart", "train.stpes=5"], "Did you mean 'steps'?"),
        (["gpt3_126m"], "data.paths=corpus.jsonl"),
        (["quickstart", "data.paths=missing.jsonl"], "missing.jsonl"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, arguments, words):
    result = tiny.treadle("train", *arguments, f"run.cache={tmp_path}/cache", cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert words in result.stderr
    assert not any(tmp_path.iterdir())


def test_odd_paths_work_and_a_terminal_gets_a_bar(tmp_path):
    odd = tmp_path / "a b,c=${d} 芯"
    odd.mkdir()
    rows = (json.dumps({"text": f"document number {n}"}) for n in range(100))
    (odd / "x.jsonl").write_text("\n".join(rows))
    arguments = ["data=text", f"data.paths={odd}/x.jsonl", "data.split=60,20,20"]
    arguments += [f"run.root={odd}", f"run.cache={odd}/cache", f"run.name={odd.name}"]
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*tiny.TREADLE, "train", tiny.FILE, *arguments],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
    )
    os.close(terminal)
    shown = b""
    with (
        os.fdopen(screen, "rb", buffering=0) as reader,
        pytest.raises(OSError, match="Input/output"),
    ):
        while chunk := reader.read(4096):
            shown += chunk
    printed = process.communicate()[0].decode()
    assert process.returncode == 0, shown.decode()
    assert all(part in shown.decode() for part in ("━", "10/10", "tokens/s", "left"))
    (folder,) = odd.glob("a b*")
    assert f"The run is in {folder}" in printed
