"""ONNX's own test cases for the ops that tensorsift shares with it."""

import collections
import importlib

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
}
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
    importlib.import_module(f"{onnx_cases.__name__}.{op.lower()}")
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
    }


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNSUPPORTED_REDUCTIONS])
def test_case(run, name):
    ((_, expected),) = CASES[name].data_sets
    got = run(program_of(CASES[name]))
    for array, wanted in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
        assert_same(array, wanted)


@pytest.mark.parametrize(("name", "reduction"), UNSUPPORTED_REDUCTIONS.items())
def test_an_unsupported_reduction_is_refused(name, reduction):
    with pytest.raises(ts.InvalidArgument, match=f"reduce is '{reduction}'; use one of") as caught:
        program_of(CASES[name])
    assert caught.value.reason == "BAD_ARGUMENT"
