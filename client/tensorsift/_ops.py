"""The op functions, which build lazy values and do no I/O.

Negative axes and indices count from the end, except in `embedding_bag`. `index_dtype` is int64 or int32. In
the examples, `c` is a client.
"""

from collections.abc import Iterable, Mapping, Set
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensorsift._arguments import bad_argument, check_integer, check_real
from tensorsift._shared.dtypes import code_of
from tensorsift._values import Message, Node, Operand, Selection, Value, build, build_pair, check_integers
from tensorsift.v1 import ops_pb2

ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
Reduce: TypeAlias = Literal["add", "min", "max"] | None

_REDUCES = {None: 0, "add": ops_pb2.REDUCE_ADD, "min": ops_pb2.REDUCE_MIN, "max": ops_pb2.REDUCE_MAX}
_MODES = {"sum": ops_pb2.POOLING_SUM, "mean": ops_pb2.POOLING_MEAN, "max": ops_pb2.POOLING_MAX}
METRICS = {"dot": ops_pb2.METRIC_DOT, "cosine": ops_pb2.METRIC_COSINE, "l2": ops_pb2.METRIC_L2}


def cond_take(x: Operand, mask: Operand, *, index_dtype: DTypeLike = "int64") -> Selection:
    """Select the elements of `x` where `mask` is true, with their flat indices.

    `mask` has exactly the shape of `x`. Both results are 1-D, in row-major order.

    >>> c.run(ts.cond_take([[1, 2], [3, 4]], [[True, False], [False, True]]))
    (array([1, 4]), array([0, 3]))
    """
    return Selection(*build_pair("cond_take", {"x": x, "mask": mask}, index_dtype=code_of(index_dtype)))


def nonzero(x: Operand, *, tolerance: float = 0.0, index_dtype: DTypeLike = "int64") -> Value:
    """Find the coordinates of the nonzero elements of `x`, as a tensor of shape `[rank, count]`.

    Floats whose magnitude is below `tolerance` count as zero. NaN is nonzero.

    >>> c.run(ts.nonzero([[0.0, 2.0], [1e-9, -1.0]], tolerance=1e-6))
    array([[0, 1],
           [1, 1]])
    """
    return build(
        "nonzero", {"x": x}, tolerance=check_real("tolerance", tolerance), index_dtype=code_of(index_dtype)
    )


def where(condition: Operand, x: Operand, y: Operand) -> Value:
    """Choose from `x` where `condition` is true, and from `y` elsewhere. All three broadcast.

    >>> c.run(ts.where([True, False], np.float32([1, 2]), -np.inf))
    array([  1., -inf], dtype=float32)
    """
    return build("where", {"condition": condition, "x": x, "y": y})


def where_grad(
    condition: Operand, grad: Operand, x_shape: "ShapeLike | Operand", y_shape: "ShapeLike | Operand"
) -> tuple[Value, Value]:
    """Compute the gradients of `where` with respect to `x` and `y`, from the gradient `grad` of its result.

    Each is `grad` where that operand was chosen and 0 elsewhere, summed over the axes that the operand was
    broadcast along. `x_shape` and `y_shape` are tuples, or tensors whose shapes are used.

    >>> c.run(ts.where_grad([True, False, False], [1.0, 2.0, 3.0], (3,), ()))
    (array([1., 0., 0.]), array(5.))
    """
    operands: dict[str, Any] = {"condition": condition, "grad": grad}
    fields = {}
    for side, shape in (("x", x_shape), ("y", y_shape)):
        if isinstance(shape, Value):
            operands[f"{side}_like"] = shape
        else:
            extents = check_integers(f"{side}_shape", getattr(shape, "shape", shape))
            fields[f"{side}_shape"] = Message([("extents", extents)])
    return build_pair("where_grad", operands, **fields)


def gather(x: Operand, indices: Operand, axis: Operand = 0, *, fill: "Operand | None" = None) -> Value:
    """Take the slices of `x` at `indices` along `axis`, as `np.take` does.

    An index out of bounds fails the call, or if the scalar `fill` is given, yields that value.

    >>> c.run(ts.gather([10, 20, 30], [-1, 0, 7], fill=0))
    array([30, 10,  0])
    """
    if fill is None and type(axis) is int and not axis:  # A look-up, for which every microsecond counts.
        return Value((Node("gather", ("x", "indices"), (x, indices), (("axis", 0),), 1), 0))
    operands = {"x": x, "indices": indices}
    if fill is not None:
        operands["fill"] = fill
    return build("gather", operands, **_integer_or_operand("axis", axis, 32, operands))


