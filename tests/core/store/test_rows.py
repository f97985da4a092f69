import json
import os
import random
import stat
import tracemalloc

import pytest

from treadle import Refused, RunFolder
from treadle.console import show_messages
from treadle.files import write_text
from treadle.store import rows

DAMAGE = [b'{"step": 3, "lo\n', b"\0\0\0\n", b"[1]\n", b'{"loss": 1}\n', b"\xff\n"]


@pytest.mark.parametrize("seed", range(20))
def test_a_rewind_keeps_whole_rows_and_counts_the_others(tmp_path, capsys, seed):
    show_messages()
    chance, folder = random.Random(seed), RunFolder(tmp_path)
    whole = [{"step": n, chance.choice(["loss", "é/loss"]): "loss"} for n in range(10)]
    lines = [json.dumps(row).encode() + b"\n" for row in whole]
    for line in (damage := chance.sample(DAMAGE, chance.randrange(4))):
        lines.insert(chance.randrange(len(lines)), line)
    folder.metrics_file.write_bytes(b"".join(lines) + b"\n")
    assert folder.metrics() == whole
    for name in ("loss", "é/loss"):
        assert list(folder.iter_metrics(name)) == [row for row in whole if name in row]

    rows.rewind(folder.metrics_file, 6)
    assert list(map(json.loads, folder.metrics_file.open())) == whole[:7]
    said = capsys.readouterr().err
    if damage:
        first = min(map(lines.index, damage)) + 1
        assert f"dropped {len(damage)} damaged row(s), the first at line {first}." in said
    else:
        assert said == ""


def test_a_rewind_does_not_hold_the_file_in_memory(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_text((json.dumps({"step": 1, "note": "x" * 1000}) + "\n") * 2000)
    tracemalloc.start()
    rows.rewind(file, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.stat().st_size / 10


def test_a_write_replaces_only_a_regular_file(tmp_path):
    pipe, link, target = tmp_path / "pipe", tmp_path / "link", tmp_path / "target"
    os.mkfifo(pipe)
    (tmp_path / "to-pipe").symlink_to(pipe)
    link.symlink_to(target)
    for path in (pipe, tmp_path / "to-pipe", link, tmp_path):
        with pytest.raises(Refused, match="not a regular file"):
            write_text(path, "new")
    target.write_text("old")
    write_text(link, "new")
    assert link.is_symlink() and target.read_text() == "new"
    assert stat.S_ISFIFO(pipe.lstat().st_mode) and len(list(tmp_path.iterdir())) == 4
