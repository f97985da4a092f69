"""A pytest plugin that runs the kernels' tests without a GPU. `make kernels` loads it.

It takes the `gpu` tests that use the `device` fixture. Each launch is compiled for an H100, and
then run on the CPU by Triton's interpreter. That checks formulas, indices and shared memory. It
can't see speed, races, the tensor cores' rounding, or a fault in the compiler or in inline PTX.
"""

import functools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

H100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132, shared_memory=227 * 1024)
DRIVER = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda _device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)
# NumPy lacks these, so the interpreter holds their bits, and would round and multiply them wrongly.
NARROW = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.float8e5: (torch.float8_e5m2, torch.uint8),
}
compile_kernel, patch_tensor = JITFunction.run, interpreter._patch_lang_tensor
one_at_a_time = threading.Lock()  # The interpreter changes Triton's modules while it runs.


def values_of(handle):
    if handle.dtype.scalar not in NARROW:
        return handle.data
    return (
        torch.from_numpy(np.array(handle.data)).view(NARROW[handle.dtype.scalar][0]).float().numpy()
    )


def rounded(values, dtype):
    if dtype not in NARROW:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    narrow, bits = NARROW[dtype]
    wide = torch.from_numpy(np.array(values, np.float32))
    if bits is torch.uint8:
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return TensorHandle(wide.to(narrow).view(bits).numpy(), dtype)


class Builder:
    """What the interpreter's builder lacks, or does otherwise than a GPU."""

    def cast_impl(self, source, dtype, _rounding=None):
        return rounded(values_of(source), dtype.scalar)

    create_fp_to_fp = cast_impl

    def get_bf16(self, value):
        return rounded(np.array([value]), tl.bfloat16)

    def binary_op(self, left, right, operation):
        result = operation(values_of(left), values_of(right))
        return rounded(result, tl.int1 if result.dtype == bool else left.dtype.scalar)

    def create_dot(self, a, b, so_far, *_precision):
        product = torch.tensor(values_of(a)).float() @ torch.tensor(values_of(b)).float()
        return rounded(product.numpy() + so_far.data, so_far.dtype.scalar)

    def create_descriptor_reduce(self, kind, descriptor, addend, indices):
        assert kind.name == "ADD"
        so_far = self.create_descriptor_load(descriptor, indices, None, None)
        self.create_descriptor_store(descriptor, self.binary_op(so_far, addend, np.add), indices)

    def create_inline_asm(self, text, _constraints, operands, *_):
        x = operands[0].data
        if "tanh.approx" in text:
            result = rounded(np.tanh(x), tl.float32)
        elif "setp.ge.s32" in text:
            result = rounded(np.where(operands[1].data >= operands[2].data, x, 0), tl.float32)
        elif "cvt.rn.satfinite" in text:
            cast = rounded(x, tl.float8e5 if "e5m2" in text else tl.float8e4nv)
            result = self.create_bitcast(cast, tl.int8)
        else:
            raise NotImplementedError(f"Say here what this PTX does: {text}")
        return SimpleNamespace(get_result=lambda _index: result)


@functools.cache
def interpreted(function):
    return interpreter.InterpretedFunction(function)


def launch(kernel, *arguments, grid, warmup, **options):
    with one_at_a_time, pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        compiled = compile_kernel(kernel, *arguments, grid=grid, warmup=True, **options)
        assert compiled.metadata.shared <= H100.shared_memory, kernel
        patch.setattr(JITFunction, "__call__", call_from_a_kernel)
        for_library = interpreter._patch_lang(tl.sum.fn)
        try:
            interpreted(kernel.fn).run(*arguments, grid=grid, warmup=warmup, **options)
        finally:
            for_library.restore()


def call_from_a_kernel(function, *arguments, **options):
    return interpreted(function.fn).rewrite()(*arguments, **options)


def mend_operators(tensor, scope):
    """In the interpreter, a loop's bounds are arrays, its index an int, and lists stay lists."""
    patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())
    scope.set_attr(tl.constexpr, "__rmod__", lambda self, index: index % self.value)
    scope.set_attr(tl.tuple, "__radd__", lambda self, first: [*first, *self])


def pytest_configure():
    triton.runtime.driver.set_active(DRIVER)
    JITFunction.run = launch
    for name, method in vars(Builder).items():
        if callable(method):
            setattr(InterpreterBuilder, name, method)
    interpreter._patch_lang_tensor = mend_operators
    torch.cuda.get_device_properties = lambda _device=None: H100
    torch.cuda.get_device_capability = lambda _device=None: (H100.major, H100.minor)


def pytest_collection_modifyitems(items):
    def uses_the_device_fixture(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return "device" in item.fixturenames and "device" not in given

    items[:] = filter(uses_the_device_fixture, items)
