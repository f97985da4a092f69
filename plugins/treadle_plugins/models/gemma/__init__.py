"""The `gemma` model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, cast

from pydantic import Field

from treadle import Finding, Plan, Refused
from treadle_plugins.models.gemma import hf_config, multimodal
from treadle_plugins.models.huggingface.names import Names
from treadle_plugins.models.huggingface.pretrained import Size
from treadle_plugins.models.huggingface.source import KEY, Source
from treadle_plugins.models.llama import Llama

if TYPE_CHECKING:
    from treadle.nn import Network
    from treadle_plugins.models.gemma.network import GemmaNetwork, GemmaShape
    from treadle_plugins.models.llama.network import LlamaShape


@dataclass(kw_only=True)
class Gemma(Llama):
    """Like `llama`, but with GeGLU, a norm after each layer too, and windows in some blocks.

    `pretrained` takes the text models of Gemma 2 and 3. The defaults below are for a model from
    scratch: a pretrained one has its own.
    """

    version: Literal[2, 3] | None = None
    """Gemma 2 caps its attention scores and logits, and has a window in every other block. Gemma 3,
    the default, has QK norm instead, and a window in five blocks of six."""
    rope_base: Annotated[float, Field(gt=1)] | None = None
    """The base of the rotary frequencies. The default is 10,000 for Gemma 2, and 1,000,000 for
    Gemma 3, where this and `yarn` apply only to the blocks without a window."""
    qk_norm: bool | None = None
    """Whether each head's queries and keys are normalised. It follows from `version`."""
    window: Size | None = None
    """In blocks with a window, a token attends to this many, itself included. The default is 4,096
    for Gemma 2 and 1,024 for Gemma 3."""

    _names: ClassVar[Names] = hf_config.NAMES
    _source_class: ClassVar[type[Source]] = multimodal.TextSource

    @property
    def _has_vision(self) -> bool:
        return isinstance(self._source, multimodal.TextSource) and self._source.has_vision

    def check(self, plan: Plan) -> Iterator[Finding]:
        yield from super().check(plan)
        if self._has_vision:
            message = "only its text model is trained and exported, without the vision encoder."
            yield Finding("note", KEY, message)

    def published_names(self, network: Network, layer: str) -> tuple[str, ...]:
        names = super().published_names(network, layer)
        return tuple(map(multimodal.name_in_whole, names)) if self._has_vision else names

    def _network(self, shape: LlamaShape, seq_len: int) -> GemmaNetwork:
        from treadle_plugins.models.gemma.network import GemmaNetwork

        return GemmaNetwork(cast("GemmaShape", shape), seq_len)

    def _new(self, vocab_size: int) -> GemmaShape:
        from treadle_plugins.models.gemma.network import GemmaShape

        number, sizes = self.version or 3, super()._new(vocab_size)
        version = hf_config.VERSIONS[number]
        if self.qk_norm not in (None, version.qk_norm):
            raise Refused(
                "model.qk_norm: Gemma 3 has it, and Gemma 2 doesn't. "
                f"Try: model.qk_norm=null model.version={3 if self.qk_norm else 2}"
            )
        settings: dict[str, Any] = vars(sizes) | {
            "rope_base": self.rope_base or version.rope_base,
            "norm_eps": hf_config.NORM_EPS,
            "qk_norm": version.qk_norm,
            "window": version.new_window,
            "full_layers": hf_config.every(version.period, sizes.layers),
        }
        return GemmaShape(
            **settings,
            version=number,
            score_divisor=sizes.head_width,
            local_rope=(hf_config.LOCAL_ROPE_BASE, None) if number == 3 else None,
            attention_cap=version.attention_cap,
            logit_cap=version.logit_cap,
        )

    def _stored_shape(self, vocab_size: int) -> GemmaShape:
        config = self._reader("gemma")
        shape = hf_config.read_shape(config, vocab_size, self.dropout, self.ignore_config)
        self._refuse_contradictions(version=shape.version)
        return shape

    def _config(self, network: Network) -> dict[str, Any]:
        return hf_config.write_shape(cast("GemmaShape", network.shape))
