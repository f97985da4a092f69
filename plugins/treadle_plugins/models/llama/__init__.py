"""The `llama` model."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

from pydantic import Field

from treadle import Refused
from treadle_plugins.models.huggingface.names import Names
from treadle_plugins.models.huggingface.ported import Ported
from treadle_plugins.models.huggingface.pretrained import Rate, Size
from treadle_plugins.models.llama import hf_config

if TYPE_CHECKING:
    from treadle.nn import Network
    from treadle_plugins.models.llama.network import LlamaNetwork, LlamaShape
    from treadle_plugins.models.llama.rope import Yarn


@dataclass(kw_only=True)
class Llama(Ported):
    """A decoder with RMSNorm, rotary positions, grouped-query attention and SwiGLU.

    `pretrained` takes Llama 2 to 3.2, SmolLM2, Mistral, Qwen 2.5 and Qwen 3. The defaults below are
    for a model from scratch: a pretrained one has its own.
    """

    layers: Size | None = None
    """Blocks. The default is 12."""
    width: Size | None = None
    """The size of the hidden states. The default is 768."""
    heads: Size | None = None
    """Attention heads. The default is one for each 64 of the width."""
    kv_heads: Size | None = None
    """Heads for keys and values. The default is `heads`."""
    ffn: Size | None = None
    """The feed-forward layers' inner size. The default is 8/3 of the width, rounded up."""
    tied: bool | None = None
    """Whether the head is the embedding. The default is true."""
    positions: Size | None = None
    """The longest sequence. The default is `train.seq_len`, or as far as `yarn` reaches. A
    pretrained model's may be raised."""
    rope_base: Annotated[float, Field(gt=1)] | None = None
    """The base of the rotary frequencies. The default is 10,000. A pretrained model's may be
    changed, as is usual when lengthening its context."""
    dropout: Rate | None = None
    """On attention weights. The default is 0."""
    init_std: Annotated[float, Field(gt=0)] = 0.02
    """Of the initial matrices."""
    qk_norm: bool | None = None
    """Whether each head's queries and keys are normalised, which steadies training at high learning
    rates. The default is false. With it, a model is exported as Qwen 3."""
    window: Size | None = None
    """A token attends to this many, itself included. The default is all before it. With a window, a
    Llama is exported as Mistral."""
    yarn: Annotated[float, Field(gt=1, allow_inf_nan=False)] | None = None
    """Stretch the rotary positions by this factor with YaRN, to lengthen the context."""
    original_positions: Size | None = None
    """For `yarn`, the length that the model was trained at. The default is a pretrained model's."""

    _names: ClassVar[Names] = hf_config.NAMES

    def build(self, vocab_size: int, seq_len: int) -> Network:
        shape = self._read(vocab_size) if self.pretrained else self._new(vocab_size)
        shape = self._with_context(shape)
        network = self._network(shape, seq_len)
        if shape.max_positions is None:
            network.shape = dataclasses.replace(shape, max_positions=seq_len)  # For the export.
        return network

    def _network(self, shape: LlamaShape, seq_len: int) -> LlamaNetwork:
        from treadle_plugins.models.llama.network import LlamaNetwork

        return LlamaNetwork(shape, seq_len)

    def _new(self, vocab_size: int) -> LlamaShape:
        from treadle_plugins.models.llama.network import LlamaShape

        width = self.width or 768
        heads = self.heads or max(1, width // 64)
        kv_heads = self.kv_heads or heads
        if width % (2 * heads):
            raise Refused(f"model.heads: {heads} heads don't divide {width} into even parts.")
        if heads % kv_heads:
            raise Refused(f"model.kv_heads: {kv_heads} doesn't divide the {heads} heads.")
        unit = 256 if width >= 512 else 32
        return LlamaShape(
            vocab_size=vocab_size,
            layers=self.layers or 12,
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            head_width=width // heads,
            ffn=self.ffn or -(-8 * width // (3 * unit)) * unit,
            tied=self.tied is not False,
            rope_base=self.rope_base or 10_000.0,
            dropout=self.dropout or 0.0,
            init_std=self.init_std,
            qk_norm=bool(self.qk_norm),
        )

    def _read(self, vocab_size: int) -> LlamaShape:
        shape = self._stored_shape(vocab_size)
        fixed = ("layers", "width", "heads", "kv_heads", "ffn", "tied", "qk_norm")
        self._refuse_contradictions(**{name: getattr(shape, name) for name in fixed})
        return shape

    def _stored_shape(self, vocab_size: int) -> LlamaShape:
        config = self._reader("llama")
        return hf_config.read_shape(config, vocab_size, self.dropout, self.ignore_config)[0]

    def _with_context(self, shape: LlamaShape) -> LlamaShape:
        """With the settings that may differ from a pretrained model's, as they change no weight."""
        if self.yarn:
            yarn = self._yarn_for(shape, self.yarn)
            reach = int(yarn.factor * yarn.original_length)
            shape = dataclasses.replace(shape, rope_scaling=yarn, max_positions=reach)
        elif self.original_positions:
            raise Refused(
                "model.original_positions: it has no effect without model.yarn. "
                "Try: model.original_positions=null"
            )
        return dataclasses.replace(
            shape,
            rope_base=self.rope_base or shape.rope_base,
            max_positions=self.positions or shape.max_positions,
            window=self.window or shape.window,
        )

    def _yarn_for(self, shape: LlamaShape, factor: float) -> Yarn:
        from treadle_plugins.models.llama.rope import Yarn

        stored = shape.rope_scaling
        if isinstance(stored, Yarn):
            length = self.original_positions or stored.original_length
            return dataclasses.replace(stored, factor=factor, original_length=length)
        if stored is not None:
            raise Refused(
                f"model.yarn: {self.pretrained} already stretches its positions in another way. To "
                "go further, raise model.positions and model.rope_base. Try: model.yarn=null"
            )
        if (original := self.original_positions or shape.max_positions) is None:
            raise Refused(
                "model.yarn: it needs the length that the model was trained at. Give that run's "
                "train.seq_len as model.original_positions."
            )
        return Yarn(factor=factor, original_length=original)

    def _config(self, network: Network) -> dict[str, Any]:
        shape = cast("LlamaShape", network.shape)
        assert shape.max_positions is not None
        return hf_config.write_shape(shape, self._model_type(shape), shape.max_positions)

    def _model_type(self, shape: LlamaShape) -> str:
        """That of the source, or else the plainest that can say what `shape` has."""
        kind: str = self._source.config["model_type"] if self._source else "llama"
        if kind != "llama":
            return kind
        if shape.qk_norm:
            return "qwen3"
        return "mistral" if shape.window else "llama"
