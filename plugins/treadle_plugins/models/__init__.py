"""Models."""

from treadle_plugins.models.bert import Bert
from treadle_plugins.models.gemma import Gemma
from treadle_plugins.models.gpt import GPT
from treadle_plugins.models.hf import HF
from treadle_plugins.models.llama import Llama
from treadle_plugins.models.llama_moe import LlamaMoE

__all__ = ["GPT", "HF", "Bert", "Gemma", "Llama", "LlamaMoE"]
