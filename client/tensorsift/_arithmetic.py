"""The op functions for arithmetic and reductions. Operators such as `+` are methods of `Value`.

They follow NumPy, but never promote a dtype. A reduction's `axis` is an integer, a tuple, or None for all.
"""

from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

from numpy.typing import DTypeLike

from tensorsift._arguments import check_integer
from tensorsift._shared.dtypes import code_of
from tensorsift._values import Message, Operand, Value, build, check_integers
from tensorsift.v1 import ops_pb2 as pb

Axes: TypeAlias = SupportsIndex | Iterable[SupportsIndex] | None


def minimum(x: Operand, y: Operand) -> Value:
    """Take the smaller of each pair of elements, or NaN if either is. `x` and `y` broadcast.

    >>> c.run(ts.minimum([1.0, 5.0, np.nan], 2))
    array([ 1.,  2., nan])
    """
    return build("binary", {"x": x, "y": y}, function=pb.BINARY_FUNCTION_MINIMUM)


def maximum(x: Operand, y: Operand) -> Value:
    """Take the larger of each pair of elements, or NaN if either is. `x` and `y` broadcast.

    >>> c.run(ts.maximum([-3, 4], 0))
    array([0, 4])
    """
    return build("binary", {"x": x, "y": y}, function=pb.BINARY_FUNCTION_MAXIMUM)


def sqrt(x: Operand) -> Value:
    """Compute the square root of each float.

    >>> c.run(ts.sqrt([9.0, -1.0]))
    array([ 3., nan])
    """
    return build("unary", {"x": x}, function=pb.UNARY_FUNCTION_SQRT)


def exp(x: Operand) -> Value:
    """Compute the exponential of each float, within 2 units in the last place.

    >>> c.run(ts.exp([0.0, -np.inf]))
    array([1., 0.])
    """
    return build("unary", {"x": x}, function=pb.UNARY_FUNCTION_EXP)


def log(x: Operand) -> Value:
    """Compute the natural logarithm of each float, within 2 units in the last place.

    >>> c.run(ts.log([1.0, 0.0]))
    array([  0., -inf])
    """
    return build("unary", {"x": x}, function=pb.UNARY_FUNCTION_LOG)


def sum(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Value:
    """Add up the elements along `axis`. Bools and integers give 64 bits.

    Floats add up in float64, and are rounded once, to their own dtype or to the float `dtype`.

    >>> c.run(ts.sum([[True, True], [False, True]], axis=1))
    array([2, 1])
    """
    rounding = {} if dtype is None else {"dtype": code_of(dtype)}
    return _reduction(pb.REDUCTION_FUNCTION_SUM, x, axis, keepdims, **rounding)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Value:
    """Find the smallest element along `axis`, or NaN if there is one. An empty axis is refused.

    >>> c.run(ts.min([[4, 2], [1, 3]], axis=0))
    array([1, 2])
    """
    return _reduction(pb.REDUCTION_FUNCTION_MIN, x, axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Value:
    """Find the largest element along `axis`, or NaN if there is one. An empty axis is refused.

    >>> c.run(ts.max([[4, 2], [1, 3]], axis=1, keepdims=True))
    array([[4],
           [3]])
    """
    return _reduction(pb.REDUCTION_FUNCTION_MAX, x, axis, keepdims)


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Value:
    """Test whether any element along `axis` is nonzero.

    >>> c.run(ts.any([[0, 7], [0, 0]], axis=1))
    array([ True, False])
    """
    return _reduction(pb.REDUCTION_FUNCTION_ANY, x, axis, keepdims)


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Value:
    """Test whether every element along `axis` is nonzero.

    >>> c.run(ts.all([[1, 7], [1, 0]]))
    array(False)
    """
    return _reduction(pb.REDUCTION_FUNCTION_ALL, x, axis, keepdims)


def cumsum(x: Operand, axis: int = 0) -> Value:
    """Compute the running sums along `axis`, with the dtypes and the rounding of `sum`.

    >>> c.run(ts.cumsum([3, 1, 4]))
    array([3, 4, 8])
    """
    return build("cumsum", {"x": x}, axis=check_integer("axis", axis, 32))


def _reduction(function: int, x: Operand, axis: Axes, keepdims: bool, **fields: Any) -> Value:
    if axis is not None:
        fields["over"] = Message([("axes", check_integers("axis", axis, 32))])
    return build("reduction", {"x": x}, function=function, keepdims=bool(keepdims), **fields)
