"""Imported by the server that ranks are forked from, so that each needn't import all this again."""

import contextlib
import gc
import importlib
import pkgutil

import pydantic

from treadle.config import registry
from treadle_tools.provenance.software import installed_versions
from treadle_tools.starting.fabric import import_fabric

import_fabric()
_modules = [
    "treadle_tools.starting.entry",
    "treadle_tools.preflight.entry",
    "treadle_tools.preflight.memory",
    "treadle_tools.provenance.manifest",
    "treadle_tools.recovery.entry",
    "torch.distributed.fsdp",
    "torch.profiler",
    "treadle.loop.trainer",
    "treadle.job.rank",
]
for _plugin in registry.of_package("treadle"):
    if _plugin.kind in ("recipe", "command"):
        continue
    _modules.append(_home := _plugin.entry_point.module)
    if _plugin.kind == "strategy":  # With the engines beside it.
        _package = importlib.import_module(_home.rpartition(".")[0])
        _modules += [
            m.name for m in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}.")
        ]
    if _plugin.kind == "model" and _plugin.name != "hf":  # That would import transformers.
        _modules.append(f"{_home}.network")
for _module in _modules:
    with contextlib.suppress(Exception):  # A rank that needs it will say why.
        importlib.import_module(_module)
registry.forget()  # A rank may have a longer path.
installed_versions()
pydantic.TypeAdapter(list[int])
gc.freeze()  # Or each rank's first collection would copy every page.
