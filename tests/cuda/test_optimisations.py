"""Each optimisation is used where it should be, and only there.

The host counts the paths that it chooses. Kernels choose the width of each access themselves, so for that
these tests ask the PTX runner.
"""

import ctypes
import re
from unittest import mock

import numpy as np
import pytest

from tensorsift_kernels.backend import NONZERO, Metric, Pooling, Reduce
from tensorsift_kernels.compiler.specialisation import PACKAGE
from tensorsift_kernels.counters import OPTIMISATIONS
from tensorsift_kernels.cuda.runtime import stream
from tensorsift_kernels.expression import Instruction, Opcode
from tests.cuda.backends import runner_library
from tests.support import kernel_checks, reference
from tests.support.arrays import any_bits, assert_same, coin, moderate


def cond_take(device, rng, density=0.5, room=1 << 40):
    device.room = lambda: room
    kernel_checks.check_cond_take(device, any_bits(rng, "u4", 5000), coin(rng, 5000, density))


def nonzero(device, rng, shape):
    kernel_checks.check_nonzero(device, coin(rng, shape))


def copy(device, rng, shape=(9, 20), x_axes=(0, 1), out_axes=(0, 1)):
    x = any_bits(rng, "u4", shape).transpose(x_axes)
    out = device.out("u4", x.shape)
    device.backend.copy(device.launch, device.put(x).transposed(out_axes), out.transposed(out_axes))
    assert_same(device.get(out), x)


def gather(device, rng, width):
    kernel_checks.check_gather(device, rng, any_bits(rng, "u2", (1, 30, width)), 50)


def scatter_elements(device, rng, per_line):
    x, updates = np.zeros((20, 9), "i4"), moderate(rng, np.int32, (20, per_line))
    indices, target = rng.integers(9, size=updates.shape), device.put(x)
    operands = target, device.put(indices), device.put(updates)
    device.backend.scatter_elements(device.launch, *operands, 1, Reduce.ADD)
    np.add.at(x, (np.arange(20)[:, None], indices), updates)
    assert_same(device.get(target), x)


def masked_sum(device, rng, shape, axis):
    x, condition = rng.integers(9, size=shape).astype("f4"), coin(rng, shape)
    want = np.where(condition, x, 0).sum(axis, keepdims=True)
    out = device.out("f4", want.shape)
    device.backend.masked_sum(device.launch, device.put(condition), True, device.put(x), out)
    assert_same(device.get(out), want)


def topk(device, rng, n, k, retained_bytes=stream.RETAINED_BYTES):
    with mock.patch.object(stream, "RETAINED_BYTES", retained_bytes):
        kernel_checks.check_topk(device, moderate(rng, np.float32, (1, n, 1)), k)


def most_kept(device, rng, shape, repeats=1):
    mask = np.broadcast_to(coin(rng, shape), (shape[0] * repeats, *shape[1:]))
    assert device.backend.most_kept(device.launch, device.put(mask)) == reference.truth(mask).sum(1).max()


def search(device, rng, n=300, q=1, masked=False, slab_bytes=1 << 20):
    device.backend.slab_bytes = slab_bytes
    table, queries = moderate(rng, np.float32, (n, 4)), moderate(rng, np.float32, (q, 4))
    mask = coin(rng, (1, n)) if masked else None
    kernel_checks.check_search(device, table, queries, Metric.DOT, 5, mask=mask)


def instruction(device, rng, opcode, count):
    mask = np.ones(70, bool)
    assert_same(kernel_checks.apply(device, opcode, *[mask] * count), mask)


def reduce(device, rng, shape):
    kernel_checks.check_reduce(device, "sum", moderate(rng, np.float32, shape))


