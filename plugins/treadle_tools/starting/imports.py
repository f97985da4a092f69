"""The slow imports of a rank and of its launcher."""

import contextlib
import functools
import gc
import importlib
import sys
import threading
from collections.abc import Callable, Iterator

from treadle_tools.starting.fabric import import_fabric

_MODULES = ("treadle.loop.trainer", "treadle_tools.preflight.entry", "zarr")
_COMPILER = ("torch._dynamo.repro.after_dynamo", "torch._inductor.compile_fx")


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


def import_compiler_while(is_idle: Callable[[], bool]) -> None:
    """Not every run needs it, so it is imported early only by a rank that has time to spare."""
    for module in _COMPILER:
        if is_idle():
            importlib.import_module(module)
            gc.freeze()


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """For a launcher, where the collector would spend a second on torch and large vocabularies."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@functools.cache
def _hash_triton_meanwhile() -> None:
    """Compile caches are keyed by a hash of Triton's library, which takes most of a second."""
    if key := getattr(sys.modules.get("triton.runtime.cache"), "triton_key", None):
        threading.Thread(target=key, name="triton-key", daemon=True).start()
