"""The peak memory of `treadle merge` on three models with the shapes of Llama 3.1 8B.

    python tests/benchmarks/merge_memory.py SCRATCH_FOLDER

The inputs are sparse files of zeros in bf16, which are read as any others. The result takes 16 GB.
All are deleted at the end.
"""

import json
import math
import resource
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from treadle_plugins.tokenizers import Bytes

WIDTH, FFN, KV, LAYERS, VOCABULARY = 4096, 14_336, 1024, 32, 128_256
BLOCK = {
    "self_attn.q_proj": (WIDTH, WIDTH), "self_attn.k_proj": (KV, WIDTH),
    "self_attn.v_proj": (KV, WIDTH), "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (FFN, WIDTH), "mlp.up_proj": (FFN, WIDTH), "mlp.down_proj": (WIDTH, FFN),
    "input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,),
}  # fmt: skip
SHAPES = {
    "model.embed_tokens": (VOCABULARY, WIDTH),
    "lm_head": (VOCABULARY, WIDTH),
    "model.norm": (WIDTH,),
    **{f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in BLOCK.items()},
}


def write_model(folder):
    folder.mkdir()
    Bytes().build(()).save(folder)
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "num_attention_heads": 32}
    (folder / "config.json").write_text(json.dumps(config))
    header, end = {}, 0
    for name, shape in SHAPES.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return folder


def main(scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        adapted, chat, base = (write_model(Path(home, name)) for name in ("a", "b", "c"))
        out = Path(home, "merged")
        command = ["merge", adapted, "--add", chat, "--subtract", base, "--out", out]
        subprocess.run([sys.executable, "-m", "treadle", *command], check=True)
        written = (out / "model.safetensors").stat().st_size
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{sum(map(math.prod, SHAPES.values())):,} parameters, {written / 1e9:.1f} GB written")
    print(f"peak resident memory {used.ru_maxrss * 1024 / 1e9:.2f} GB")
    print(f"{used.ru_utime:.0f} s of user CPU time, {used.ru_stime:.0f} s of system time")


if __name__ == "__main__":
    main(*sys.argv[1:])
