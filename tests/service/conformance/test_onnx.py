"""ONNX's own node cases."""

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


OPS = {
    "Compress": compress,
    "Gather": ts.gather,
    "GatherElements": ts.gather_elements,
    "GatherND": ts.gather_nd,
    "NonZero": ts.nonzero,
    "TopK": lambda x, k, axis=-1, largest=1, sorted=1: ts.topk(x, k.reshape(()), axis, largest=bool(largest)),
    "Where": ts.where,
}
# Importing a module registers its cases. `collect_testcases` would import every op's, which takes 15 s.
for op in OPS:
    importlib.import_module(f"{onnx_cases.__name__}.{op.lower()}")
CASES = [
    case for case in onnx_cases._NodeTestCases if [n.op_type in OPS for n in case.model.graph.node] == [True]
]


def test_every_case_was_found():
    assert len(CASES) == 26


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(c, case):
    (node,), ((inputs, expected),) = case.model.graph.node, case.data_sets
    attributes = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
    got = c.run(OPS[node.op_type](*map(np.asarray, inputs), **attributes))
    for one, wanted in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
        assert_same(one, wanted)