def gather_nd(x: Operand, indices: Operand, batch_dims: int = 0) -> Value:
    """Take the slices of `x` at the coordinates in the last axis of `indices`, as ONNX's GatherND does.

    The first `batch_dims` axes are batch axes, whose extents are equal in `x` and `indices`.

    >>> c.run(ts.gather_nd([[0, 1, 2], [3, 4, 5]], [[1, 2], [0, 1]]))
    array([5, 1])
    """
    return build(
        "gather_nd", {"x": x, "indices": indices}, batch_dims=check_integer("batch_dims", batch_dims, 32)
    )


def gather_elements(x: Operand, indices: Operand, axis: int = 0) -> Value:
    """Take one element of `x` for each index, as ONNX's GatherElements and `torch.gather` do.

    The result has the shape of `indices`. For a matrix and `axis=1`, `out[i, j] = x[i, indices[i, j]]`.

    >>> c.run(ts.gather_elements([[1, 2], [3, 4]], [[1], [0]], axis=1))
    array([[2],
           [3]])
    """
    return build("gather_elements", {"x": x, "indices": indices}, axis=check_integer("axis", axis, 32))


def gather_ragged(values: Operand, starts: Operand, lengths: Operand) -> tuple[Value, Value]:
    """Take the runs `values[start : start + length]`. Returns them joined, and where each begins in that.

    >>> c.run(ts.gather_ragged([10, 11, 12, 13, 14], [3, 0], [2, 1]))
    (array([13, 14, 10]), array([0, 2]))
    """
    return build_pair("gather_ragged", {"values": values, "starts": starts, "lengths": lengths})


def index_of(keys: Operand, wanted: Operand) -> Value:
    """Find the first row of `keys` that equals each wanted key. The server keeps an index of stored keys.

    `keys` is `[n]` integers, or `[n, w]` for keys of `w` integers, which are then the last axis of `wanted`.
    A missing key gets the largest int64, so a later `gather` fails or gives its `fill`.

    >>> at = ts.index_of([70, 50, 90], [90, 60, 70])
    >>> c.run(ts.gather([0.7, 0.5, 0.9], at, fill=np.nan))
    array([0.9, nan, 0.7])
    """
    return build("index_of", {"keys": keys, "wanted": wanted})


def isin(x: Operand, values: "Operand | Set[Any]") -> Value:
    """Test whether each element of `x` equals any of `values`, as `np.isin` does. They may also be a set.

    >>> c.run(ts.isin([3, 1, 4, 1], {1, 5}))
    array([False,  True, False,  True])
    """
    return build("isin", {"x": x, "values": list(values) if isinstance(values, Set) else values})


def topk(
    x: Operand,
    k: Operand,
    axis: Operand = -1,
    *,
    largest: bool = True,
    mask: "Operand | None" = None,
    exclude: "Operand | None" = None,
    index_dtype: DTypeLike = "int64",
) -> Selection:
    """Select the `k` largest elements along `axis`, largest first, with their indices.

    With `largest=False`, select the smallest, smallest first. Ties go to the lower index, and NaN ranks above
    every number.

    `mask` broadcasts to `x`, and excludes the elements where it is false. `k` may then exceed the axis, and
    the result is cut to the most elements that any row keeps. Rows with fewer are padded with the worst
    value and the largest index that `index_dtype` holds.

    `exclude` lists elements to leave out in the same way, as coordinates `[p, rank]`, or as `[p]` if `x` has
    one axis. The index that `index_of` gives for a missing key is ignored there.

    >>> c.run(ts.topk([5, 9, 7, 1], 2))
    (array([9, 7]), array([1, 2]))
    >>> c.run(ts.topk([5, 9, 7, 1], 3, mask=[True, False, False, True]).indices)
    array([0, 3])
    >>> c.run(ts.topk([5, 9, 7, 1], 2, exclude=[1]).values)
    array([7, 5])
    """
    operands = {"x": x} if mask is None else {"x": x, "mask": mask}
    if exclude is not None:
        operands["exclude"] = exclude
    fields = _integer_or_operand("k", k, 64, operands) | _integer_or_operand("axis", axis, 32, operands)
    fields |= {"smallest": not largest, "index_dtype": code_of(index_dtype)}
    return Selection(*build_pair("topk", operands, **fields))


