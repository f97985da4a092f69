"""Adapters, and the other ways to train only a part of a model."""

from treadle_plugins.adapters.lora import LoRA

__all__ = ["LoRA"]
