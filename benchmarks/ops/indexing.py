"""Gathers, scatters and pooled lookups."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import tensorsift as ts
from benchmarks.case import Case, Check, close_to, same_as
from benchmarks.data import is_float
from benchmarks.peers import onnx_op, reusing, torch_op
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor
from tensorsift_kernels.cpu.runtime.memory import LINE_BYTES

_UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def gather(x: Array, indices: Array, axis: int) -> Case:
    peers = {
        "NumPy": reusing(np.take, x, indices, axis, mode="clip"),  # The other modes copy `out`.
        "PyTorch index_select": torch_op(torch.index_select, x, axis, indices),
        "PyTorch gather": torch_op(torch.gather, x, axis, _broadcast_indices(indices, x.shape, axis)),
        "ONNX Runtime": onnx_op("Gather", [x, indices], [x.dtype], axis=axis),
    }
    rows = x.nbytes // (x.shape[axis] * x.strides[axis]) * len(indices)
    read_bytes = indices.nbytes + min(x.nbytes, rows * max(LINE_BYTES, x.strides[axis]))
    program = functools.partial(ts.gather, axis=axis)
    return Case([x, indices], program, peers, same_as(peers["NumPy"]), read_bytes)


def gather_nd(x: Array, indices: Array) -> Case:
    rows, position, torch_position = _flatten(x, indices)
    out = as_tensor(x).new_empty(0)
    peers = {
        "NumPy": lambda: rows.take(position(), 0),
        "PyTorch": lambda: torch.index_select(as_tensor(rows), 0, torch_position(), out=out),
        "ONNX Runtime": onnx_op("GatherND", [x, indices], [x.dtype]),
    }
    read_bytes = indices.nbytes + min(x.nbytes, len(indices) * max(LINE_BYTES, rows.strides[0]))
    return Case([x, indices], ts.gather_nd, peers, same_as(peers["NumPy"]), read_bytes)


def gather_elements(x: Array, indices: Array, axis: int) -> Case:
    peers = {
        "NumPy": functools.partial(np.take_along_axis, x, indices, axis),
        "PyTorch": torch_op(torch.gather, x, axis, indices),
        "ONNX Runtime": onnx_op("GatherElements", [x, indices], [x.dtype], axis=axis),
    }
    program = functools.partial(ts.gather_elements, axis=axis)
    return Case([x, indices], program, peers, same_as(peers["NumPy"]))


def scatter(x: Array, indices: Array, updates: Array, axis: int, reduce: Any) -> Case:
    """Every contender makes an updated copy of `x`, here and in the other scatters."""
    at, element_indices = (slice(None),) * axis + (indices,), _broadcast_indices(indices, x.shape, axis)
    peers = {
        "NumPy": _numpy_scatter(x, lambda: at, updates, reduce),
        "PyTorch by index": _torch_index(x, axis, lambda: as_tensor(indices), updates, reduce),
        "PyTorch scatter": _torch_scatter(x, axis, element_indices, updates, reduce),
    }
    if x.ndim == 1:
        peers["ONNX Runtime"] = _onnx_scatter("ScatterElements", [x, indices, updates], reduce)
    elif axis == 0:
        peers["ONNX Runtime"] = _onnx_scatter("ScatterND", [x, indices[:, None], updates], reduce)
    program = functools.partial(ts.scatter, axis=axis, reduce=reduce)
    return Case([x, indices, updates], program, peers, _scatter_check(x, lambda: at, updates, reduce))


def scatter_nd(x: Array, indices: Array, updates: Array, reduce: Any) -> Case:
    rows, position, torch_position = _flatten(x, indices)
    peers = {
        "NumPy": _numpy_scatter(rows, position, updates, reduce),
        "PyTorch": _torch_index(rows, 0, torch_position, updates, reduce),
        "ONNX Runtime": _onnx_scatter("ScatterND", [x, indices, updates], reduce),
    }
    check = _scatter_check(rows, position, updates, reduce)
    program = functools.partial(ts.scatter_nd, reduce=reduce)
    return Case([x, indices, updates], program, peers, lambda got: check(got.reshape(rows.shape)))


def scatter_elements(x: Array, indices: Array, updates: Array, axis: int, reduce: Any) -> Case:
    grid = np.indices(indices.shape, sparse=True)
    at = (*grid[:axis], indices, *grid[axis + 1 :])
    peers = {
        "NumPy": _numpy_scatter(x, lambda: at, updates, reduce),
        "PyTorch": _torch_scatter(x, axis, as_tensor(indices), updates, reduce),
        "ONNX Runtime": _onnx_scatter("ScatterElements", [x, indices, updates], reduce, axis=axis),
    }
    program = functools.partial(ts.scatter_elements, axis=axis, reduce=reduce)
    return Case([x, indices, updates], program, peers, _scatter_check(x, lambda: at, updates, reduce))


def embedding_bag(
    table: Array, indices: Array, offsets: Array, mode: Any, weights: Array | None = None
) -> Case:
    """PyTorch is the only peer. NumPy would have to gather and then reduce, which is many times slower."""

    def pooled(widen: Callable[[torch.Tensor], torch.Tensor] = lambda same: same) -> torch.Tensor:
        scales = None if weights is None else widen(as_tensor(weights))
        operands = as_tensor(indices), widen(as_tensor(table)), as_tensor(offsets)
        return torch.nn.functional.embedding_bag(*operands, mode=mode, per_sample_weights=scales)

    def program(*operands: ts.Value) -> ts.Value:
        return ts.embedding_bag(*operands[:3], mode=mode, weights=None if weights is None else operands[3])

    inputs = [table, indices, offsets] + ([] if weights is None else [weights])
    check = close_to(lambda: pooled(torch.Tensor.float).numpy())
    return Case(inputs, program, {"PyTorch": pooled}, check, indices.nbytes + len(indices) * table[0].nbytes)


def _broadcast_indices(indices: Array, shape: tuple[int, ...], axis: int) -> torch.Tensor:
    """`indices`, broadcast without a copy to an index for each element, as `torch.gather` needs."""
    column = as_tensor(indices).view(-1, *[1] * (len(shape) - axis - 1))
    return column.expand(*shape[:axis], -1, *shape[axis + 1 :])


def _flatten(x: Array, indices: Array) -> tuple[Array, Callable[[], Array], Callable[[], torch.Tensor]]:
    """`x` with its indexed axes merged, and functions that compute flat indices in NumPy and in PyTorch."""
    depth = indices.shape[1]
    steps = np.array(x.strides[:depth]) // x.strides[depth - 1]
    rows = x.reshape(-1, *x.shape[depth:])
    return rows, reusing(np.matmul, indices, steps), torch_op(torch.mv, indices, steps)


def _numpy_scatter(x: Array, at: Callable[[], Any], updates: Array, reduce: Any) -> Callable[[], Array]:
    out = np.empty_like(x)

    def run() -> Array:
        np.copyto(out, x)
        if reduce:
            _UFUNCS[reduce].at(out, at(), updates)
        else:
            out[at()] = updates
        return out

    return run


def _torch_index(
    x: Array, axis: int, at: Callable[[], Any], updates: Array, reduce: Any
) -> Callable[[], Any]:
    out, new = torch.empty_like(as_tensor(x)), as_tensor(updates)
    if reduce in ("min", "max"):
        return lambda: out.copy_(as_tensor(x)).index_reduce_(axis, at(), new, "a" + reduce)
    update = out.index_add_ if reduce else out.index_copy_
    return lambda: (out.copy_(as_tensor(x)), update(axis, at(), new))


def _torch_scatter(x: Array, axis: int, at: torch.Tensor, updates: Array, reduce: Any) -> Callable[[], Any]:
    if reduce in ("min", "max"):
        return torch_op(torch.scatter_reduce, x, axis, at, updates, "a" + reduce)
    return torch_op(torch.scatter_add if reduce else torch.scatter, x, axis, at, updates)


def _onnx_scatter(op: str, inputs: list[Array], reduce: Any, **attributes: int) -> Callable[[], Any] | None:
    if reduce and inputs[0].dtype == np.float16:  # ONNX Runtime lacks these, but fails only at run time.
        return None
    return onnx_op(op, inputs, [inputs[0].dtype], reduction=reduce or "none", **attributes)


def _scatter_check(x: Array, at: Callable[[], Any], updates: Array, reduce: Any) -> Check:
    """A check against NumPy's scatter, with 16-bit floats summed in float32."""
    wide = np.float32 if x.itemsize == 2 and is_float(x.dtype) else x.dtype

    def reference() -> Array:
        run = _numpy_scatter(x.astype(wide, copy=False), at, updates.astype(wide, copy=False), reduce)
        return run().astype(x.dtype, copy=False)

    return same_as(reference)
