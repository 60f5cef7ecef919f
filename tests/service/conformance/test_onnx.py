"""ONNX's own test cases for the ops that tensorsift shares with it."""

import collections
import functools
import importlib
import operator

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as onnx_cases

import tensorsift as ts
from tests.support.arrays import assert_same


def compress(x, condition, axis=None):
    if axis is not None:
        return ts.gather(x, ts.nonzero(condition)[0], axis)
    return ts.cond_take(x.reshape(-1)[: len(condition)], condition)[0]


def with_onnx_reduction(scatter):
    """`scatter`, taking ONNX's `reduction` attribute in place of `reduce`."""

    def build(*operands, reduction=b"none", **attributes):
        return scatter(*operands, reduce=None if reduction == b"none" else reduction.decode(), **attributes)

    return build


def value(x):
    """An array as a lazy value, whose operators build nodes."""
    return ts.cast(x, x.dtype)


def by_operator(function):
    return lambda x, *others: function(value(x), *others)


def divide(x, y):
    """`/` takes floats. ONNX's division of integers truncates, as a cast does."""
    if x.dtype.kind == "f":
        return value(x) / y
    return ts.cast(ts.cast(x, "float64") / ts.cast(y, "float64"), x.dtype)


def reduction(function):
    def build(x, axes=(), keepdims=1, noop_with_empty_axes=0):
        return function(x, axes if len(axes) or noop_with_empty_axes else None, keepdims)

    return build


def cumsum(x, axis, exclusive=0, reverse=0):
    along = (slice(None),) * (int(axis) % x.ndim) + (slice(None, None, -1 if reverse else 1),)
    sums = ts.cast(ts.cumsum(value(x)[along], int(axis)), x.dtype)[along]
    return sums - x if exclusive else sums


def count_up(start, limit, delta, stash_type=None):
    count = int(np.ceil((float(limit) - float(start)) / float(delta)))
    return ts.cast(ts.arange(count), start.dtype) * delta + start


def shift(x, y, direction):
    return value(x) << y if direction == b"LEFT" else value(x) >> y


def of_many(function):
    return lambda first, *others: functools.reduce(function, others, value(first))


#: For each ONNX op, a function from its inputs and attributes to the equivalent lazy values.
OPS = {
    "Compress": compress,
    "Gather": ts.gather,
    "GatherElements": ts.gather_elements,
    "GatherND": ts.gather_nd,
    "NonZero": ts.nonzero,
    "Scatter": ts.scatter_elements,  # The deprecated name of ScatterElements.
    "ScatterElements": with_onnx_reduction(ts.scatter_elements),
    "ScatterND": with_onnx_reduction(ts.scatter_nd),
    "TopK": lambda x, k, axis=-1, largest=1, sorted=1: ts.topk(x, k.reshape(()), axis, largest=bool(largest)),
    "Where": ts.where,
    "Add": of_many(operator.add),
    "Sub": of_many(operator.sub),
    "Mul": of_many(operator.mul),
    "Div": divide,
    "Sum": of_many(operator.add),
    "Min": of_many(ts.minimum),
    "Max": of_many(ts.maximum),
    "Neg": by_operator(operator.neg),
    "Abs": by_operator(abs),
    "Sqrt": ts.sqrt,
    "Exp": ts.exp,
    "Log": ts.log,
    **dict.fromkeys(["And", "BitwiseAnd"], of_many(operator.and_)),
    **dict.fromkeys(["Or", "BitwiseOr"], of_many(operator.or_)),
    **dict.fromkeys(["Xor", "BitwiseXor"], of_many(operator.xor)),
    **dict.fromkeys(["Not", "BitwiseNot"], by_operator(operator.invert)),
    "ReduceSum": reduction(ts.sum),
    "ReduceMin": reduction(ts.min),
    "ReduceMax": reduction(ts.max),
    "BitShift": shift,
    "CumSum": cumsum,
    "Size": ts.size,
    "Range": count_up,
}
_MODULES = {"And": "and_", "Or": "or_", "Not": "not_", "Range": "rangeop"}
#: Their results are compared within the case's own tolerance, and all others bit for bit.
ROUNDED = ("Exp", "Log", "ReduceSum")
#: ONNX gives the extreme of nothing a value. Here it is refused, as in NumPy.
EMPTY_EXTREMES = ["test_reduce_min_empty_set", "test_reduce_max_empty_set", "test_reduce_max_empty_set_bool"]
#: The cases whose reduction tensorsift lacks, and that reduction.
UNSUPPORTED_REDUCTIONS = {
    "test_scatter_elements_mean": "mean",
    "test_scatter_elements_mean_integer": "mean",
    "test_scatter_elements_with_reduction_mul": "mul",
    "test_scatternd_mean": "mean",
    "test_scatternd_mean_integer": "mean",
    "test_scatternd_multiply": "mul",
}

