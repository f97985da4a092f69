"""Loss, perplexity and bits per byte of a trained model."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.config import registry
from treadle.config.tree import PLUGIN, Node
from treadle.console import log
from treadle.contracts.dataset import Split, Workspace
from treadle.contracts.hardware import Hardware
from treadle.errors import Refused
from treadle.plan.plan import Plan
from treadle_tools.inference.trained import Trained
from treadle_tools.starting.fabric import import_fabric

if TYPE_CHECKING:
    from treadle.loop.frozen import ForwardEngine
    from treadle.loop.frozen_models import FrozenModels

_TOKENS_AT_ONCE = {"cuda": 16_384, "cpu": 1024}
_CHATS = ("treadle:chat", "treadle:pairs")
_READING = (
    "field", "format", "unit", "encoding", "skip_bad", "prompt", "reply", "chosen", "rejected",
    "train_on", "overlong",
)  # fmt: skip


def files_as_validation(tree: Node, paths: Sequence[str]) -> list[str]:
    """Overrides that make `paths` the whole validation split, read as the run read its files."""
    plugin, own = registry.default_for("data", tree), tree["data"]
    quoted = ",".join("'" + path.replace("'", "\\'") + "'" for path in paths)
    chosen = [f"data.paths=[{quoted}]", "data.split=0,100"]
    if own.get(PLUGIN) in _CHATS and not own["path"]:
        return [*chosen, "data.validation_paths=[]", "data.test_paths=[]"]
    if own.get(PLUGIN) in _CHATS:
        plugin = own[PLUGIN]
    kept = [key for key in _READING if own.get(PLUGIN) == plugin and own.get(key) is not None]
    settings = [f"data.{key}={json.dumps(own[key], ensure_ascii=False)}" for key in kept]
    return [f"data={plugin}", *chosen, *settings]


def score(
    trained: Trained, splits: Sequence[Split], tokens: int | None = None
) -> dict[Split, dict[str, Any]]:
    """Figures for each of `splits` that isn't empty, on all of it or on its first `tokens`."""
    import_fabric()
    from treadle.loop.evaluation import evaluate
    from treadle.loop.frozen import ForwardEngine, ForwardOnly
    from treadle.ranks.peers import Peers

    plan = _with_data(trained.plan, splits).replace(strategy=ForwardOnly())
    if not (filled := {s: samples for s in splits if len(samples := plan.samples(s))}):
        return {}
    seq_len, most = plan.train.seq_len, plan.network.structure.max_positions
    if most is not None and seq_len > most:
        raise Refused(f"train.seq_len: {seq_len} is longer than the model's {most} positions.")
    if plan.objective.causal != plan.network.structure.causal:
        raise Refused("objective: it doesn't suit this model. Leave it as the run had it.")
    if plan.train.micro_batch == "auto":
        size = max(1, _TOKENS_AT_ONCE[plan.hardware.kind] // seq_len)
        plan = plan.replace(train=dataclasses.replace(plan.train, micro_batch=size))
    engine, peers = ForwardEngine.of(plan, trained.weights()), Peers.alone(plan.hardware.kind)
    frozen = _frozen_models(trained, plan, engine)
    results = {}
    for split, samples in filled.items():
        count = min(len(samples), math.ceil(tokens / seq_len)) if tokens else len(samples)
        log.info(f"Evaluating step {trained.step:,} on {count:,} sequences of {seq_len:,} tokens.")
        metrics = evaluate(plan, engine, peers, samples, tokens, split, frozen.annotate)
        results[split] = _figures(metrics, is_likelihood=not plan.objective.frozen_models())
    return results


def _frozen_models(trained: Trained, plan: Plan, engine: ForwardEngine) -> FrozenModels:
    """The teacher or the reference that the objective needs, as the run had them."""
    from treadle.loop import origin
    from treadle.loop.frozen import ForwardEngine
    from treadle.loop.frozen_models import FrozenModels
    from treadle.nn import Root
    from treadle.ranks.peers import Peers

    def build(other: Plan) -> tuple[ForwardEngine, Root]:
        root = Root(other.build_network(), other.objective, other.vocab_size)
        return ForwardEngine(root, other, engine.device), root

    folder, now = trained.folder, plan.prepare_frozen()
    known = folder.manifest().get("fingerprints", {}) if folder else {}
    if folder and plan.config.tree["objective"] != folder.config().tree["objective"]:
        now = {}  # Another teacher was asked for.
    if plan.keeps_start and not plan.run.parent:
        now["weights"] = plan.model.prepare(trained.codec) or ""
    for name, fingerprint in now.items():
        if known.get(name, fingerprint) != fingerprint:
            raise Refused(
                f"The {name} changed since {trained.name} began, and its objective can't be "
                "scored without the original. Put that back."
            )
    frozen = FrozenModels(plan, engine, engine.root, build, Peers.alone(plan.hardware.kind))
    parent = None
    if plan.keeps_start and folder and trained.checkpoint:
        is_own = trained.checkpoint in folder.checkpoints.list()
        parent = (
            trained.checkpoint.manifest.get("parent") if is_own else origin.pin(trained.checkpoint)
        )
    frozen.remember_start(parent)
    return frozen


def describe(title: str, figures: dict[str, Any]) -> str:
    """A line for the whole, and one for each source."""
    lines = []
    for label, found in ((title, figures), *((f"  {n}", f) for n, f in figures["sources"].items())):
        parts = [
            f"{name.replace('_', ' ')} {value:{',.2f' if name == 'perplexity' else '.4f'}}"
            for name, value in (found | found.get("metrics", {})).items()
            if isinstance(value, float)
        ]
        lines.append(f"{label}: {', '.join(parts) or 'no targets'}")
    return "\n".join(lines)


def _figures(metrics: dict[str, float], is_likelihood: bool) -> dict[str, Any]:
    """From `split/name` and `split/name/source` to nested figures, with perplexity."""
    by_source: dict[str, dict[str, Any]] = {"": {}}
    for key, value in metrics.items():
        name, _, source = key.partition("/")[2].partition("/")
        by_source.setdefault(source, {})[name] = value
    for source, found in by_source.items():
        loss = found.pop("loss", None)
        by_source[source] = {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)) if loss is not None and is_likelihood else None,
            "bits_per_byte": found.pop("bits_per_byte", None),
        }
        if found:
            by_source[source]["metrics"] = found
    return {**by_source.pop(""), "sources": by_source}


def _with_data(plan: Plan, splits: Sequence[Split]) -> Plan:
    """Prepares other data, or the run's own again if the cache has lost it."""
    if plan.prepared is not None:
        try:
            for split in splits:
                if len(samples := plan.samples(split)):
                    samples[0]
            return plan
        except (Refused, OSError):
            log.info("The run's prepared data is no longer in the cache, so it is prepared again.")
    assert plan.codec is not None
    plan.config.cache.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(cache=plan.config.cache, workers=Hardware.host_cores())
    prepared = plan.data.prepare(plan.codec, workspace)
    if plan.prepared is not None and prepared.fingerprint != plan.prepared.fingerprint:
        raise Refused(
            "data: it has changed since the run began, so its splits aren't the run's. Restore it, "
            "or name files to evaluate on with --data."
        )
    return plan.replace(prepared=prepared)
