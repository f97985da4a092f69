"""The slow imports of a rank."""

import gc
import importlib

from treadle_tools.starting.fabric import import_fabric

_MODULES = ("treadle.loop.trainer", "treadle_tools.preflight.entry", "zarr")


def import_for_training() -> None:
    """What imports make lives for ever, so the garbage collector is kept from it, now and later."""
    gc.disable()
    try:
        import_fabric()
        for module in _MODULES:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
