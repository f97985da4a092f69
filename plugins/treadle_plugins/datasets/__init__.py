"""The built-in datasets."""

from treadle_plugins.datasets.blend import Blend, BlendPhase
from treadle_plugins.datasets.chats.chat import Chat
from treadle_plugins.datasets.chats.pairs import Pairs
from treadle_plugins.datasets.hub import Hub
from treadle_plugins.datasets.megatron import Megatron
from treadle_plugins.datasets.synthetic import Synthetic
from treadle_plugins.datasets.text import Text
from treadle_plugins.datasets.tokens import Tokens

__all__ = ["Blend", "BlendPhase", "Chat", "Hub", "Megatron", "Pairs", "Synthetic", "Text", "Tokens"]
