"""The `gpt` model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

from treadle_plugins.models.absolute import AbsolutePositions, check_heads
from treadle_plugins.models.huggingface.names import Names

if TYPE_CHECKING:
    from treadle.nn import Network
    from treadle_plugins.models.gpt.network import GPTShape

_DROPOUTS = ("attn_pdrop", "embd_pdrop", "resid_pdrop")
# An old name for n_positions, a choice of precision, and the settings of a classifier's head.
_WITHOUT_EFFECT = (
    "n_ctx", "reorder_and_upcast_attn", "summary_activation", "summary_first_dropout",
    "summary_proj_to_labels", "summary_type", "summary_use_proj", "is_decoder",
)  # fmt: skip


@dataclass(kw_only=True)
class GPT(AbsolutePositions):
    """The decoder of GPT-2 and GPT-3, with learned positions and a tied head.

    `pretrained` takes GPT-2. The defaults below are for a model from scratch: a pretrained one has
    its own.
    """

    _names: ClassVar[Names] = Names(
        modules={
            "embedding": "transformer.wte",
            "positions": "transformer.wpe",
            "blocks.*.attention_norm": "transformer.h.*.ln_1",
            "blocks.*.qkv": "transformer.h.*.attn.c_attn",
            "blocks.*.out": "transformer.h.*.attn.c_proj",
            "blocks.*.ffn_norm": "transformer.h.*.ln_2",
            "blocks.*.up": "transformer.h.*.mlp.c_fc",
            "blocks.*.down": "transformer.h.*.mlp.c_proj",
            "norm": "transformer.ln_f",
            "head": "lm_head",
        },
        body="transformer",
        transposed=True,
        derived=["*.attn.bias", "*.attn.masked_bias"],
    )

    def build(self, vocab_size: int, seq_len: int) -> Network:
        from treadle_plugins.models.gpt.network import GPTNetwork, GPTShape

        if self.pretrained:
            shape = self._read(vocab_size)
        else:
            shape = GPTShape(**self._from_scratch(vocab_size, seq_len))
        check_heads(shape.width, shape.heads)
        return GPTNetwork(shape, seq_len)

    def _read(self, vocab_size: int) -> GPTShape:
        from treadle_plugins.models.gpt.network import GPTShape

        config = self._reader("gpt")
        width = config.size("n_embd", 768)
        shape = GPTShape(
            vocab_size=vocab_size,
            layers=config.size("n_layer", 12),
            width=width,
            heads=config.size("n_head", 12),
            ffn=config.size("n_inner", 4 * width),
            positions=config.size("n_positions", 1024),
            tied=config.flag("tie_word_embeddings", True),
            norm_eps=config.number("layer_norm_epsilon", 1e-5),
            dropout=config.dropout(_DROPOUTS, 0.1, self.dropout),
        )
        config.choice("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        config.choice("scale_attn_weights", True)
        config.choice("scale_attn_by_inverse_layer_idx", False)
        self._finish_reading(config, shape, _WITHOUT_EFFECT)
        return shape

    def _config(self, network: Network) -> dict[str, Any]:
        shape = cast("GPTShape", network.shape)
        return {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "n_layer": shape.layers,
            "n_embd": shape.width,
            "n_head": shape.heads,
            "n_inner": shape.ffn,
            "n_positions": shape.positions,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": shape.norm_eps,
            "tie_word_embeddings": shape.tied,
            **dict.fromkeys(_DROPOUTS, shape.dropout),
        }
