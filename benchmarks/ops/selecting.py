"""Selection by a mask."""

import functools

import numpy as np
import torch

import tensorsift as ts
from benchmarks.case import Case, close_to, same_as
from benchmarks.peers import onnx_op, reusing, torch_op
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor
from tensorsift_kernels.cpu.runtime.memory import LINE_BYTES


def cond_take(x: Array, mask: Array) -> Case:
    flat, find, kept = x.reshape(-1), torch_op(torch.nonzero, mask.reshape(-1)), as_tensor(x).new_empty(0)
    peers = {
        "NumPy": lambda: (flat.take(at := np.flatnonzero(mask)), at),
        "PyTorch": lambda: torch.index_select(as_tensor(flat), 0, find().view(-1), out=kept),
        "ONNX Runtime": onnx_op("Compress", [flat, mask.reshape(-1)], [x.dtype]),  # It gives no indices.
    }
    lines_skipped = (1 - np.count_nonzero(mask) / mask.size) ** (LINE_BYTES // x.itemsize)
    read_bytes = mask.nbytes + int(x.nbytes * (1 - lines_skipped))
    return Case([x, mask], ts.cond_take, peers, same_as(peers["NumPy"]), read_bytes)


def cond_take_above(x: Array, threshold: float) -> Case:
    """`cond_take` of `x > threshold`, whose comparison tensorsift fuses."""
    above, torch_above = reusing(np.greater, x, x.dtype.type(threshold)), torch_op(torch.gt, x, threshold)
    peers = {
        "NumPy": lambda: (x.take(at := np.flatnonzero(above())), at),
        "PyTorch": lambda: as_tensor(x).index_select(0, torch_above().nonzero().view(-1)),
    }
    return Case([x], lambda x: ts.cond_take(x, x > threshold), peers, same_as(peers["NumPy"]))


def nonzero(x: Array) -> Case:
    peers = {
        "NumPy": x.nonzero,
        "PyTorch": torch_op(torch.nonzero, x),
        "ONNX Runtime": onnx_op("NonZero", [x], [np.int64]),
    }
    return Case([x], ts.nonzero, peers, same_as(lambda: as_tensor(x).nonzero().numpy().T))


def where(condition: Array, x: Array, y: Array) -> Case:
    peers = {
        "NumPy": functools.partial(np.where, condition, x, y),
        "PyTorch": torch_op(torch.where, condition, x, y),
        "ONNX Runtime": onnx_op("Where", [condition, x, y], [x.dtype]),
    }
    return Case([condition, x, y], ts.where, peers, same_as(peers["NumPy"]))


def where_grad(condition: Array, grad: Array, *shapes: tuple[int, ...]) -> Case:
    zero = np.zeros((), grad.dtype)
    sides = torch_op(torch.where, condition, grad, zero), torch_op(torch.where, condition, zero, grad)

    def sum_to_shape(x: Array, shape: tuple[int, ...], dtype: type | None = None) -> Array:
        axes = tuple(axis for axis, n in enumerate((1,) * (x.ndim - len(shape)) + shape) if n == 1)
        return x.sum(axes, dtype).reshape(shape) if axes else x

    def numpy(grad: Array = grad, dtype: type | None = None) -> tuple[Array, ...]:
        parts = np.where(condition, grad, zero), np.where(condition, zero, grad)
        return tuple(sum_to_shape(part, shape, dtype) for part, shape in zip(parts, shapes, strict=True))

    peers = {
        "NumPy": numpy,
        "PyTorch": lambda: [side().sum_to_size(shape) for side, shape in zip(sides, shapes, strict=True)],
    }
    check = close_to(lambda: numpy(as_tensor(grad).float().numpy(), np.float64))
    return Case([condition, grad], lambda *operands: ts.where_grad(*operands, *shapes), peers, check)
