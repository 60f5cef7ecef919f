"""Faults in ranking that the conformance tests must catch on the PTX runner."""

import pytest

from tests.cuda.planting import assert_caught

TIES = "tests/kernels/test_topk.py::test_order_and_ties_do_not_matter[ptx-constant]"

FAULTS = {
    # Keys alone are compared, so ties fall in whatever order they were met.
    "wrong tie order": (
        "ops/topk/packed_keys.py",
        'b.icmp_unsigned("<", x, y)',
        'b.icmp_unsigned("<", b.lshr(x, x.type(31)), b.lshr(y, y.type(31)))',
        TIES,
    ),
    "ties cut at the wrong index": (
        "ops/topk/radix_select.py",
        "state[digit.field] |= chosen << digit.shift",
        "state[digit.field] |= chosen - (digit.field == _INDEX and chosen > 0) << digit.shift",
        TIES,
    ),
    "zeros that do not tie": (
        "ops/topk/keys.py",
        "bits = -magnitude if",
        "bits = ~magnitude if",
        "tests/kernels/test_topk.py::test_every_dtype_ranks_awkward_values[ptx-float32-True]",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_catches(tmp_path, fault):
    assert_caught(tmp_path, *FAULTS[fault])
