"""The slow imports of a rank."""

import functools
import gc
import importlib
import sys
import threading

from treadle_tools.starting.fabric import import_fabric

_MODULES = ("treadle.loop.trainer", "treadle_tools.preflight.entry", "zarr")


def import_for_training() -> None:
    """What imports make lives for ever, so the garbage collector is kept from it, now and later."""
    gc.disable()
    try:
        import_fabric()
        _hash_triton_meanwhile()
        for module in _MODULES:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


@functools.cache
def _hash_triton_meanwhile() -> None:
    """Compile caches are keyed by a hash of Triton's library, which takes most of a second."""
    if key := getattr(sys.modules.get("triton.runtime.cache"), "triton_key", None):
        threading.Thread(target=key, name="triton-key", daemon=True).start()
