"""The settings that GPT and BERT share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from treadle import Refused
from treadle_plugins.models.huggingface.config_reader import ConfigReader
from treadle_plugins.models.huggingface.ported import Ported
from treadle_plugins.models.huggingface.pretrained import Rate, Size


@dataclass(kw_only=True)
class AbsolutePositions(Ported):
    """A transformer with learned positions and heads that divide its width."""

    layers: Size | None = None
    """Blocks. The default is 12."""
    width: Size | None = None
    """The size of the hidden states. The default is 768."""
    heads: Size | None = None
    """Attention heads. The default is one for each 64 of the width."""
    ffn: Size | None = None
    """The feed-forward layers' inner size. The default is four times the width."""
    positions: Size | None = None
    """Learned positions. The default is `train.seq_len`."""
    dropout: Rate | None = None
    """On embeddings, attention weights and what each layer adds. The default is 0."""
    init_std: Annotated[float, Field(gt=0)] = 0.02
    """Of the initial matrices."""

    def _from_scratch(self, vocab_size: int, seq_len: int) -> dict[str, Any]:
        width = self.width or 768
        return {
            "vocab_size": vocab_size,
            "layers": self.layers or 12,
            "width": width,
            "heads": self.heads or max(1, width // 64),
            "ffn": self.ffn or 4 * width,
            "positions": self.positions or seq_len,
            "dropout": self.dropout or 0.0,
            "init_std": self.init_std,
        }

    def _finish_reading(self, config: ConfigReader, shape: object, harmless: Iterable[str]) -> None:
        """Refuse the config's unread keys, and settings that contradict the stored `shape`."""
        for key in harmless:
            config.take(key)
        config.finish(self.ignore_config)
        fixed = ("layers", "width", "heads", "ffn", "positions")
        self._refuse_contradictions(**{name: getattr(shape, name) for name in fixed})


def check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise Refused(f"model.heads: {heads} heads don't divide the width of {width}.")
