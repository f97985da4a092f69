"""Other libraries' models, each set up in the fastest way that we know.

As they are usually run, they are up to two fifths slower. Under `torch.compile(model)`,
transformers gives attention a dense mask, and torchtitan's defaults are FlexAttention and complex
rotary positions. Here both get cuDNN's attention with no mask.
"""

import dataclasses
from collections import namedtuple

import torch
from torch.nn import functional

Peer = namedtuple("Peer", "model body loss")
"""`body(tokens)` gives the last hidden states, and `loss(tokens, next_tokens)` the mean loss."""


@torch.compile(dynamic=False)
def mean_loss(head, hidden, targets):
    return functional.cross_entropy(head(hidden).flatten(0, -2), targets.flatten())


def keep_stream_in_bf16(embedding):
    """Autocast alone would leave the residual stream in the embedding's fp32."""
    embedding.register_forward_hook(lambda _module, _inputs, output: output.bfloat16())


def gpt(shape):
    """transformers' GPT-2, with each block and the loss compiled apart."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=shape.vocab,
        n_positions=shape.seq_len,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        activation_function="gelu_pytorch_tanh",
        use_cache=False,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), shape.dropout),
    )
    model = GPT2LMHeadModel(config).train()
    keep_stream_in_bf16(model.transformer.drop)
    for block in model.transformer.h:
        block.compile(dynamic=False)

    def body(tokens):
        return model.transformer(input_ids=tokens).last_hidden_state

    return Peer(model, body, lambda tokens, after: mean_loss(model.lm_head, body(tokens), after))


def bert(shape):
    """transformers' BERT, compiled in parts, with masking on the GPU and the head on 15%."""
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        vocab_size=shape.vocab,
        max_position_embeddings=shape.seq_len,
        hidden_size=shape.width,
        intermediate_size=shape.ffn,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        use_cache=False,
        **dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), shape.dropout),
    )
    model, mask_id = BertForMaskedLM(config).train(), 103
    for part in (model.bert.embeddings, model.bert.encoder):
        part.compile(dynamic=False)

    def body(tokens):
        return model.bert(input_ids=tokens).last_hidden_state

    def loss(tokens, _next_tokens):
        draws = torch.rand_like(tokens, dtype=torch.float32)
        chosen = draws.topk(round(0.15 * shape.seq_len), sorted=False).indices
        targets = tokens.gather(1, chosen)
        fate = torch.rand_like(targets, dtype=torch.float32)
        unmasked = torch.where(fate < 0.9, torch.randint_like(targets, shape.vocab), targets)
        hidden = body(tokens.scatter(1, chosen, unmasked.masked_fill(fate < 0.8, mask_id)))
        hidden = hidden.gather(1, chosen.unsqueeze(2).expand(-1, -1, shape.width))
        return mean_loss(model.cls, hidden, targets)

    return Peer(model, body, loss)


class WithLoss(torch.nn.Module):
    """FSDP2 gathers the head's weight only for a call of the outermost module."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, after=None):
        hidden = self.model.model(input_ids=tokens).last_hidden_state
        return hidden if after is None else mean_loss(self.model.lm_head, hidden, after)


def moe(shape):
    """transformers' Qwen3-MoE with grouped matmuls, and each block and the loss compiled apart.

    Its experts ignore autocast, so FSDP2 on one rank gives it bf16 weights.
    """
    import torch.distributed as dist
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    config = Qwen3MoeConfig(
        vocab_size=shape.vocab,
        max_position_embeddings=shape.seq_len,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        num_experts=shape.experts,
        num_experts_per_tok=shape.active,
        moe_intermediate_size=shape.ffn,
        tie_word_embeddings=shape.tied,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm").train()
    if not dist.is_initialized():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    with torch.device("cpu"):
        mesh = dist.init_device_mesh(model.device.type, (1,))
    whole = WithLoss(model)
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    for module in (*model.model.layers, whole):
        fully_shard(
            module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        )
    return Peer(whole, whole, whole)


def llama(shape, chunks, fp8):
    """torchtitan 0.3.0's Llama 3, with its own compiled blocks and its loss in `chunks`."""
    from torch.distributed import fsdp

    if not hasattr(fsdp, "DataParallelMeshDims"):  # Newer than torch 2.11, and unused on one GPU.
        fsdp.DataParallelMeshDims = object
    from torchtitan.components.loss import ChunkedLossWrapper
    from torchtitan.config import CompileConfig
    from torchtitan.distributed import ParallelDims
    from torchtitan.distributed.compile import apply_compile

    model = titan_config(shape).build()
    with torch.no_grad():
        model.init_states()
    assert model.layers["0"].feed_forward.w2.weight.shape == (shape.width, shape.ffn)
    assert (model.lm_head.weight is model.tok_embeddings.weight) == shape.tied
    keep_stream_in_bf16(model.tok_embeddings)
    model.norm.compile()
    if fp8:
        convert_to_fp8(model.layers)
    compiling, one_gpu = CompileConfig(enable=True), ParallelDims(*[1] * 6, world_size=1)
    apply_compile(model, compile_config=compiling, parallel_dims=one_gpu)
    chunked = ChunkedLossWrapper.Config(num_chunks=chunks).build(compile_config=compiling)
    chunked.set_lm_head(model.lm_head)
    model._skip_lm_head = True
    divisor = torch.tensor(shape.step_tokens)
    return Peer(model, model, lambda tokens, after: chunked(model(tokens), after, divisor)[0])


def convert_to_fp8(layers):
    """As in Treadle, an input's gradient takes the tensor cores' fast sums if they are short."""
    from torchao.float8 import Float8GemmConfig, Float8LinearConfig, convert_to_float8_training

    def is_short(layer, _name):
        return layer.out_features <= 4096

    def is_long(layer, _name):
        return layer.out_features > 4096

    fast = Float8LinearConfig(gemm_config_grad_input=Float8GemmConfig(use_fast_accum=True))
    convert_to_float8_training(layers, module_filter_fn=is_short, config=fast)
    convert_to_float8_training(layers, module_filter_fn=is_long)


def titan_config(shape):
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.common.rope import CosSinRoPE
    from torchtitan.models.llama3 import model_registry

    config = model_registry({2048: "1B", 4096: "8B"}[shape.width]).model
    config = dataclasses.replace(config, layers=config.layers[: shape.layers])
    for layer in config.layers:
        attention = layer.attention
        attention.inner_attention = ScaledDotProductAttention.Config()
        attention.rope = CosSinRoPE.Config(
            dim=attention.rope.dim, theta=attention.rope.theta, max_seq_len=shape.seq_len
        )
    return config
