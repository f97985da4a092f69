"""Models."""

from treadle_plugins.models.gpt import GPT
from treadle_plugins.models.llama import Llama

__all__ = ["GPT", "Llama"]
