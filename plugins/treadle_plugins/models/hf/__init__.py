"""The `hf` model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from treadle import Codec, Finding, Plan, Refused, Weights, did_you_mean, import_extra
from treadle.data import RecordDataset
from treadle_plugins.models.hf import loading, rope
from treadle_plugins.models.hf.exported import exported_config
from treadle_plugins.models.huggingface.exported_config import token_ids, write_configs
from treadle_plugins.models.huggingface.pretrained import Pretrainable, Rate, Size
from treadle_plugins.models.huggingface.source import CONFIG, KEY, read_json
from treadle_plugins.models.huggingface.tensors import FILE_BYTES
from treadle_plugins.models.huggingface.tokenizer_files import save_tokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.nn import Network
    from treadle_plugins.models.hf.network import HFNetwork

_SIZES = {"layers": "num_hidden_layers", "width": "hidden_size", "heads": "num_attention_heads"}
_UNSUPPORTED = {
    "quantization_config": "quantised weights can't be trained",
    "is_encoder_decoder": "`hf` trains no encoder-decoder",
    "text_config": "`hf` trains no model of several modalities. For Gemma 3, use model=gemma",
    "output_router_logits": "a balancing loss over the batch would depend on the layout",
    "transformers_weights": "the weights must be in model.safetensors or its shards",
}
_CAUSAL_ONLY_WITH: dict[str, dict[str, Any]] = {
    "bert-generation": {"is_decoder": True},
    "xlnet": {"attn_type": "uni"},
}


@dataclass(kw_only=True)
class HF(Pretrainable):
    """Any other causal or masked language model of transformers, run by transformers' own code.

    It works with `single`, `ddp` and `fsdp2`, without tensor or context parallelism. Code that
    comes with a model is never run. It needs the `hf` extra.
    """

    architecture: str = "gpt_neox"
    """Without `pretrained`, the `model_type` to train from scratch."""
    task: Literal["auto", "causal", "masked"] = "auto"
    """Which head to use. `auto` is masked for an encoder, which then needs `objective=mlm`."""
    layers: Size | None = None
    """Blocks. From scratch, the default is 12."""
    width: Size | None = None
    """The size of the hidden states. From scratch, the default is 768."""
    heads: Size | None = None
    """Attention heads. From scratch, the default is one for each 64 of the width."""
    dropout: Rate | None = None
    """Replaces every dropout rate in the config."""
    config: dict[str, Any] = field(default_factory=dict)
    """Other settings of the transformers config, such as `intermediate_size`."""

    def build(self, vocab_size: int, seq_len: int) -> Network:
        from treadle.nn import padded
        from treadle_plugins.models.hf.network import HFNetwork

        config = self._config(padded(vocab_size))
        if not 0 <= (getattr(config, "pad_token_id", None) or 0) < vocab_size:
            config.pad_token_id = None
        return HFNetwork(lambda: self._make(config), not self._is_masked(config), seq_len)

    def check(self, plan: Plan) -> Iterator[Finding]:
        yield from super().check(plan)
        network = cast("HFNetwork", plan.base_network)
        if network.keeps_documents_apart:
            return
        model = type(network.model).__name__
        if getattr(plan.objective, "mask_documents", False):
            key = "objective.mask_documents"
            yield Finding("error", key, f"{model} can't keep documents apart.", f"{key}=false")
        for key, part in plan.components():
            if isinstance(part, RecordDataset):
                message = f"{model} can't keep apart the chats that share a sequence."
                yield Finding("error", key, f"{message} Choose another model.")

    def prepare(self, codec: Codec) -> str | None:
        if self._source is None:
            return None
        self._open_tensors()
        self._rows(codec)
        loading.account(*self._load(), self._source)  # Before any rank starts.
        return self._source.fingerprint()

    def starting_weights(self, network: Network, codec: Codec) -> Weights | None:
        import torch

        from treadle_plugins.models.hf.network import PREFIX

        if self._source is None:
            return None
        (model, _), rows = self._load(), self._rows(codec)
        stored = model.state_dict()

        def read(name: str) -> Tensor | None:
            tensor: Tensor | None = stored.get(name.removeprefix(PREFIX))
            if tensor is None:
                # A table that is computed, not stored. In `model` it has the weights' type, which
                # rounds the scale of Gemma's embeddings.
                like = network.named_tensors()[name]
                dtype = torch.float32 if like.is_floating_point() else like.dtype
                tensor = torch.zeros(like.shape, dtype=dtype)
                tensor.copy_(model.get_buffer(name.removeprefix(PREFIX)))
                network.initialize(name, tensor, torch.Generator())
            elif name in cast("HFNetwork", network).by_token:
                return rows.apply(tensor, len(network.get_parameter(name)))
            return tensor

        return read

    def published_names(self, network: Network, layer: str) -> tuple[str, ...]:
        from treadle_plugins.models.hf.network import PREFIX

        return (layer.removeprefix(PREFIX),)

    def export(self, network: Network, weights: Weights, codec: Codec, folder: Path) -> None:
        import torch

        from treadle_plugins.models.hf.network import PREFIX

        config = self._config(codec.size)
        stored = self._source.config if self._source else {}
        ids = token_ids(stored, self._source, codec)
        if getattr(config, "pad_token_id", None) in range(codec.size):
            ids.pop("pad_token_id", None)  # Some models count their positions from it.
        elif (getattr(config, "pad_token_id", None) or 0) >= codec.size:
            ids["pad_token_id"] = None  # As in `build`.
        config.update(ids)
        with torch.device("meta"):
            model = self._make(config)
        by_token, tensors = cast("HFNetwork", network).by_token, {}
        wanted = model.state_dict(keep_vars=True)
        for name in network.named_tensors():
            if name.removeprefix(PREFIX) in wanted:
                tensor = weights(name)
                assert tensor is not None, name
                rows = tensor[: codec.size].clone() if name in by_token else tensor
                tensors[id(wanted[name.removeprefix(PREFIX)])] = rows
        state = {name: tensors[id(like)] for name, like in wanted.items()}
        model.load_state_dict(state, assign=True)
        model.tie_weights()
        carried = {name: tensor.to(model.dtype) for name, tensor in self._carried().items()}
        state = carried | model.state_dict()
        model.save_pretrained(folder, state_dict=state, max_shard_size=FILE_BYTES)
        settings = exported_config(read_json(folder / CONFIG), stored, config)
        write_configs(folder, settings, self._source, codec, network.structure.causal)
        save_tokenizer(codec, folder, settings, network.structure.causal)

    def _carried_names(self) -> tuple[Sequence[str], Callable[[str], str]]:
        return loading.CARRIED, str

    def _config(self, vocab_size: int) -> Any:
        transformers = import_extra("transformers", "hf", "model: hf")
        stored = self._source.config if self._source else {}
        key = KEY if self._source else "model.architecture"
        kind = str(stored.get("model_type")) if self._source else self.architecture
        if kind not in transformers.CONFIG_MAPPING:
            raise Refused(
                f"{key}: transformers {transformers.__version__} has no model_type '{kind}', and "
                "code that comes with a model is never run. Check the name, or upgrade it."
            )
        config_class = transformers.CONFIG_MAPPING[kind]
        try:
            defaults = config_class()
        except Exception as error:  # As for a model that is made of several others.
            raise Refused(f"{key}: `hf` can't configure a {kind}: {error}") from None
        for name in self.config:
            is_rope = name == "rope_theta" and hasattr(defaults, "rope_parameters")
            if not (hasattr(defaults, name) or name in stored or is_rope):
                hint = did_you_mean(name, defaults.to_dict())
                raise Refused(f"model.config.{name}: {kind} has no such setting. {hint}")
        settings = copy.deepcopy(
            rope.overridden(stored or self._from_scratch(defaults), self.config)
        )
        try:
            config = config_class.from_dict(settings | {"vocab_size": vocab_size})
        except Exception as error:
            raise Refused(f"{key}: transformers refuses the config: {error}") from None
        if stored:
            self._refuse_contradictions(**{n: getattr(config, k, None) for n, k in _SIZES.items()})
        for name, value in config.to_dict().items():
            is_rate = ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float)
            if is_rate and self.dropout is not None:
                setattr(config, name, self.dropout)
            if value and name in _UNSUPPORTED:
                raise Refused(f"{key}: the config sets {name}, but {_UNSUPPORTED[name]}.")
        return config

    def _from_scratch(self, defaults: Any) -> dict[str, Any]:
        width = self.width or 768
        heads = self.heads or max(1, width // 64)
        if width % heads:
            raise Refused(f"model.heads: {heads} heads don't divide the width of {width}.")
        sizes = {
            "num_hidden_layers": self.layers or 12,
            "hidden_size": width,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": width // heads,
            "intermediate_size": 4 * width,
        }
        own = {defaults.attribute_map.get(name, name): size for name, size in sizes.items()}
        settings: dict[str, Any] = {n: size for n, size in own.items() if n in vars(defaults)}
        return settings | {"bos_token_id": None, "eos_token_id": None}

    def _is_masked(self, config: Any) -> bool:
        return _is_encoder(config) if self.task == "auto" else self.task == "masked"

    def _class(self, config: Any) -> Any:
        import transformers

        if self._is_masked(config):
            task, classes = "masked", transformers.MODEL_FOR_MASKED_LM_MAPPING
        else:
            task, classes = "causal", transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if _is_encoder(config):
                raise Refused(
                    f"model.task: {config.model_type} is an encoder, and would see the next token. "
                    "Try: model.task=masked objective=mlm"
                )
            self._refuse_looking_ahead(config)
        if type(config) not in classes:
            raise Refused(f"model.task: transformers has no {task} LM for {config.model_type}.")
        return classes[type(config)]

    def _refuse_looking_ahead(self, config: Any) -> None:
        """Refuse a config with which a class for causal models attends in both directions."""
        causal: dict[str, Any] = {"use_bidirectional_attention": False, "is_causal": True}
        causal |= _CAUSAL_ONLY_WITH.get(config.model_type, {})
        for name, needed in causal.items():
            if (value := getattr(config, name, None)) is not None and value != needed:
                raise Refused(
                    f"model.config.{name}: with {value!r}, {config.model_type} would see the next "
                    f"token. Try: +model.config.{name}={str(needed).lower()}"
                )

    def _make(self, config: Any) -> Any:
        import torch

        model_class = self._class(config)
        options: dict[str, Any] = {"dtype": torch.float32}
        if getattr(config, "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # transformers' default leaves the cap out.
        try:
            return model_class._from_config(copy.deepcopy(config), **options)
        except (ValueError, AssertionError, TypeError) as error:
            raise Refused(
                f"model: transformers can't build {model_class.__name__}: {error}"
            ) from None

    def _load(self) -> tuple[Any, list[str]]:
        assert self._source is not None
        config = self._config(self._stored_rows())
        return loading.load(self._class(config), config, self._source)


def _is_encoder(config: Any) -> bool:
    import transformers

    has_masked_head = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return has_masked_head and not getattr(config, "is_decoder", False)
