"""An FP8 matmul that adds to its output. cuBLASLt has one, but torch doesn't offer it.

    total += a_scale b_scale a b.T

This calls the copy of the library that torch has loaded. Its matrices are stored by columns, so it
sees each of ours transposed, and is asked for total.T += b a.T. The numbers are from cublasLt.h.
"""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TYPES = {torch.float32: 0, torch.bfloat16: 14, torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
_COMPUTE_IN_FP32 = 68
_TRANSPOSE_FIRST, _FIRST_SCALE, _SECOND_SCALE = 3, 17, 18
_MOST_WORKSPACE = 1
_WORKSPACE_BYTES = 1 << 25
_ALIGNMENT = 256
"""What the library assumes of each address when it chooses an algorithm."""
_ONE = c_float(1)


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


class _Choice(NamedTuple):
    layouts: list[c_void_p]
    heuristic: _Heuristic


_choices: dict[object, _Choice | None] = {}


def try_to_add(total: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> bool:
    """Return False, having changed nothing, if the library has no kernel for these tensors."""
    matrices = (b, a, total)
    if not total.is_cuda or _library() is None or not all(map(_is_plain, matrices)):
        return False
    handle = c_void_p(torch.cuda.current_blas_handle())
    operation = _create("MatmulDesc", _COMPUTE_IN_FP32, _TYPES[torch.float32])
    try:
        _set("MatmulDesc", operation, _TRANSPOSE_FIRST, c_int(1))
        _set("MatmulDesc", operation, _FIRST_SCALE, _address(b_scale))
        _set("MatmulDesc", operation, _SECOND_SCALE, _address(a_scale))
        key = (total.device, *((each.shape, each.dtype) for each in matrices))
        if key not in _choices:
            _choices[key] = _choose(handle, operation, matrices)
        if (choice := _choices[key]) is None:
            return False
        b_layout, a_layout, total_layout = choice.layouts
        workspace = total.new_empty(choice.heuristic.workspace_bytes, dtype=torch.uint8)
        _call(
            "Matmul", handle, operation,
            byref(_ONE), _address(b), b_layout, _address(a), a_layout,
            byref(_ONE), _address(total), total_layout, _address(total), total_layout,
            choice.heuristic.algorithm, _address(workspace), c_size_t(len(workspace)),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )  # fmt: skip
        return True
    finally:
        _call("MatmulDescDestroy", operation)


def _choose(handle: c_void_p, operation: c_void_p, matrices: tuple[Tensor, ...]) -> _Choice | None:
    """By the library's rules and not by timing, so that a resumed run rounds as before."""
    layouts = [_layout(each) for each in matrices]
    preference, best, found = _create("MatmulPreference"), _Heuristic(), c_int(0)
    _set("MatmulPreference", preference, _MOST_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
    status = _library().cublasLtMatmulAlgoGetHeuristic(
        handle, operation, *layouts, layouts[-1], preference, 1, byref(best), byref(found)
    )
    _call("MatmulPreferenceDestroy", preference)
    return _Choice(layouts, best) if status == 0 and found.value else None


def _layout(matrix: Tensor) -> c_void_p:
    rows, columns = matrix.shape
    sizes = (c_uint64(columns), c_uint64(rows), c_int64(columns))
    return _create("MatrixLayout", _TYPES[matrix.dtype], *sizes)


def _is_plain(matrix: Tensor) -> bool:
    return matrix.is_contiguous() and matrix.data_ptr() % _ALIGNMENT == 0


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


@functools.cache
def _library() -> Any:
    """None where torch was built for another maker's cards, or has the library linked in."""
    try:
        return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")
    except OSError:
        return None


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} failed with status {status}.")


def _create(kind: str, *arguments: object) -> c_void_p:
    made = c_void_p()
    _call(f"{kind}Create", byref(made), *arguments)
    return made


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(sizeof(value)))
