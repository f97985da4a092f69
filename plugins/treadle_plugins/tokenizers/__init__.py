"""The built-in tokenizers."""

from treadle_plugins.tokenizers.bpe import BPE
from treadle_plugins.tokenizers.bytes import Bytes
from treadle_plugins.tokenizers.extended import Extended
from treadle_plugins.tokenizers.hf import HF
from treadle_plugins.tokenizers.wordpiece import WordPiece

__all__ = ["BPE", "HF", "Bytes", "Extended", "WordPiece"]
