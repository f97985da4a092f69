"""What a waiting rank and its launcher do to start sooner."""

import gc
import subprocess
import sys

import pytest

from treadle_tools.starting.imports import collecting_seldom

WAITING = """
import sys, torch
from treadle_tools.starting.imports import import_compiler_while, import_for_training

import_for_training()
for is_idle in (False, True):
    import_compiler_while(lambda: is_idle)
    print("torch._inductor.compile_fx" in sys.modules, torch.cuda.is_initialized())
"""


@pytest.mark.parametrize("_machine", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_only_an_idle_rank_imports_the_compiler_and_that_touches_no_gpu(_machine):
    output = subprocess.check_output([sys.executable, "-c", WAITING], text=True)
    assert output.splitlines() == ["False False", "True False"]


def test_the_collector_is_as_before_even_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(KeyError), collecting_seldom():
        assert gc.get_threshold()[0] > before[0]
        raise KeyError
    assert gc.get_threshold() == before
