"""The `bert` model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

from treadle_plugins.models.absolute import AbsolutePositions, check_heads
from treadle_plugins.models.huggingface.names import Names

if TYPE_CHECKING:
    from treadle.nn import Network
    from treadle_plugins.models.bert.network import BertShape

_DROPOUTS = ("attention_probs_dropout_prob", "hidden_dropout_prob")
# Left in configs by Google's converter. transformers reads none of them.
_WITHOUT_EFFECT = (
    "directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers",
    "pooler_size_per_head", "pooler_type",
)  # fmt: skip


@dataclass(kw_only=True)
class Bert(AbsolutePositions):
    """BERT's encoder with its masked-LM head. It goes with the `mlm` objective.

    `pretrained` takes BERT. The defaults below are for a model from scratch: a pretrained one has
    its own.
    """

    _names: ClassVar[Names] = Names(
        modules={
            "embedding": "bert.embeddings.word_embeddings",
            "positions": "bert.embeddings.position_embeddings",
            "token_types": "bert.embeddings.token_type_embeddings",
            "embedding_norm": "bert.embeddings.LayerNorm",
            "blocks.*.qkv": "bert.encoder.layer.*.attention.self.{query,key,value}",
            "blocks.*.out": "bert.encoder.layer.*.attention.output.dense",
            "blocks.*.attention_norm": "bert.encoder.layer.*.attention.output.LayerNorm",
            "blocks.*.up": "bert.encoder.layer.*.intermediate.dense",
            "blocks.*.down": "bert.encoder.layer.*.output.dense",
            "blocks.*.ffn_norm": "bert.encoder.layer.*.output.LayerNorm",
            "transform": "cls.predictions.transform.dense",
            "norm": "cls.predictions.transform.LayerNorm",
            "head.weight": "cls.predictions.decoder.weight",
            "head.bias": "cls.predictions.bias",
        },
        body="bert",
        derived=["*.position_ids"],
        copies={"cls.predictions.decoder.bias": "cls.predictions.bias"},
        carried=["bert.pooler.*", "cls.seq_relationship.*"],
        optional=["cls.predictions.*"],
    )

    def build(self, vocab_size: int, seq_len: int) -> Network:
        from treadle_plugins.models.bert.network import BertNetwork, BertShape

        if self.pretrained:
            shape = self._read(vocab_size)
        else:
            shape = BertShape(**self._from_scratch(vocab_size, seq_len))
        check_heads(shape.width, shape.heads)
        return BertNetwork(shape, seq_len)

    def _read(self, vocab_size: int) -> BertShape:
        from treadle_plugins.models.bert.network import BertShape

        config = self._reader("bert")
        shape = BertShape(
            vocab_size=vocab_size,
            layers=config.size("num_hidden_layers", 12),
            width=config.size("hidden_size", 768),
            heads=config.size("num_attention_heads", 12),
            ffn=config.size("intermediate_size", 3072),
            positions=config.size("max_position_embeddings", 512),
            token_types=config.size("type_vocab_size", 2),
            norm_eps=config.number("layer_norm_eps", 1e-12),
            dropout=config.dropout(_DROPOUTS, 0.1, self.dropout),
        )
        config.choice("hidden_act", "gelu")
        config.choice("position_embedding_type", "absolute")
        config.choice("tie_word_embeddings", True)
        config.choice("is_decoder", False)
        self._finish_reading(config, shape, _WITHOUT_EFFECT)
        return shape

    def _config(self, network: Network) -> dict[str, Any]:
        shape = cast("BertShape", network.shape)
        return {
            "architectures": ["BertForMaskedLM"],
            "model_type": "bert",
            "num_hidden_layers": shape.layers,
            "hidden_size": shape.width,
            "num_attention_heads": shape.heads,
            "intermediate_size": shape.ffn,
            "max_position_embeddings": shape.positions,
            "type_vocab_size": shape.token_types,
            "hidden_act": "gelu",
            "layer_norm_eps": shape.norm_eps,
            **dict.fromkeys(_DROPOUTS, shape.dropout),
        }