def scatter(x: Operand, indices: Operand, updates: Operand, axis: int = 0, *, reduce: Reduce = None) -> Value:
    """Return `x` with `updates` written to the slices that `gather(x, indices, axis)` would read.

    `updates` broadcasts to the shape of that gather. Among duplicate indices the last update wins, unless
    `reduce` is "add", "min" or "max", which combine every update with the old value.

    If `x` is a stored tensor and the result is stored under its name, the server updates it in place.

    >>> counts = c.put("counts", [0, 0, 0])
    >>> c.get(c.put("counts", ts.scatter(counts, [2, 0, 2], 1, reduce="add")).name)
    array([1, 0, 2])
    """
    operands = {"x": x, "indices": indices, "updates": updates}
    axis = check_integer("axis", axis, 32)
    return build("scatter", operands, axis=axis, reduce=enum_value("reduce", reduce, _REDUCES))


def scatter_nd(x: Operand, indices: Operand, updates: Operand, *, reduce: Reduce = None) -> Value:
    """Return `x` with `updates` written to the slices that `gather_nd(x, indices)` would read.

    Broadcasting, duplicates, `reduce` and updates in place are as for `scatter`.

    >>> c.run(ts.scatter_nd([[0, 0], [0, 0]], [[1, 0]], [7]))
    array([[0, 0],
           [7, 0]])
    """
    operands = {"x": x, "indices": indices, "updates": updates}
    return build("scatter_nd", operands, reduce=enum_value("reduce", reduce, _REDUCES))


def scatter_elements(
    x: Operand, indices: Operand, updates: Operand, axis: int = 0, *, reduce: Reduce = None
) -> Value:
    """Return `x` with `updates` written to the elements that `gather_elements(x, indices, axis)` would read.

    Broadcasting, duplicates, `reduce` and updates in place are as for `scatter`.

    >>> c.run(ts.scatter_elements([[1, 5], [3, 4]], [[1], [0]], 4, axis=1, reduce="max"))
    array([[1, 5],
           [4, 4]])
    """
    operands = {"x": x, "indices": indices, "updates": updates}
    reduce_code = enum_value("reduce", reduce, _REDUCES)
    return build("scatter_elements", operands, axis=check_integer("axis", axis, 32), reduce=reduce_code)


def embedding_bag(
    table: Operand,
    indices: Operand,
    offsets: Operand,
    *,
    mode: Literal["sum", "mean", "max"] = "sum",
    weights: "Operand | None" = None,
    padding_idx: int | None = None,
) -> Value:
    """Reduce each bag of rows of `table` to one row, as PyTorch's `embedding_bag` does.

    Bag `b` is `indices[offsets[b]:offsets[b + 1]]`, and the last bag ends with `indices`. An empty bag gives
    zeros. `weights` has a factor for each index, and needs `mode="sum"`. Indices that equal `padding_idx` are
    skipped, and no other index may be negative.

    >>> c.run(ts.embedding_bag([[1.0, 2.0], [3.0, 6.0]], [0, 1, 1], [0, 2], mode="mean"))
    array([[2., 4.],
           [3., 6.]])
    >>> c.run(ts.embedding_bag([[1.0, 2.0], [3.0, 6.0]], [0, -1], [0], padding_idx=-1))
    array([[1., 2.]])
    """
    operands = {"table": table, "indices": indices, "offsets": offsets}
    if weights is not None:
        operands["weights"] = weights
    padding = {} if padding_idx is None else {"padding_idx": check_integer("padding_idx", padding_idx)}
    return build("embedding_bag", operands, mode=enum_value("mode", mode, _MODES), **padding)


def score(table: Operand, queries: Operand, *, metric: Literal["dot", "cosine", "l2"] = "dot") -> Value:
    """Score each row of `table` against each query, by dot product, cosine or squared distance ("l2").

    `table` is `[n, d]`. `queries` of shape `[d]` give `[n]` scores, and `[q, d]` give `[q, n]`. A table
    `[q, m, d]` has rows for each query, and gives `[q, m]`. A row with a NaN or an infinity gets the worst
    score, and a query with one is refused.

    If only a `topk` reads the scores, the two run as one scan that never holds all the scores in memory. Rows
    `[q, m, d]` that a `gather` picks are scored where they are.

    >>> points = np.float32([[0, 0], [3, 4], [1, 1]])
    >>> c.run(ts.topk(ts.score(points, [3, 3], metric="l2"), 2, largest=False))
    (array([1., 8.], dtype=float32), array([1, 2]))
    """
    return build("score", {"table": table, "queries": queries}, metric=enum_value("metric", metric, METRICS))


