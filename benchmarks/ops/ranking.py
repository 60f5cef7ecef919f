"""`topk`, and `score` on its own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import tensorsift as ts
from benchmarks.case import Case, close_to
from benchmarks.data import is_float
from benchmarks.peers import onnx_op, reusing, torch_op
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor


def topk(x: Array, k: int, axis: int, largest: bool = True) -> Case:
    peers = {
        "NumPy": functools.partial(_numpy_topk, x, k, axis, largest),
        "PyTorch": torch_op(torch.topk, x, k, axis, largest),
        "ONNX Runtime": onnx_op("TopK", [x, np.array([k])], [x.dtype, np.int64], axis=axis, largest=largest),
    }
    if k == 1:
        peers["NumPy argmax"] = functools.partial(x.argmax if largest else x.argmin, axis)
        peers["PyTorch max"] = torch_op(torch.max if largest else torch.min, x, axis)
    elif 4 * k >= x.shape[axis]:
        peers["NumPy argsort"] = lambda: np.take_along_axis(x, _widen(x).argsort(axis), axis)
        peers["PyTorch sort"] = torch_op(torch.sort, x, axis, largest)
    program = functools.partial(ts.topk, k=k, axis=axis, largest=largest)
    return Case([x], program, peers, functools.partial(_is_topk, x, k, axis, largest))


def topk_transposed(x: Array, k: int) -> Case:
    """`topk` of a transposed matrix. The peers skip the transpose, and rank along axis 0."""
    plain = topk(x, k, 0)
    return Case(
        [x],
        lambda x: ts.topk(ts.transpose(x), k),
        plain.peers,
        lambda *got: plain.check(*(result.T for result in got)),
    )


def topk_masked(x: Array, k: int, mask: Array) -> Case:
    """`topk` with a mask, along the last axis of floats. The mask must keep at least k in each row."""
    lowest = np.array(-np.inf, x.dtype)
    masked = torch_op(torch.where, mask, x, lowest)
    peers = {
        "NumPy": lambda: _numpy_topk(np.where(mask, x, lowest), k, x.ndim - 1, True),
        "PyTorch": lambda: masked().topk(k),
    }

    def check(*got: Array) -> bool:
        return _is_topk(np.where(mask, x, lowest), k, x.ndim - 1, True, *got)

    return Case([x, mask], lambda x, mask: ts.topk(x, k, mask=mask), peers, check)


def score(table: Array, queries: Array, metric: Any) -> Case:
    """The peers get precomputed norms, and expand "l2" into a matrix product, which is less accurate."""
    wide, narrow = _widen(table), queries.astype(table.dtype)
    squares = np.einsum("ij,ij->i", wide, wide), np.einsum("ij,ij->i", queries, queries)[:, None]

    def with_metric(product: Callable[[], Any], convert: Callable[[Array], Any]) -> Callable[[], Any]:
        terms = [convert(square if metric == "l2" else square**-0.5) for square in squares]

        def run() -> Any:
            scores = product()
            if metric == "l2":
                scores *= -2
                scores += terms[0]
                scores += terms[1]
            elif metric == "cosine":
                scores *= terms[0]
                scores *= terms[1]
            return scores

        return run

    exact = with_metric(reusing(np.matmul, queries, wide.T), np.asarray)
    peers = {
        "NumPy": exact if wide is table else None,
        "PyTorch": with_metric(torch_op(torch.mm, narrow, table.T), as_tensor),
    }
    return Case([table, queries], functools.partial(ts.score, metric=metric), peers, close_to(exact))


def _widen(x: Array) -> Array:
    return as_tensor(x).float().numpy() if x.itemsize == 2 and is_float(x.dtype) else x


def _numpy_topk(x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    """`topk` by `argpartition`, which leaves ties in any order."""
    wide, before = _widen(x), (slice(None),) * axis
    at = np.argpartition(wide, -k if largest else k - 1, axis)[
        *before, slice(-k, None) if largest else slice(k)
    ]
    order = np.take_along_axis(wide, at, axis).argsort(axis)
    at = np.take_along_axis(at, np.flip(order, axis) if largest else order, axis)
    return np.take_along_axis(x, at, axis), at


def _is_topk(x: Array, k: int, axis: int, largest: bool, values: Array, indices: Array) -> bool:
    """Whether each selected element ranks before the next, and exactly k - 1 rank before the last."""
    if values.tobytes() != np.take_along_axis(x, indices, axis).tobytes():
        return False
    keys = np.where(np.isnan(wide), np.inf, wide) if is_float((wide := _widen(x)).dtype) else x
    keys, at = np.moveaxis(keys, axis, -1), np.moveaxis(indices, axis, -1)
    picked = np.take_along_axis(keys, at, -1)

    def ranks_before(key: Array, position: Array, other: Array, other_position: Array) -> Array:
        return (key > other if largest else key < other) | (key == other) & (position < other_position)

    ahead = ranks_before(keys, np.arange(keys.shape[-1]), picked[..., -1:], at[..., -1:])
    in_order = ranks_before(picked[..., :-1], at[..., :-1], picked[..., 1:], at[..., 1:]).all()
    return at.shape[-1] == k and in_order and np.count_nonzero(ahead) == at.size // k * (k - 1)
