"""A transformers model as a `Network`: it gives hidden states, and leaves its head to the loss."""

from __future__ import annotations

import functools
import inspect
import math
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from treadle import Refused
from treadle.nn import Batch, Network, Output, Structure

PREFIX = "model."

_PROBE = (1.0, 1024.0)
_CAPS = ("final_logit_softcapping", "logits_soft_cap")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_POSITIONS_FOR_MASK = re.compile(
    r'mask(_function)?\([^()]*position_ids=position_ids|"position_ids": position_ids'
)
_GLOBAL_GENERATOR = threading.Lock()


class HFNetwork(Network):
    def __init__(self, make: Callable[[], Any], causal: bool, seq_len: int) -> None:
        super().__init__()
        self.model: Any = make()
        self._make = make
        self._logit_scale: float | None = None
        self._hidden: Tensor | None = None
        config, head = self.model.config, self.model.get_output_embeddings()
        embedding = self.model.get_input_embeddings()
        if type(head) is not nn.Linear or not isinstance(embedding, nn.Embedding):
            raise Refused(self._unusual_head())
        head.forward = self._intercept  # type: ignore[method-assign, assignment]
        takes = inspect.signature(self.model.forward).parameters
        self._options = {"use_cache": False} if "use_cache" in takes else {}

        firsts: dict[int, str] = {}
        ties = {}
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if firsts.setdefault(id(parameter), name) != name:
                ties[name] = firsts[id(parameter)]
        self.by_token = {firsts[id(p)] for p in (embedding.weight, *head.parameters())}
        """The tensors that have a row for each token."""
        lists = [(n, m) for n, m in self.named_modules() if isinstance(m, nn.ModuleList)]
        stack, blocks = max(lists, key=lambda found: _count(found[1]), default=("", ()))
        attention = 12 * len(blocks) * embedding.embedding_dim * seq_len
        self.structure = Structure(
            blocks=[f"{stack}.{index}" for index in range(len(blocks))],
            head=next(name for name, module in self.named_modules() if module is head),
            causal=causal,
            ties=ties,
            logit_cap=next(filter(None, (getattr(config, key, None) for key in _CAPS)), None),
            max_positions=self._max_positions(config),
            flops_per_token=6 * (sum(map(_count, blocks)) + head.weight.numel()) + attention,
        )

    @functools.cached_property
    def keeps_documents_apart(self) -> bool:
        """Whether tokens meet only in attention, whose mask ends wherever positions start again.

        transformers makes such a mask if the model's code hands it the positions.
        """
        layers = set(getattr(self.model.config, "layer_types", None) or ())
        is_recurrent = getattr(self.model, "_is_stateful", False)
        if not self.structure.causal or is_recurrent or not layers <= _ATTENTION_LAYERS:
            return False
        code = inspect.getsource(type(self.model.base_model).forward)
        masks = "create_causal_mask" in code or "create_sliding_window_causal_mask" in code
        return masks and _POSITIONS_FOR_MASK.search(code) is not None

    def forward(self, batch: Batch) -> Output:
        options: dict[str, Any] = dict(self._options)
        if batch.segments is not None and self.structure.causal:
            if not self.keeps_documents_apart:
                raise Refused("objective: this `hf` model can't keep a sequence's documents apart.")
            options["position_ids"] = batch.positions
        elif batch.segments is not None:
            options["attention_mask"] = (batch.segments == batch.segments[:, :1]).long()
        probed = self.model(input_ids=batch.tokens, return_dict=True, **options).logits
        hidden, self._hidden = self._hidden, None
        if self._logit_scale is None and hidden is not None and probed.numel() == len(_PROBE):
            small, large = probed.flatten().tolist()
            self._logit_scale = _scale(small, large, self.structure.logit_cap)
        if hidden is None or self._logit_scale is None:
            raise Refused(self._unusual_head())
        return Output(hidden if self._logit_scale == 1 else hidden * self._logit_scale)

    def _intercept(self, hidden: Tensor) -> Tensor:
        """Stands in for the head. What becomes of the probe shows how the model scales logits."""
        self._hidden = hidden
        if self._logit_scale is None:
            return torch.tensor([[_PROBE]], device=hidden.device)
        return hidden.new_zeros(1, 1, 1)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Run transformers' own initialisation on a twin in which only this tensor is real."""
        *path, attribute = name.removeprefix(PREFIX).split(".")
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(generator.initial_seed())
            chain = [self._twin.get_submodule(".".join(path[:n])) for n in range(len(path) + 1)]
            owner, held = chain[-1], getattr(chain[-1], attribute)
            is_parameter = isinstance(held, nn.Parameter)
            setattr(owner, attribute, nn.Parameter(tensor) if is_parameter else tensor)
            if hasattr(owner, "reset_parameters"):
                owner.reset_parameters()
            for depth in range(len(chain), 0, -1):
                model = next(m for m in reversed(chain[:depth]) if hasattr(m, "_init_weights"))
                model._init_weights(chain[depth - 1])
            tensor.copy_(getattr(owner, attribute))
            setattr(owner, attribute, held)

    @functools.cached_property
    def _twin(self) -> Any:
        with torch.device("meta"):
            return self._make()

    def _max_positions(self, config: Any) -> int | None:
        positions = getattr(config, "max_position_embeddings", None)
        if not isinstance(positions, int) or positions < 1:
            return None
        for name, module in self.named_modules():
            # RoBERTa and its kin count positions from just after the padding token's id.
            if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
                return positions - int(module.padding_idx) - 1
        return positions

    def _unusual_head(self) -> str:
        return (
            f"model: the logits of {type(self.model).__name__} don't come from a plain linear "
            "layer, so `hf` can't train it. It needs a model plugin of its own."
        )


def _scale(small: float, large: float, cap: float | None) -> float | None:
    """What the model multiplies its logits by, if that and the cap explain the probe's results."""
    if cap is None:
        return small if abs(large - small * _PROBE[1]) < 1e-4 * abs(large) else None
    capped = [cap * math.tanh(logit / cap) for logit in _PROBE]
    return 1.0 if math.dist((small, large), capped) < 1e-5 * cap else None


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
