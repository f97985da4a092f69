"""The recipe that runs a Hugging Face model which no run of ours has trained."""

from treadle import Recipe, Train
from treadle_plugins.models.huggingface.ported import PORTS
from treadle_plugins.models.huggingface.source import Source


def recipe_for(name: str) -> Recipe:
    """`name` is a folder, as an absolute path, or a name on the hub."""
    config = Source(name, None).config
    plugin = PORTS.get(str(config.get("model_type")), "hf")
    is_encoder = any("MaskedLM" in each for each in config.get("architectures") or ())
    limits = [config.get(key) for key in ("max_position_embeddings", "n_positions")]
    if plugin == "hf":
        limits.append(config.get("sliding_window"))
    seq_len = min([Train.seq_len, *(limit for limit in limits if isinstance(limit, int))])
    recipe = Recipe(objective="treadle:mlm" if is_encoder else None, train=Train(seq_len=seq_len))
    return recipe.override({"model": f"treadle:{plugin}", "model.pretrained": name})