def isclose(x: Operand, y: Operand, tolerance: float) -> Value:
    """Test `x == y or abs(x - y) < tolerance` for each element. `x` and `y` broadcast.

    >>> c.run(ts.isclose([1.0, 1.25, 2.0], 1.0, 0.5))
    array([ True,  True, False])
    """
    return build("isclose", {"x": x, "y": y}, tolerance=check_real("tolerance", tolerance))


def cast(x: Operand, dtype: DTypeLike) -> Value:
    """Convert `x` to `dtype`.

    A cast to floats rounds to nearest. A cast to integers truncates, and refuses NaN and values out of range.

    >>> c.run(ts.cast([1.9, -1.9], "int8"))
    array([ 1, -1], dtype=int8)
    """
    return build("cast", {"x": x}, dtype=code_of(dtype))


def reshape(x: Operand, shape: ShapeLike) -> Value:
    """Arrange the elements of `x` in `shape`, in row-major order. One extent may be -1, and is then inferred.

    >>> c.run(ts.reshape([[1, 2], [3, 4]], -1))
    array([1, 2, 3, 4])
    """
    return build("reshape", {"x": x}, shape=check_integers("shape", shape))


def transpose(x: Operand, axes: Iterable[SupportsIndex] | None = None) -> Value:
    """Permute the axes of `x` into the order `axes`, or by default reverse them.

    >>> c.run(ts.transpose([[1, 2]]))
    array([[1],
           [2]])
    """
    return build("transpose", {"x": x}, axes=() if axes is None else check_integers("axes", axes, 32))


def concat(values: Iterable[Operand], axis: int = 0) -> Value:
    """Join `values` along `axis`.

    If the first is a stored tensor, `axis` is 0 and the result is stored under the same name, the server
    appends in place.

    >>> log = c.put("log", [1, 2])
    >>> c.put("log", ts.concat([log, [3]])).shape
    (3,)
    """
    if isinstance(values, Value) or not isinstance(values, Iterable):
        raise bad_argument("values", values, "a list of tensors")
    parts = list(values)
    fields = (("axis", check_integer("axis", axis, 32)),)
    return Value((Node("concat", ("values",) * len(parts), parts, fields, 1), 0))


def full(shape: ShapeLike, value: Operand, dtype: DTypeLike) -> Value:
    """Create a tensor filled with `value`. The server builds it, so only `value` is sent.

    >>> c.run(ts.full(3, 7, "uint8"))
    array([7, 7, 7], dtype=uint8)
    """
    return build("full", {"value": value}, shape=check_integers("shape", shape), dtype=code_of(dtype))


def size(x: Operand, axis: int | None = None) -> Value:
    """Count the elements of `x`, or give the extent of `axis`, as an int64 scalar.

    >>> c.run(ts.size(ts.nonzero([0, 7, 7]), 1))
    array(2)
    """
    return build("size", {"x": x}, **({} if axis is None else {"axis": check_integer("axis", axis, 32)}))


def arange(n: Operand) -> Value:
    """Create the int64s from 0 up to `n`, which may be a lazy scalar.

    >>> c.run(ts.arange(ts.size([5, 5, 5])))
    array([0, 1, 2])
    """
    return build("arange", {"count": n})


def _integer_or_operand(name: str, argument: Any, bits: int, operands: dict[str, Any]) -> dict[str, int]:
    """The field `name` for a constant integer. A tensor is instead added to `operands`, as NAME_from."""
    if type(argument) is int or np.isscalar(argument) or argument is None:
        return {name: check_integer(name, argument, bits)}
    operands[f"{name}_from"] = argument
    return {}


def enum_value(label: str, argument: str | None, choices: Mapping[Any, int]) -> int:
    if not isinstance(argument, str | None) or argument not in choices:
        raise bad_argument(label, argument, f"one of {list(choices)}")
    return choices[argument]
