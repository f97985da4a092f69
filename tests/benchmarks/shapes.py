"""The models that Treadle and its peers are timed on."""

from collections import namedtuple

Shape = namedtuple(
    "Shape",
    "family layers width heads kv_heads ffn vocab tied seq_len step_tokens interval dropout "
    "experts active",
    defaults=[0.0, 0, 0],
)
"""A run is three intervals of `interval` steps: one to warm up, and two that are timed.
With `experts`, `ffn` is the inner size of each."""

_GPT = Shape("gpt", 12, 768, 12, 12, 3072, 50_304, True, 2048, 131_072, 5)
_LLAMA_8B = Shape("llama", 32, 4096, 32, 8, 14_336, 128_256, False, 1024, 32_768, 2)
SHAPES = {
    "gpt3-126m": _GPT,
    "gpt3-126m-dropout": _GPT._replace(dropout=0.1),
    "bert-base": Shape("bert", 12, 768, 12, 12, 3072, 30_522, True, 512, 131_072, 5, 0.1),
    "llama-1b": Shape("llama", 16, 2048, 32, 8, 8192, 128_256, True, 2048, 65_536, 2),
    "llama-8b-8l": Shape("llama", 8, 4096, 32, 8, 14_336, 128_256, False, 8192, 65_536, 2),
    "llama-8b": _LLAMA_8B,
    "llama-8b-long-steps": _LLAMA_8B._replace(step_tokens=122_880, interval=1),
    "moe-6l": Shape(
        "moe", 6, 2048, 16, 16, 1024, 50_304, False, 4096, 131_072, 2, experts=64, active=8
    ),
}
