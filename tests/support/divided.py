"""Tiny runs under pipeline and expert parallelism, and how far they are from one process."""

import tiny
from treadle.testing import run

_SIZES = "model.layers=4 model.width=32 model.heads=4"
_MOE = f"model=llama_moe {_SIZES} model.kv_heads=2"
_MOE += " model.experts=4 model.active=2 model.expert_ffn=16"
MODELS = {
    "llama": "model.layers=4 objective.mask_documents=true",
    "gpt": f"model=gpt {_SIZES}",
    "gemma": f"model=gemma {_SIZES} model.version=2 model.window=8",
    "moe-loss": f"{_MOE} model.balance=loss model.tied=false",
    "moe-bias": f"{_MOE} model.balance=bias model.shared=1 model.dense_layers=1",
    "moe-muon": f"{_MOE} model.balance=loss optimizer=muon",
}
LAYOUTS = {
    "ep2": (2, "strategy.ep=2"),
    "ep2-fsdp2": (4, "strategy.ep=2"),
    "ep2-tp2": (4, "strategy.ep=2 strategy.tp=2"),
    "pp2": (2, "strategy.pp=2"),
    "pp2-fsdp2": (4, "strategy.pp=2"),
    "pp2-tp2": (4, "strategy.pp=2 strategy.tp=2"),
    "pp2-ep2": (4, "strategy.pp=2 strategy.ep=2"),
    "pp4": (4, "strategy.pp=4"),
    "pp2-interleaved": (2, "strategy.pp=2 strategy.interleave=2 train.micro_batch=1"),
    "pp2-replicas": (4, "strategy.pp=2 strategy.replicas=2 train.recompute=selective"),
    "pp2-fsdp2-interleaved": (4, "strategy.pp=2 strategy.interleave=2 strategy.reshard=false"),
    "pp2-ep2-interleaved": (
        4,
        "strategy.pp=2 strategy.interleave=2 strategy.ep=2 train.recompute=full",
    ),
    "ep2-replicas": (4, "strategy.ep=2 strategy.replicas=2 train.recompute=selective"),
    "pp2-ep2-summed-once": (
        4,
        "strategy.pp=2 strategy.interleave=2 strategy.ep=2 strategy.sum_once=true",
    ),
    "ep2-fsdp2-summed-once": (
        4,
        "strategy.ep=2 strategy.reshard=false strategy.sum_once=true train.micro_batch=1",
    ),
    "ep4-tp2": (4, "strategy.ep=4 strategy.tp=2 strategy.reshard=false"),
}
REQUIRED = list(LAYOUTS)[:7]
# No number of ranks here divides 7, so some micro-batches are padded.
_SHARED = "train.global_batch=7 train.micro_batch=2 +callbacks.samples=samples"
_SHARED += " callbacks.samples.max_tokens=3 callbacks.samples.temperature=0"


def overrides(model, layout):
    devices, settings = LAYOUTS.get(layout, (1, "train.micro_batch=7"))
    return f"{MODELS[model]} {_SHARED} launcher.devices={devices} {settings}".split()


def trained(model, layout, *more):
    return run(tiny.FILE, [*overrides(model, layout), f"run.name={model}-{layout}", *more])


def one_process(model, *more):
    return trained(model, "one", *more)


def moved(model, layouts, *more):
    """One run, of which each layout but the last takes one step."""
    for step, layout in enumerate(layouts, 1):
        stop = _stop_after(step) if step < len(layouts) else []
        folder = trained(model, layout, f"run.name={model}-moving", *more, *stop)
        assert folder.checkpoints.select("last").step == (step if stop else 10)
    return folder


def _stop_after(step):
    return [f"+callbacks.fault={{_target_:faulty.Fault,action:SIGTERM,step:{step}}}"]


def gaps(folder, reference):
    """By metric, the largest relative difference."""
    found = {}
    for name in ("train/loss", "train/grad_norm", "val/loss", "train/balance_loss"):
        pairs = list(zip(tiny.series(folder, name), tiny.series(reference, name), strict=True))
        if pairs or name != "train/balance_loss":
            found[name] = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    return found
