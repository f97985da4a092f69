"""Small random transformers models on disk, and ways to open them in Treadle."""

import json

import torch
import transformers

from treadle.nn import Batch
from treadle_plugins.tokenizers import Bytes

CODEC = Bytes().build(())
GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"

_SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
_DECODER = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
FAMILIES = {
    "llama": {**_DECODER, "rope_parameters": {**LLAMA3_ROPE, "rope_theta": 500.0}},
    "mistral": {**_DECODER, "sliding_window": 128, "head_dim": 16},
    "qwen2": {**_DECODER, "tie_word_embeddings": True, "rope_theta": 1e6},
    "qwen3": {**_DECODER, "head_dim": 16},
    "gpt2": {**_SIZES, "n_positions": 128, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "bert": {**_SIZES, "intermediate_size": 48},
    "gpt_neox": {**_SIZES, "intermediate_size": 48},
    "granite": {**_DECODER, "logits_scaling": 4.0, "tie_word_embeddings": True},
    "mixtral": {**_DECODER, "num_local_experts": 2},
    "roberta": {**_SIZES, "intermediate_size": 48, "max_position_embeddings": 400},
}


def auto_class(kind):
    masked = kind in ("bert", "roberta")
    return transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM


def save(kind, folder, codec=CODEC, shard="1GB", tokenizer=True, **changes):
    """Its weights are large, since tiny ones would hide a wrong convention."""
    ids = {"bos_token_id": None, "eos_token_id": codec.special.end}
    settings = {"vocab_size": codec.size, **ids, **FAMILIES[kind], **changes}
    if kind in ("bert", "roberta"):
        settings |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        settings |= {"pad_token_id": codec.special.pad}
    torch.manual_seed(0)
    model = auto_class(kind).from_config(transformers.AutoConfig.for_model(kind, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_gain), 0.25)
    model.save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        codec.save(folder)
    return model.eval()


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def load(model, codec=CODEC, seq_len=128):
    """The network of a model component, with its starting weights."""
    with torch.device("meta"):
        network = model.build(codec.size, seq_len)
    network.tie()
    read = model.starting_weights(network, codec)
    tensors = {name: read(name) for name in network.named_tensors()}
    network.to_empty(device="cpu").tie()
    with torch.no_grad():
        for name, tensor in network.named_tensors().items():
            tensor.copy_(tensors[name])
    return network.eval()


@torch.no_grad()
def logits(network, batch, size):
    batch = batch if isinstance(batch, Batch) else Batch.of_tokens(batch)
    head = network.head_layer
    hidden = network.before_head(network(batch).hidden)
    return torch.nn.functional.linear(hidden, head.weight, head.bias)[..., :size]


def export(model, network, codec, folder):
    folder.mkdir()
    tensors = {name: tensor.detach() for name, tensor in network.named_tensors().items()}
    model.export(network, tensors.get, codec, folder)
    return folder


def stored_tensors(folder):
    from safetensors.torch import load_file

    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}
