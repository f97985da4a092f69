"""Importing Fabric without the rest of Lightning."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import re
import sys
from types import ModuleType
from typing import Any


def import_fabric() -> None:
    """Import `lightning.fabric` in about half of the time.

    `lightning/__init__.py` imports Lightning's Trainer, and Fabric imports torchmetrics to read
    its version. Either brings in transformers and SciPy, if they are installed.
    """
    if "lightning" in sys.modules or "torchmetrics" in sys.modules:
        return
    _postpone("lightning")
    metrics = _postpone("torchmetrics")
    try:
        importlib.import_module("lightning.fabric")
    finally:
        if "__getattr__" in vars(metrics):  # Unused, so a plugin that wants it imports it afresh.
            del sys.modules["torchmetrics"]


def _postpone(name: str) -> ModuleType:
    """Import a package, but run its `__init__.py` only when one of its names is asked for."""
    spec = importlib.util.find_spec(name)
    assert spec is not None, name
    package = importlib.util.module_from_spec(spec)
    mentioned = set(re.findall(r"\w+", inspect.getsource(package)))

    def finish_importing(wanted: str) -> Any:
        # `inspect` asks every module for `__wrapped__`, and `pickle` for any name that it seeks.
        is_probe = wanted != "__all__" and (wanted.startswith("_") or wanted not in mentioned)
        if is_probe or f"{name}.{wanted}" in sys.modules:
            raise AttributeError(wanted)
        del vars(package)["__getattr__"]
        assert spec.loader is not None
        spec.loader.exec_module(package)
        return getattr(package, wanted)

    vars(package).update(__getattr__=finish_importing, __version__=importlib.metadata.version(name))
    sys.modules[name] = package
    return package
