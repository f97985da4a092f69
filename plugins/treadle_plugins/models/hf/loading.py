"""Loads pretrained weights with transformers, and accounts for every tensor that is stored."""

import logging
import re
from typing import Any

from treadle import Refused
from treadle_plugins.models.huggingface.names import matches
from treadle_plugins.models.huggingface.source import CONFIG, KEY, Source
from treadle_plugins.models.huggingface.tensors import FLOATS, StoredTensors

CARRIED = ("*.pooler.*", "cls.seq_relationship.*", "sop_classifier.*")
"""Heads for whole sequences, which aren't trained here. They are exported as they came."""

# Masks and tables that older versions of transformers stored, and that every version recomputes.
_DERIVED = (
    "*.attn.bias", "*.attention.bias", "*.masked_bias", "*.causal_mask", "*.inv_freq",
    "*.position_ids", "*.token_type_ids", "*._float_tensor",
)  # fmt: skip


def load(model_class: Any, config: Any, source: Source) -> tuple[Any, list[str]]:
    """The model, and the names of the stored tensors for which it has no place."""
    import torch

    # In their one type, the weights are only mapped from their files, and not copied.
    types = {kind for kind in StoredTensors(source.weight_files).types.values() if "F" in kind}
    model, report = model_class.from_pretrained(
        source.weight_files[0].parent,
        config=config,
        dtype={"BF16": torch.bfloat16, "F16": torch.float16}.get("".join(types), torch.float32),
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if faults := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise Refused(
            f"{KEY}: the weights of {source.name} lack {faults[0]} ({len(faults)} such in all) in "
            f"the shape that {model_class.__name__} needs."
        )
    return model, sorted(report["unexpected_keys"])


def account(model: Any, unused: list[str], source: Source) -> None:
    """Refuse weights that say more, or something else, than the model that would be trained."""
    import torch

    where, stored = f"the weights of {source.name}", StoredTensors(source.weight_files)
    if unused := [name for name in unused if not matches(name, (*_DERIVED, *CARRIED))]:
        source.refuse_new_run(
            f"{where} include {unused[0]} ({len(unused)} such in all), for which the "
            f"{type(model).__name__} that its {CONFIG} describes has no place. Correct the config, "
            "or to drop them, load the model with transformers and call save_pretrained."
        )
    tensors, buffers = model.state_dict(), dict(model.named_buffers())
    for name, kind in stored.types.items():
        is_table = name in buffers or matches(name, _DERIVED)
        if kind not in FLOATS and not is_table:
            source.refuse_new_run(f"{where} are quantised: {name} is {kind}.")
    for alias, name in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        head, embedding = tensors[alias], tensors[name]
        if head.data_ptr() != embedding.data_ptr() and not torch.equal(head, embedding):
            source.refuse_new_run(
                f"the {CONFIG} of {source.name} ties {alias} to {name}, but they differ. Set "
                "tie_word_embeddings to false there."
            )
    # Such as the layers for multi-token prediction, which some classes leave out by design.
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    left_out = [
        name
        for name in stored.shapes
        if any(re.search(pattern, name) for pattern in patterns)
        and name not in tensors
        and not matches(name, (*_DERIVED, *CARRIED))
    ]
    if left_out:
        logging.getLogger("treadle").warning(
            f"{KEY}: {type(model).__name__} leaves out {left_out[0]} ({len(left_out)} such in all) "
            f"of {where}. They are neither trained nor exported."
        )
