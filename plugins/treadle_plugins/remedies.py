"""What to try when a run doesn't fit in memory."""

import re
from typing import Any


def memory_remedies(tree: dict[str, Any]) -> list[list[str]]:
    """Overrides that save memory, cheapest first. Preflight tries them alone and together."""
    strategy, optimizer = tree["strategy"], tree["optimizer"]
    # Swapping `auto` would reset its degrees, any of which makes it shard already.
    divided = any(strategy.get(degree, 1) != 1 for degree in ("tp", "cp", "replicas"))
    shard = [] if divided or strategy.get("_plugin_") == "treadle:fsdp2" else ["strategy=fsdp2"]
    remedies = []
    if strategy.get("sum_once") is True:
        remedies.append(["strategy.sum_once=false"])
    if strategy.get("reshard") is False:
        remedies.append(["strategy.reshard=true"])
    remedies.append(shard)
    if not shard and not divided:
        remedies.append(["strategy=single"])  # One rank needs no gathered copies.
    if strategy.get("replicas", 1) != 1:
        remedies.append(["strategy.replicas=1"])
    remedies += [["train.recompute=selective"], ["train.recompute=full"]]
    remedies += [[*shard, f"strategy.tp={tp}"] for tp in (2, 4, 8) if tp > strategy.get("tp", 1)]
    if optimizer.get("_plugin_") == "treadle:adamw":
        kept = (f"optimizer.{key}={optimizer[key]}" for key in ("lr", "betas", "weight_decay"))
        # A list goes without its brackets, which a shell would want quoted.
        remedies.append(["optimizer=lean_adamw", *(re.sub(r"[][ ]", "", line) for line in kept)])
    remedies.append([*shard, "strategy.offload=true"])
    return [remedy for remedy in remedies if remedy]
