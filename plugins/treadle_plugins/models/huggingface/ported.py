"""A model with a network of our own, whose weights are translated from and to transformers'."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from treadle import Codec, Operational, Refused, Weights
from treadle_plugins.models.huggingface.config_reader import ConfigReader
from treadle_plugins.models.huggingface.exported_config import token_ids, write_configs
from treadle_plugins.models.huggingface.names import Names, matches
from treadle_plugins.models.huggingface.pretrained import Pretrainable
from treadle_plugins.models.huggingface.source import CONFIG, KEY
from treadle_plugins.models.huggingface.tensors import (
    FLOATS,
    StoredTensors,
    write_weights,
)
from treadle_plugins.models.huggingface.tokenizer_files import save_tokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.nn import Network

# No setting of ours changes these, and transformers has several ways to say the same with them.
_AS_STORED = ("activation_function", "head_dim", "hidden_act", "n_inner", "num_key_value_heads")
PORTS = {
    "llama": "llama", "mistral": "llama", "qwen2": "llama", "qwen3": "llama",
    "gemma2": "gemma", "gemma3": "gemma", "gemma3_text": "gemma", "gpt2": "gpt", "bert": "bert",
    "qwen3_moe": "llama_moe", "mixtral": "llama_moe",
}  # fmt: skip


@dataclass(kw_only=True)
class Ported(Pretrainable):
    ignore_config: Operational[tuple[str, ...]] = ()
    """Keys of the pretrained config.json that are unknown here, but you know to be harmless."""

    _names: ClassVar[Names]

    @abstractmethod
    def _config(self, network: Network) -> dict[str, Any]:
        """The settings of config.json that describe `network`."""

    def _reader(self, plugin: str) -> ConfigReader:
        assert self._source is not None
        kind = self._source.config.get("model_type")
        if (port := PORTS.get(str(kind), "hf")) != plugin:
            raise Refused(
                f"{KEY}: {self.pretrained} has the model_type {kind!r}, which `{plugin}` doesn't "
                f"cover. Try: model={port} {KEY}={self.pretrained}"
            )
        return ConfigReader(self._source.config, f"the {CONFIG} of {self.pretrained}")

    def prepare(self, codec: Codec) -> str | None:
        if self._source is None:
            return None
        import torch

        from treadle.nn import on_meta

        with on_meta():
            network = self.build(codec.size, 1)
        network.tie()
        stored = self._open(network)
        self._rows(codec)
        for alias, name in network.structure.ties.items():
            (head,), (embedding,) = (self._names.link(network, n).theirs for n in (alias, name))
            if head in stored.shapes and not torch.equal(stored.read(head), stored.read(embedding)):
                raise Refused(
                    f"{KEY}: the {CONFIG} of {self.pretrained} ties {head} to {embedding}, but "
                    "they differ. Set tie_word_embeddings to false there."
                )
        for copy, name in self._names.copies.items():
            if copy in stored.shapes and not torch.equal(stored.read(copy), stored.read(name)):
                self._source.refuse_new_run(
                    f"{copy} and {name} are one tensor in this model, but differ in "
                    f"{self.pretrained}. Remove the one that is not meant."
                )
        if self._names.optional and not any(
            matches(n, self._names.optional) for n in stored.shapes
        ):
            logging.getLogger("treadle").warning(
                f"{KEY}: {self.pretrained} has no language-model head, so that starts at random."
            )
        return self._source.fingerprint()

    def starting_weights(self, network: Network, codec: Codec) -> Weights | None:
        if self._source is None:
            return None
        stored, rows, links = self._open(network), self._rows(codec), self._names.links(network)

        def read(name: str) -> Tensor | None:
            link = links[name]
            if link.theirs[0] not in stored.shapes:
                return None
            tensor = link.join([stored.read(part) for part in link.theirs])
            return rows.apply(tensor, len(network.get_parameter(name))) if link.by_token else tensor

        return read

    def published_names(self, network: Network, layer: str) -> tuple[str, ...]:
        theirs = self._names.link(network, f"{layer}.weight").theirs
        return tuple(name.removesuffix(".weight") for name in theirs)

    def export(self, network: Network, weights: Weights, codec: Codec, folder: Path) -> None:
        types = []

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for name, link in self._names.links(network).items():
                tensor = weights(name)
                assert tensor is not None, name
                types.append(tensor.dtype)
                yield from link.split(tensor[: codec.size] if link.by_token else tensor).items()
            yield from ((name, tensor.to(types[0])) for name, tensor in self._carried().items())

        write_weights(folder, tensors())
        dtype = str(types[0]).removeprefix("torch.")
        stored = self._source.config if self._source else {}
        config = stored | self._config(network) | token_ids(stored, self._source, codec)
        config |= {key: stored[key] for key in _AS_STORED if key in stored}
        config |= {"vocab_size": codec.size, "dtype": dtype, "torch_dtype": dtype}
        write_configs(folder, config, self._source, codec, network.structure.causal)
        save_tokenizer(codec, folder, config, network.structure.causal)

    def _carried_names(self) -> tuple[Sequence[str], Callable[[str], str]]:
        return self._names.carried, self._names.current

    def _open(self, network: Network) -> StoredTensors:
        """The stored tensors, once they are known to be just those that `network` needs."""
        assert self._source is not None
        names, where = self._names, f"{KEY}: the weights of {self.pretrained}"
        stored = self._open_tensors(names.current)
        wanted: dict[str, tuple[int, ...]] = {}
        tensors = network.named_tensors()
        for name, link in names.links(network).items():
            ours = tensors[name].detach()
            if link.by_token:
                ours = ours.new_empty(self._stored_rows(), *ours.shape[1:])
            wanted |= {part: tuple(tensor.shape) for part, tensor in link.split(ours).items()}
        if not any(matches(name, names.optional) for name in stored.shapes):
            wanted = {n: shape for n, shape in wanted.items() if not matches(n, names.optional)}
        for name, shape in wanted.items():
            if name not in stored.shapes:
                raise Refused(f"{where} lack {name}, which its {CONFIG} calls for.")
            if stored.types[name] not in FLOATS:
                raise Refused(f"{where} are quantised: {name} is {stored.types[name]}.")
            if stored.shapes[name] != shape:
                found = stored.shapes[name]
                raise Refused(f"{where} have {name} as {found}, but its {CONFIG} implies {shape}.")
        aliases = [names.link(network, alias).theirs[0] for alias in network.structure.ties]
        spare = (*aliases, *names.derived, *names.copies, *names.carried)
        if unused := [n for n in stored.shapes if n not in wanted and not matches(n, spare)]:
            raise Refused(
                f"{where} include {unused[0]} ({len(unused)} such in all), for which the model "
                f"that its {CONFIG} describes has no place. Try model=hf."
            )
        return stored
