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
    from treadle_plugins.models.llama.network import LlamaShape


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
    """The longest sequence. The default is `train.seq_len`. A pretrained model's may be raised."""
    rope_base: Annotated[float, Field(gt=1)] | None = None
    """The base of the rotary frequencies. The default is 10,000. A pretrained model's may be
    changed, as is usual when lengthening its context."""
    dropout: Rate | None = None
    """On attention weights. The default is 0."""
    init_std: Annotated[float, Field(gt=0)] = 0.02
    """Of the initial matrices."""

    _names: ClassVar[Names] = hf_config.NAMES

    def build(self, vocab_size: int, seq_len: int) -> Network:
        from treadle_plugins.models.llama.network import LlamaNetwork

        shape = self._read(vocab_size, seq_len) if self.pretrained else self._new(vocab_size)
        network = LlamaNetwork(shape, seq_len)
        if shape.max_positions is None:
            network.shape = dataclasses.replace(shape, max_positions=seq_len)  # For the export.
        return network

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
            max_positions=self.positions,
        )

    def _read(self, vocab_size: int, seq_len: int) -> LlamaShape:
        shape, window = self._stored_shape(vocab_size)
        fixed = ("layers", "width", "heads", "kv_heads", "ffn", "tied")
        self._refuse_contradictions(**{name: getattr(shape, name) for name in fixed})
        if window and seq_len > window:
            raise Refused(
                f"train.seq_len: {seq_len} is longer than the sliding_window of {self.pretrained}, "
                f"which `llama` doesn't implement. Use model=hf, or train.seq_len={window}"
            )
        positions = self.positions or shape.max_positions or seq_len
        return dataclasses.replace(
            shape,
            rope_base=self.rope_base or shape.rope_base,
            max_positions=min(positions, window or positions),
        )

    def _stored_shape(self, vocab_size: int) -> tuple[LlamaShape, int | None]:
        config = self._reader("llama")
        return hf_config.read_shape(config, vocab_size, self.dropout, self.ignore_config)

    def _config(self, network: Network) -> dict[str, Any]:
        shape = cast("LlamaShape", network.shape)
        stored = self._stored_shape(shape.vocab_size)[0] if self._source else shape
        kind = self._source.config["model_type"] if self._source else "llama"
        return hf_config.write_shape(shape, kind, self.positions or stored.max_positions or 0)