# Importing a module registers its cases. `collect_testcases` would import every op's, which takes 15 s.
for op in OPS:
    with np.errstate(divide="ignore"):
        importlib.import_module(f"{onnx_cases.__name__}.{_MODULES.get(op, op.lower())}")
CASES = {
    case.name: case
    for case in onnx_cases._NodeTestCases
    if [node.op_type in OPS for node in case.model.graph.node] == [True]
}


def program_of(case):
    (node,), ((inputs, _),) = case.model.graph.node, case.data_sets
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return OPS[node.op_type](*map(np.asarray, inputs), **attributes)


def test_every_case_was_found():
    """The cases come from a private list of ONNX's. Were it empty, pytest would skip `test_case`."""
    assert collections.Counter(case.model.graph.node[0].op_type for case in CASES.values()) == {
        "Compress": 5,
        "Gather": 4,
        "GatherElements": 3,
        "GatherND": 4,
        "NonZero": 1,
        "Scatter": 2,
        "ScatterElements": 9,
        "ScatterND": 10,
        "TopK": 7,
        "Where": 2,
        "Add": 8,
        "Sub": 9,
        "Mul": 9,
        "Div": 10,
        "Sum": 3,
        "Min": 14,
        "Max": 14,
        "Neg": 2,
        "Abs": 1,
        "Sqrt": 2,
        "Exp": 2,
        "Log": 2,
        "And": 8,
        "Or": 8,
        "Xor": 8,
        "Not": 3,
        "BitwiseAnd": 4,
        "BitwiseOr": 4,
        "BitwiseXor": 4,
        "BitwiseNot": 3,
        "BitShift": 28,
        "ReduceSum": 12,
        "ReduceMin": 10,
        "ReduceMax": 11,
        "CumSum": 9,
        "Size": 2,
        "Range": 4,
    }


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in [*UNSUPPORTED_REDUCTIONS, *EMPTY_EXTREMES]]
)
def test_case(run, name):
    ((_, expected),) = CASES[name].data_sets
    got = run(program_of(CASES[name]))
    for array, wanted in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
        if CASES[name].model.graph.node[0].op_type in ROUNDED:
            np.testing.assert_allclose(array, wanted, CASES[name].rtol, CASES[name].atol, strict=True)
        else:
            assert_same(array, wanted)


@pytest.mark.parametrize("name", EMPTY_EXTREMES)
def test_the_extreme_of_nothing_is_refused(c, name):
    with pytest.raises(ts.InvalidArgument) as caught:
        c.run(program_of(CASES[name]))
    assert caught.value.reason == "EMPTY_REDUCTION"


@pytest.mark.parametrize(("name", "reduction"), UNSUPPORTED_REDUCTIONS.items())
def test_an_unsupported_reduction_is_refused(name, reduction):
    with pytest.raises(ts.InvalidArgument, match=f"reduce is '{reduction}'; use one of") as caught:
        program_of(CASES[name])
    assert caught.value.reason == "BAD_ARGUMENT"
