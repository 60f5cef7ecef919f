"""Comparisons, casts and copies."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx.helper import np_dtype_to_tensor_dtype

import tensorsift as ts
from benchmarks.case import Case, same_as
from benchmarks.data import empty
from benchmarks.peers import onnx_op, reusing, torch_op
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor

#: Each operator in the SDK, NumPy, PyTorch and ONNX.
_OPERATORS = {
    "<": (operator.lt, np.less, torch.lt, "Less"),
    ">=": (operator.ge, np.greater_equal, torch.ge, "GreaterOrEqual"),
    "==": (operator.eq, np.equal, torch.eq, "Equal"),
    "&": (operator.and_, np.logical_and, torch.bitwise_and, "And"),
    "|": (operator.or_, np.logical_or, torch.bitwise_or, "Or"),
    "~": (operator.invert, np.logical_not, torch.bitwise_not, "Not"),
    "abs": (operator.abs, np.abs, torch.abs, "Abs"),
}


def apply(symbol: str, *operands: Array) -> Case:
    program, ufunc, function, node = _OPERATORS[symbol]
    peers = {
        "NumPy": reusing(ufunc, *operands),
        "PyTorch": torch_op(function, *operands),
        "ONNX Runtime": onnx_op(node, operands, [operands[0].dtype if symbol == "abs" else np.bool]),
    }
    return Case(operands, program, peers, same_as(peers["NumPy"]))


def isclose(x: Array, y: Array, tolerance: float) -> Case:
    """The peers do less work: they skip the test for equal infinities."""
    difference, torch_difference = reusing(np.subtract, x, y), torch_op(torch.sub, x, y)
    peers = {
        "NumPy": lambda: np.abs(delta := difference(), out=delta) < tolerance,
        "PyTorch": lambda: torch_difference().abs_() < tolerance,
    }
    check = same_as(lambda: ((as_tensor(x).double() - as_tensor(y)).abs_() < tolerance).numpy())
    return Case([x, y], functools.partial(ts.isclose, tolerance=tolerance), peers, check)


def cast(x: Array, dtype: Any) -> Case:
    peers = _copy_peers(x, empty(x.shape, dtype))
    peers["ONNX Runtime"] = onnx_op("Cast", [x], [dtype], to=np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return Case([x], functools.partial(ts.cast, dtype=dtype), peers, same_as(peers["NumPy"]))


def transpose(x: Array, axes: tuple[int, ...]) -> Case:
    """The result is stored, which forces a copy. The same holds for `sliced` and `full`."""
    view = x.transpose(axes)
    peers = _copy_peers(view, empty(view.shape, x.dtype))
    peers["ONNX Runtime"] = onnx_op("Transpose", [x], [x.dtype], perm=axes)
    return Case([x], functools.partial(ts.transpose, axes=axes), peers, same_as(lambda: view))


def sliced(x: Array, key: tuple[slice, ...]) -> Case:
    view = x[key]
    starts, stops, steps = np.array([part.indices(n) for part, n in zip(key, x.shape, strict=True)]).T
    backwards = tuple(np.flatnonzero(steps < 0).tolist())
    peers = _copy_peers(view, empty(view.shape, x.dtype))
    if backwards:
        peers["PyTorch"] = functools.partial(as_tensor(np.flip(view, backwards)).flip, backwards)
    bounds = starts, np.where(stops < 0, np.iinfo(np.int64).min, stops), np.arange(x.ndim), steps
    peers["ONNX Runtime"] = onnx_op("Slice", [x, *map(np.ascontiguousarray, bounds)], [x.dtype])
    return Case([x], lambda x: x[key], peers, same_as(lambda: view))


def full(shape: tuple[int, ...], value: Array) -> Case:
    out = empty(shape, value.dtype)
    peers = _copy_peers(value, out)
    peers["ONNX Runtime"] = onnx_op("Expand", [value, np.array(shape)], [value.dtype])
    if not value.ndim:
        peers["PyTorch fill"] = functools.partial(as_tensor(out).fill_, as_tensor(value))
    check = same_as(lambda: np.broadcast_to(value, shape))
    return Case([value], lambda value: ts.full(shape, value, out.dtype), peers, check)


def concat(parts: list[Array], axis: int) -> Case:
    peers = {
        "NumPy": reusing(np.concatenate, parts, axis),
        "PyTorch": reusing(torch.cat, list(map(as_tensor, parts)), axis),
        "ONNX Runtime": onnx_op("Concat", parts, [parts[0].dtype], axis=axis),
    }
    return Case(parts, lambda *parts: ts.concat(parts, axis), peers, same_as(peers["NumPy"]))


def _copy_peers(x: Array, out: Array) -> dict[str, Callable[[], Any] | None]:
    def numpy() -> Array:
        np.copyto(out, x, "unsafe")
        return out

    return {"NumPy": numpy, "PyTorch": lambda: as_tensor(out).copy_(as_tensor(x))}
