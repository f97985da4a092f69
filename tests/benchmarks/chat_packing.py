"""How full the rows of packed chats are, and how preparing grows with the number of chats.

    python tests/benchmarks/chat_packing.py gsm8k-train.jsonl.gz 10000 100000 1000000

The file is the training set of OpenAI's GSM8K. The counts are of made-up one-line chats.
"""

import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np

from treadle import Window, Workspace
from treadle_plugins.datasets import Chat
from treadle_plugins.tokenizers import HF


def cpu_seconds():
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def fill(path, codec, workspace):
    chat = Chat(paths=[path], prompt="question", reply="answer", split=(1, 0))
    prepared = chat.prepare(codec, workspace)
    for seq_len in (512, 1024, 2048, 4096):
        rows = chat.open(prepared, codec, "train", Window(seq_len + 1, 1), 0)
        full = np.array([len(rows[index].tokens) for index in range(len(rows))]) / (seq_len + 1)
        print(
            f"sequence {seq_len}: {len(rows):,} rows, {full.mean():.2%} full on average; "
            f"{(full < 0.98).sum()} are under 98%, and the emptiest has {full.min():.1%}"
        )


def growth(count, codec, workspace):
    path = workspace.cache.with_name("sums.jsonl")
    with path.open("w") as file:
        for number in range(count):
            row = {"prompt": f"Double {number}.", "reply": str(2 * number)}
            file.write(json.dumps(row) + "\n")
    chat, began = Chat(paths=[str(path)]), cpu_seconds()
    prepared = chat.prepare(codec, workspace)
    seconds = cpu_seconds() - began
    chat.open(prepared, codec, "train", Window(2049, 1), 0)
    print(
        f"{count:,} chats: {seconds:.1f} CPU-seconds to prepare ({seconds / count * 1e6:.0f} µs "
        f"each), and {cpu_seconds() - began - seconds:.2f} to pack"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(cache=Path(folder, "cache"), workers=1)
        fill(sys.argv[1], HF(path="HuggingFaceTB/SmolLM2-135M-Instruct").build(()), workspace)
        base = HF(path="HuggingFaceTB/SmolLM2-135M").build(())
        for count in sys.argv[2:]:
            growth(int(count), base, workspace)