# For each counter: a checked call, arguments with which it uses the path, and some with which it must not.
CASES = {
    "cuda.compact.one_pass": (cond_take, {}, {"room": 50_000}),
    "cuda.compact.shrink": (cond_take, {"density": 0.01}, {"density": 0.9}),
    "cuda.elementwise.lone_where": (
        instruction,
        {"opcode": Opcode.WHERE, "count": 3},
        {"opcode": Opcode.AND, "count": 2},
    ),
    "cuda.reduce.partial_results": (reduce, {"shape": (1, 65, 9)}, {"shape": (1, 64, 9)}),
    "cuda.reduce.warp_teams": (reduce, {"shape": (3, 40, 2)}, {"shape": (3, 20, 2)}),
    "cuda.nonzero.flat": (nonzero, {"shape": (900,)}, {"shape": (30, 30)}),
    "cuda.copy.output_order": (copy, {"out_axes": (1, 0)}, {"x_axes": (1, 0)}),
    "cuda.strided.no_table": (
        copy,
        {"x_axes": (1, 0)},
        {"shape": (3, 4, 5), "x_axes": (2, 1, 0), "out_axes": (0, 1, 2)},
    ),
    "cuda.gather.wide_words": (gather, {"width": 12}, {"width": 13}),
    "cuda.gather.single_items": (gather, {"width": 1}, {"width": 13}),
    "cuda.scatter.no_sort": (scatter_elements, {"per_line": 1}, {"per_line": 2}),
    "cuda.masked_sum.as_where": (masked_sum, {"shape": (9, 1), "axis": 1}, {"shape": (9, 2), "axis": 1}),
    "cuda.masked_sum.parts_innermost": (
        masked_sum,
        {"shape": (70, 70), "axis": 1},
        {"shape": (70, 70), "axis": 0},
    ),
    "cuda.topk.rank_select": (topk, {"n": 64, "k": 5}, {"n": 65, "k": 5}),
    "cuda.topk.warp_select": (topk, {"n": 900, "k": 256}, {"n": 900, "k": 257}),
    "cuda.topk.radix_select": (topk, {"n": 900, "k": 257}, {"n": 900, "k": 256}),
    "cuda.topk.warps_share_row": (topk, {"n": 5000, "k": 5}, {"n": 900, "k": 5}),
    "cuda.topk.blocks_share_row": (topk, {"n": 9000, "k": 300}, {"n": 900, "k": 300}),
    "cuda.topk.whole_row": (topk, {"n": 500, "k": 300}, {"n": 900, "k": 300}),
    "cuda.topk.skip_index_bits": (topk, {"n": 900, "k": 300}, {"n": 300, "k": 300}),
    "cuda.topk.no_sort": (topk, {"n": 900, "k": 5}, {"n": 5000, "k": 5}),
    "cuda.topk.retile": (topk, {"n": 40_000, "k": 256}, {"n": 9000, "k": 3000}),
    "cuda.most_kept.broadcast": (most_kept, {"shape": (1, 50, 1), "repeats": 7}, {"shape": (7, 50, 1)}),
    "cuda.most_kept.subwarps": (most_kept, {"shape": (40, 100, 1)}, {"shape": (1, 100, 40)}),
    "cuda.most_kept.split_rows": (most_kept, {"shape": (1, 9000, 1)}, {"shape": (1, 900, 1)}),
    "cuda.score.few_queries": (search, {"q": 8}, {"q": 9}),
    "cuda.score.many_queries": (search, {"q": 9}, {"q": 8}),
    "cuda.score.skip_masked_rows": (search, {"masked": True}, {}),
    "cuda.score.long_spans": (search, {"n": 3000, "masked": True}, {"masked": True}),
    "cuda.search.threshold": (search, {"n": 3000, "slab_bytes": 4096}, {"n": 3000}),
    "cuda.stream.deferred_wait": (topk, {"n": 900, "k": 5, "retained_bytes": 1}, {"n": 900, "k": 5}),
}


def test_every_counter_has_a_case():
    source = "".join(path.read_text() for path in (PACKAGE / "cuda").rglob("*.py"))
    arguments = re.findall(r"\bcounters\.count\(\s*([^,)]*)", source)
    assert set(arguments) == {f'"{name}"' for name in CASES}
    assert "tensorsift_kernels.counters import" not in source, "the search above would miss such a call"


@pytest.mark.parametrize("counter", CASES)
def test_the_path_is_used_only_where_it_should_be(device, rng, counter):
    call, using, not_using = CASES[counter]
    device.backend.max_blocks = 64  # The same choices on any card.
    before = OPTIMISATIONS[counter]
    call(device, rng, **not_using)
    assert OPTIMISATIONS[counter] == before
    call(device, rng, **using)
    assert OPTIMISATIONS[counter] > before


ROWS, WIDTH = 256, 32

# Each op's operands, given float32 `x [ROWS, WIDTH]`, and its wide traffic as a multiple of the bytes of `x`.
WIDE_ACCESSES = {
    "copy": (lambda d, x: (x, d.out("f4", x.shape)), 2),
    "where": (lambda d, x: (d.put(np.ones(x.shape, bool)), x, x, d.out("f4", x.shape)), 3),
    "elementwise": (
        lambda d, x: ((Instruction(Opcode.ADD, x.dtype, (0, 1)),), [x, x], d.out("f4", x.shape)),
        3,
    ),
    "nonzero": (lambda d, x: (x, NONZERO), 1),
    "gather": (
        lambda d, x: (x.reshaped((1, *x.shape)), d.put(np.arange(ROWS)), d.out("f4", (1, *x.shape))),
        2,
    ),
    "gather_elements": (lambda d, x: (x, d.put(np.zeros(x.shape, "i8")), 1, d.out("f4", x.shape)), 3),
    "put_rows": (lambda d, x: (d.out("f4", x.shape), d.put(np.arange(ROWS)), x), 2),
    "embedding_bag": (
        lambda d, x: (x, *map(d.put, [np.arange(ROWS)] * 2), None, Pooling.SUM, d.out("f4", x.shape)),
        2,
    ),
    "topk": (
        lambda d, x: (x.reshaped((1, x.size, 1)), True, d.out("f4", (1, 5, 1)), d.out("i8", (1, 5, 1))),
        1,
    ),
    "score": (lambda d, x: (x, x.sliced(0, 0, 1), Metric.DOT, d.out("f4", (1, ROWS))), 1),
}


@pytest.mark.parametrize("op", WIDE_ACCESSES)
def test_dense_operands_take_16_byte_accesses(request, device, rng, op):
    if request.config.getoption("backend") != "ptx":
        pytest.skip("only the runner counts accesses")
    wide_bytes = ctypes.c_uint64.in_dll(ctypes.CDLL(runner_library()), "wide_global_bytes")
    make_operands, times = WIDE_ACCESSES[op]
    x = device.put(moderate(rng, np.float32, (ROWS, WIDTH)))
    before = wide_bytes.value
    getattr(device.backend, op)(device.launch, *make_operands(device, x))
    device.backend.synchronize()
    assert wide_bytes.value - before >= times * x.nbytes
