"""Faults that the conformance tests must catch on the PTX runner."""

import pytest

from tests.cuda.planting import assert_caught

COMPACTION = "tests/kernels/test_compaction.py::test_cond_take_densities"
SCATTER = "tests/kernels/test_scatter.py::test_scatter_shapes"

FAULTS = {
    "missing barrier": (
        "primitives/lookback.py",
        "sync_block()  # The other warps wait here for the total.",
        "",
        COMPACTION,
    ),
    "missing warp barrier": (
        "primitives/radix_sort.py",
        "sync_warp()  # Every lane has read its counter.",
        "",
        SCATTER,
    ),
    "off-by-one tail": (
        "ops/compact.py",
        "range(min(count, ITEMS))",
        "range(min(count + 1, ITEMS))",
        COMPACTION,
    ),
    "no wait for a tile": ("primitives/lookback.py", "ballot(word == _PENDING) == 0", "True", COMPACTION),
    "misaligned access": (
        "primitives/strided.py",
        "address_of(location) & alignment - 1 == 0",
        "alignment > 0",
        "tests/kernels/test_copy.py::test_dense",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_catches(tmp_path, fault):
    assert_caught(tmp_path, *FAULTS[fault])
