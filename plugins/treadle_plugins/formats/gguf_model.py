"""Writes a Hugging Face folder of the Llama family as one GGUF file, for llama.cpp."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle import Codec, Model, Refused, import_extra
from treadle_plugins.formats.gguf_tokenizer import add_tokenizer
from treadle_plugins.models.huggingface.config_reader import ConfigReader
from treadle_plugins.models.huggingface.pretrained import Pretrainable
from treadle_plugins.models.huggingface.source import Source
from treadle_plugins.models.huggingface.tensors import StoredTensors
from treadle_plugins.models.llama import Llama, hf_config
from treadle_plugins.models.llama.network import LlamaShape
from treadle_plugins.models.llama.rope import LinearScaling, RopeScaling, Yarn
from treadle_plugins.tokenizers.codec import JsonCodec
from treadle_plugins.tokenizers.definition import Definition

FILE = "model.gguf"

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0"}
_Q8_BLOCK = 32


@dataclass(frozen=True)
class _Entry:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def foresee(model: Model, codec: Codec | None) -> None:
    """Refuse now what `convert` would refuse of a model that is still to be trained."""
    gguf = import_extra("gguf", "gguf", "--format gguf")
    if isinstance(model, Pretrainable) and model.pretrained:
        _require_architecture(model.pretrained_config().get("model_type"))
    elif isinstance(model, Pretrainable) and not isinstance(model, Llama):
        _require_architecture(type(model).__name__.lower())
    if isinstance(codec, JsonCodec):
        stops = [] if codec.special.end is None else [codec.special.end]
        add_tokenizer(gguf.GGUFWriter(None, "llama"), codec.definition, codec.size, stops)


def _require_architecture(kind: object) -> None:
    if kind not in _ARCHITECTURES:
        raise Refused(
            f"--format gguf: this is a '{kind}' model, and only these are written: "
            f"{', '.join(_ARCHITECTURES)}. Export it without --format, and try llama.cpp's "
            "convert_hf_to_gguf.py on that folder."
        )


def convert(folder: Path, out: Path, dtype: str, name: str) -> None:
    """Write `out / FILE`. Only one tensor is in memory at a time."""
    gguf = import_extra("gguf", "gguf", "--format gguf")
    source = Source(str(folder), None)
    _require_architecture(kind := str(source.config.get("model_type")))
    rows = source.config["vocab_size"]
    shape, window = hf_config.read_shape(ConfigReader(source.config, name), rows, 0.0, ())
    writer = gguf.GGUFWriter(out / FILE, _ARCHITECTURES[kind])
    writer.add_name(name)
    file_type = "ALL_F32" if dtype == "fp32" else f"MOSTLY_{_TYPES[dtype]}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, shape, window)
    _add_rope_scaling(gguf, writer, shape)
    add_tokenizer(writer, Definition.load(folder), rows, _stop_ids(source))

    entries = list(_entries(gguf, StoredTensors(source.weight_files), shape, _ARCHITECTURES[kind]))
    types = [gguf.GGMLQuantizationType[_stored_type(entry.shape, dtype)] for entry in entries]
    for entry, stored in zip(entries, types, strict=True):
        byte_shape = gguf.quant_shape_to_byte_shape(entry.shape, stored)
        size = math.prod(byte_shape)
        writer.add_tensor_info(entry.name, byte_shape, np.dtype(np.uint8), size, stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry, stored in zip(entries, types, strict=True):
            writer.write_tensor_data(_converted(gguf, entry, stored))
    finally:
        writer.close()


def _stop_ids(source: Source) -> list[int]:
    given = source.generation.get("eos_token_id", source.config.get("eos_token_id"))
    return [] if given is None else [given] if isinstance(given, int) else list(given)


def _add_shape(writer: Any, shape: LlamaShape, window: int | None) -> None:
    assert shape.max_positions is not None
    # llama.cpp's Llama has no sliding window, so it is right only within the first one.
    writer.add_context_length(min(shape.max_positions, window or shape.max_positions))
    writer.add_vocab_size(shape.vocab_size)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_width)
    writer.add_value_length(shape.head_width)
    writer.add_rope_dimension_count(shape.head_width)
    writer.add_rope_freq_base(shape.rope_base)
    writer.add_layer_norm_rms_eps(shape.norm_eps)


def _add_rope_scaling(gguf: Any, writer: Any, shape: LlamaShape) -> None:
    """Llama 3's is a tensor instead."""
    scaling = shape.rope_scaling
    if isinstance(scaling, LinearScaling):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling.factor)
    elif isinstance(scaling, Yarn):
        if scaling != Yarn(factor=scaling.factor, original_length=scaling.original_length):
            raise Refused(
                "--format gguf: YaRN is written only with the defaults of beta_fast, beta_slow, "
                "truncate and attention_factor. Export it without --format."
            )
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(scaling.factor)
        writer.add_rope_scaling_orig_ctx_len(scaling.original_length)


def _entries(
    gguf: Any, tensors: StoredTensors, shape: LlamaShape, architecture: str
) -> Iterator[_Entry]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], shape.layers)
    for stored, size in tensors.shapes.items():
        if (name := names.get_name(stored, try_suffixes=(".weight", ".bias"))) is None:
            raise Refused(f"--format gguf: llama.cpp has no place for the tensor {stored}.")
        read = partial(tensors.read, stored)
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            read = partial(_with_pairs_adjacent, read, shape.head_width)
        yield _Entry(name, size, read)
    if isinstance(shape.rope_scaling, RopeScaling):
        if architecture != "llama":
            raise Refused(f"--format gguf: llama.cpp's {architecture} has no llama3 RoPE scaling.")
        divisors = _frequency_divisors(shape.rope_scaling, shape.rope_base, shape.head_width)
        yield _Entry("rope_freqs.weight", tuple(divisors.shape), lambda: divisors)


def _with_pairs_adjacent(read: Callable[[], Tensor], head_width: int) -> Tensor:
    """RoPE turns pairs of a head's rows: i and i + half here, 2i and 2i + 1 in llama.cpp."""
    weight = read()
    halves = weight.reshape(-1, 2, head_width // 2, *weight.shape[1:])
    return halves.transpose(1, 2).reshape(weight.shape)


def _frequency_divisors(scaling: RopeScaling, base: float, head_width: int) -> Tensor:
    """Llama 3 keeps frequencies that turn often within the original length, and slows the rest.

    kept = clamp((turns - low) / (high - low), 0, 1)
    scaled frequency = frequency × (kept + (1 - kept) / factor)
    """
    frequencies = base ** -(torch.arange(0, head_width, 2, dtype=torch.float64) / head_width)
    turns = frequencies * scaling.original_length / (2 * math.pi)
    kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
    return torch.reciprocal(kept + (1 - kept) / scaling.factor)


def _stored_type(shape: tuple[int, ...], dtype: str) -> str:
    if len(shape) == 1:
        return "F32"
    if dtype == "q8_0" and shape[-1] % _Q8_BLOCK:  # Its rows aren't whole blocks.
        return "F16"
    return _TYPES[dtype]


def _converted(gguf: Any, entry: _Entry, stored: Any) -> NDArray[Any]:
    tensor = entry.read().float()
    if stored.name == "F16" and tensor.abs().max() > torch.finfo(torch.float16).max:
        raise Refused(f"--dtype: {entry.name} has values too large for fp16. Use bf16.")
    converted: NDArray[Any] = gguf.quantize(tensor.numpy(), stored)
    return converted
