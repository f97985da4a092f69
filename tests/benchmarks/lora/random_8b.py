"""Writes a model of Llama 3.1 8B's shape with random weights: `random_8b.py TOKENIZER FOLDER`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

LAYERS, WIDTH, FFN, KV_WIDTH, VOCABULARY = 32, 4096, 14336, 1024, 128256
CONFIG = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16",
    "num_hidden_layers": LAYERS, "hidden_size": WIDTH, "intermediate_size": FFN,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": VOCABULARY,
    "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
    "bos_token_id": 50256, "eos_token_id": 50256,
    "rope_parameters": {
        "rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
    },
}  # fmt: skip
BLOCK = {
    "input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH), "self_attn.k_proj": (KV_WIDTH, WIDTH),
    "self_attn.v_proj": (KV_WIDTH, WIDTH), "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (FFN, WIDTH), "mlp.up_proj": (FFN, WIDTH), "mlp.down_proj": (WIDTH, FFN),
}  # fmt: skip


def write_part(file, shapes):
    tensors = {}
    for name, shape in shapes.items():
        tensor = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
        tensors[name] = (tensor.normal_(0, 0.02) if len(shape) == 2 else tensor).cpu()
    save_file(tensors, file, {"format": "pt"})
    return dict.fromkeys(shapes, file.name)


def main(tokenizer, folder):
    draft = folder.with_name("draft")
    draft.mkdir()
    parts = [
        {"model.embed_tokens.weight": (VOCABULARY, WIDTH)},
        {"lm_head.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)},
        *({f"model.layers.{i}.{n}.weight": s for n, s in BLOCK.items()} for i in range(LAYERS)),
    ]
    files = [draft / f"model-{index:05d}.safetensors" for index in range(len(parts))]
    with ThreadPoolExecutor(8) as threads:
        places = {k: v for part in threads.map(write_part, files, parts) for k, v in part.items()}
    definition = json.loads(tokenizer.read_text())
    known = definition["model"]["vocab"]
    known |= {f"unused{index}": index for index in range(len(known), VOCABULARY)}
    end = "<|endoftext|>"
    roles = {"bos_token": end, "eos_token": end, "pad_token": f"unused{VOCABULARY - 1}"}
    for name, content in {
        "config.json": CONFIG,
        "model.safetensors.index.json": {"metadata": {}, "weight_map": places},
        "tokenizer.json": definition,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **roles},
    }.items():
        (draft / name).write_text(json.dumps(content))
    draft.rename(folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
