"""Keys, chains of arithmetic, reductions and batched scores."""

import functools
from collections.abc import Callable
from typing import Any

import numexpr
import numpy as np
import pandas as pd
import torch

import tensorsift as ts
from benchmarks.case import Case, close_to, same_as
from benchmarks.data import BFLOAT16, empty, is_float
from benchmarks.peers import reusing
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor
from tensorsift_kernels.scheduling import usable_cores

numexpr.set_num_threads(usable_cores())

_TORCH_REDUCTIONS = {
    "sum": torch.sum,
    "min": torch.amin,
    "max": torch.amax,
    "any": torch.any,
    "all": torch.all,
}


def index_of(keys: Array, wanted: Array) -> Case:
    """The keys are distinct. Every contender builds its table, or sorts, on each call.

    The slice hides from the server that the keys are stored, so it keeps no index. `isin` does the same.
    """

    def by_sorting() -> Array:
        order = keys.argsort()
        rows = order.take(keys.searchsorted(wanted, sorter=order), mode="clip")
        return np.where(keys[rows] == wanted, rows, -1)

    peers = {"pandas": lambda: pd.Index(keys, copy=False).get_indexer(wanted), "NumPy": by_sorting}
    check = same_as(lambda: np.where((rows := peers["pandas"]()) < 0, np.iinfo(np.int64).max, rows))
    return Case([keys, wanted], lambda keys, wanted: ts.index_of(keys[:], wanted), peers, check)


def isin(x: Array, values: Array) -> Case:
    peers = {"pandas": lambda: pd.Index(x, copy=False).isin(values), "NumPy": lambda: np.isin(x, values)}
    return Case([x, values], lambda x, values: ts.isin(x, values[:]), peers, same_as(peers["pandas"]))


def chain(text: str, program: Callable[..., Any], in_place: Callable[..., Any], *inputs: Array) -> Case:
    """`text` is for NumExpr, and `in_place(out, *inputs)` for PyTorch, which then allocates nothing."""
    out, names = empty(inputs[0].shape, inputs[0].dtype), dict(zip("abc", inputs, strict=False))
    torch_run = functools.partial(in_place, *map(as_tensor, (out, *inputs)))
    peers: dict[str, Any] = {"PyTorch": torch_run}
    if out.dtype in (np.float32, np.float64):
        scalars = {"half": out.dtype.type(0.5)}  # A literal would make NumExpr compute in float64.
        peers["NumExpr"] = lambda: numexpr.evaluate(text, names | scalars, out=out)
    return Case(inputs, program, peers, close_to(lambda: torch_run().double().numpy()))


def _wide(x: Array) -> Array:
    return x.astype(np.float64) if is_float(x.dtype) else x


def reduce(name: str, x: Array, axis: int | None) -> Case:
    source, function = as_tensor(x), _TORCH_REDUCTIONS[name]
    peers = {
        "NumPy": None if x.dtype == BFLOAT16 else functools.partial(getattr(x, name), axis),
        "PyTorch": functools.partial(function, source, *([] if axis is None else [axis])),
    }
    if name == "sum" and is_float(x.dtype):
        check = close_to(lambda: x.sum(axis, np.float64) if x.itemsize > 2 else _wide(x).sum(axis))
    else:
        check = same_as(lambda: getattr(x, name)(axis))
    return Case([x], lambda x: getattr(ts, name)(x, axis), peers, check)


def cumsum(x: Array, axis: int) -> Case:
    peers = {
        "NumPy": None if x.dtype == BFLOAT16 else reusing(np.cumsum, x, axis),
        "PyTorch": reusing(torch.cumsum, as_tensor(x), axis),
    }
    check = (close_to if is_float(x.dtype) else same_as)(lambda: _wide(x).cumsum(axis))
    return Case([x], lambda x: ts.cumsum(x, axis), peers, check)


def rerank(table: Array, candidates: Array, queries: Array) -> Case:
    rows = reusing(torch.index_select, as_tensor(table), 0, as_tensor(candidates).reshape(-1))
    peers = {
        "PyTorch": lambda: torch.bmm(rows().reshape(*candidates.shape, -1), as_tensor(queries)[..., None])[
            ..., 0
        ],
        "NumPy": lambda: (table[candidates] @ queries[..., None])[..., 0],
    }
    return Case(
        [table, candidates, queries],
        lambda table, candidates, queries: ts.score(ts.gather(table, candidates), queries),
        peers,
        close_to(peers["NumPy"]),
    )
