"""Rotary positions in a config.json, in the spellings of transformers 4 and 5."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from treadle_plugins.models.huggingface.config_reader import ConfigReader

if TYPE_CHECKING:
    from treadle_plugins.models.llama.rope import Scaling, Yarn

_ORIGINAL = "original_max_position_embeddings"


def read(
    config: ConfigReader, base: float, positions: int, ignored: Collection[str]
) -> tuple[float, Scaling | None]:
    """The base, whose default is `base`, and the scaling."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    base = new.number("rope_theta", config.number("rope_theta", base))
    config.choice("partial_rotary_factor", 1)
    return read_section(old if config.take("rope_scaling") else new, base, positions, ignored)


def read_section(
    rope: ConfigReader, base: float, positions: int, ignored: Collection[str]
) -> tuple[float, Scaling | None]:
    from treadle_plugins.models.llama.rope import LinearScaling, RopeScaling

    base = rope.number("rope_theta", base)
    rope.choice("partial_rotary_factor", 1)
    implemented = ("default", "linear", "llama3", "yarn")
    kinds = [rope.choice(key, *implemented) for key in ("rope_type", "type")]
    scaling: Scaling | None = None
    if "llama3" in kinds:
        scaling = RopeScaling(
            factor=rope.number("factor"),
            low=rope.number("low_freq_factor"),
            high=rope.number("high_freq_factor"),
            original_length=rope.size(_ORIGINAL),
        )
        if scaling.high <= scaling.low:
            rope.invalid("high_freq_factor", "above low_freq_factor")
    elif "yarn" in kinds:
        scaling = _read_yarn(rope, positions)
    elif "linear" in kinds:
        scaling = LinearScaling(factor=rope.number("factor"))
    rope.finish(ignored)
    return base, scaling


def _read_yarn(rope: ConfigReader, positions: int) -> Yarn:
    from treadle_plugins.models.llama.rope import Yarn

    yarn = Yarn(
        factor=rope.number("factor"),
        original_length=rope.size(_ORIGINAL, positions),
        low=rope.number("beta_slow", Yarn.low),
        high=rope.number("beta_fast", Yarn.high),
        whole_pairs=rope.flag("truncate", True),
        attention_factor=rope.optional_number("attention_factor"),
    )
    if yarn.high < yarn.low:
        rope.invalid("beta_fast", "at least beta_slow")
    return yarn


def write(base: float, scaling: Scaling | None) -> dict[str, Any]:
    # transformers 4 reads the first two, and 5 the last.
    return {
        "rope_theta": base,
        "rope_scaling": section(scaling) if scaling else None,
        "rope_parameters": section(scaling) | {"rope_theta": base},
    }


def section(scaling: Scaling | None) -> dict[str, Any]:
    from treadle_plugins.models.llama.rope import RopeScaling, Yarn

    if scaling is None:
        return {"rope_type": "default"}
    if isinstance(scaling, RopeScaling):
        return {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low,
            "high_freq_factor": scaling.high,
            _ORIGINAL: scaling.original_length,
        }
    if not isinstance(scaling, Yarn):
        return {"rope_type": "linear", "factor": scaling.factor}
    settings = {"rope_type": "yarn", "factor": scaling.factor, _ORIGINAL: scaling.original_length}
    if (scaling.low, scaling.high) != (Yarn.low, Yarn.high):
        settings |= {"beta_slow": scaling.low, "beta_fast": scaling.high}
    if not scaling.whole_pairs:
        settings["truncate"] = False
    if scaling.attention_factor:
        settings["attention_factor"] = scaling.attention_factor
    return settings
