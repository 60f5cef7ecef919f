"""Each optimisation of the CPU backend is used, at the default thresholds, on an input that suits it."""

import re

import numpy as np
import pytest

from tensorsift_kernels.backend import Metric, Pooling, Reduce
from tensorsift_kernels.compiler.specialisation import PACKAGE
from tensorsift_kernels.counters import OPTIMISATIONS
from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.cpu.runtime.device import STREAM_BYTES
from tensorsift_kernels.cpu.runtime.memory import MAP_BYTES
from tensorsift_kernels.expression import Opcode
from tests.support import reference
from tests.support.arrays import any_bits, assert_same, coin, moderate
from tests.support.harness import Harness
from tests.support.kernel_checks import (
    apply,
    check_cond_take,
    check_copy,
    check_cumsum,
    check_gather,
    check_gather_elements,
    check_nonzero,
    check_reduce,
    check_search,
    check_topk,
    check_where,
    score,
)

THREADS = 2
STREAMED = STREAM_BYTES // 4  # So many 4-byte elements make an output that is streamed.


def run_absolute(cpu, rng, size):
    x = rng.standard_normal(size, np.float32)
    assert_same(apply(cpu, Opcode.ABS, x), np.abs(x))


def run_reduce(cpu, rng, n):
    check_reduce(cpu, "sum", moderate(rng, np.float32, (1, n, 1)))


def run_cumsum(cpu, rng, n):
    check_cumsum(cpu, moderate(rng, np.int64, (1, n, 1)))


def run_where(cpu, rng, shape, arrange=np.asarray):
    x, y = any_bits(rng, "u4", shape), any_bits(rng, "u4", ())
    check_where(cpu, arrange(coin(rng, shape)), arrange(x), y)


def run_copy(cpu, rng, shape, arrange=np.asarray):
    check_copy(cpu, arrange(any_bits(rng, "u4", shape)))


def run_cond_take(cpu, rng, size):
    check_cond_take(cpu, any_bits(rng, "u4", size), coin(rng, size))


def run_nonzero(cpu, rng, shape):
    check_nonzero(cpu, coin(rng, shape))


def run_masked_sum(cpu, rng, size):
    x, mask, out = moderate(rng, np.float32, size), coin(rng, size), cpu.out(np.float32, (1,))
    cpu.backend.masked_sum(cpu.launch, cpu.put(mask), True, cpu.put(x), out)
    assert cpu.get(out) == x[reference.truth(mask)].sum()


def run_gather(cpu, rng, shape, m):
    check_gather(cpu, rng, any_bits(rng, "u4", shape), m)


def run_gather_elements(cpu, rng, shape, m):
    check_gather_elements(cpu, rng, any_bits(rng, "u4", shape), 1, m)


def run_scatter(cpu, rng, dtype, shape, m):
    x, updates = moderate(rng, dtype, shape), moderate(rng, dtype, (shape[0], m, shape[2]))
    indices, target = rng.integers(0, shape[1], m), cpu.put(x)
    cpu.backend.scatter(cpu.launch, target, cpu.put(indices), cpu.put(updates), Reduce.ADD)
    assert_same(cpu.get(target), reference.scatter(x, indices, updates, 1, reduce="add"))


def run_scatter_elements(cpu, rng, shape):
    x, updates = moderate(rng, np.int32, shape), moderate(rng, np.int32, shape)
    indices, target = rng.integers(0, shape[0], shape), cpu.put(x)
    cpu.backend.scatter_elements(cpu.launch, target, cpu.put(indices), cpu.put(updates), 0, Reduce.ADD)
    assert_same(cpu.get(target), reference.scatter_elements(x, indices, updates, 0, reduce="add"))


def run_embedding_bag(cpu, rng, n, d):
    table, indices, offsets = moderate(rng, np.float32, (n, d)), rng.integers(0, n, 50), np.int64([0, 20])
    operands, out = map(cpu.put, (table, indices, offsets)), cpu.out(np.float32, (2, d))
    cpu.backend.embedding_bag(cpu.launch, *operands, None, Pooling.SUM, out)
    np.testing.assert_array_equal(cpu.get(out), reference.embedding_bag(table, indices, offsets))


def run_topk(cpu, rng, shape, k):
    check_topk(cpu, rng.standard_normal(shape, np.float32), k)


def run_most_kept(cpu, rng, stored_shape, shape):
    mask = np.broadcast_to(coin(rng, stored_shape), shape)
    assert cpu.backend.most_kept(cpu.launch, cpu.put(mask)) == reference.truth(mask).sum(1).max()


def run_score(cpu, rng, n, d, q):
    table, queries = moderate(rng, np.float32, (n, d)), moderate(rng, np.float32, (q, d))
    np.testing.assert_array_equal(score(cpu, table, queries, Metric.DOT), queries @ table.T)


def run_search(cpu, rng, n):
    check_search(cpu, moderate(rng, np.float32, (n, 8)), moderate(rng, np.float32, (1, 8)), Metric.DOT, 5)


def run_resize(cpu, rng, nbytes):
    cpu.backend.resize(cpu.backend.allocate(MAP_BYTES), nbytes)


def every_other_column(x):
    return x[:, ::2]


#: For each counter: a function, arguments that use the optimisation, and arguments that do not.
CASES = {
    "cpu.parallel_for.threaded": (run_absolute, [1 << 18], [1000]),
    "cpu.resize.remap": (run_resize, [8 * MAP_BYTES], [MAP_BYTES]),
    "cpu.elementwise.streaming": (run_absolute, [STREAMED], [1000]),
    "cpu.reduce.partial_results": (run_reduce, [100_000], [1000]),
    "cpu.cumsum.streaming": (run_cumsum, [STREAMED // 2], [1000]),
    "cpu.cumsum.segments": (run_cumsum, [3_000_000], [1000]),
    "cpu.copy.streaming_rows": (run_copy, [STREAMED], [1000]),
    "cpu.copy.chunks": (run_copy, [(50, 60), every_other_column], [(50, 60)]),
    "cpu.copy.streaming_chunks": (
        run_copy,
        [(2048, 2048), every_other_column],
        [(50, 60), every_other_column],
    ),
    "cpu.copy.tiles": (run_copy, [(50, 60), np.transpose], [(5, 6), np.transpose]),
    "cpu.copy.streaming_tiles": (run_copy, [(2048, 1024), np.transpose], [(64, 64), np.transpose]),
    "cpu.copy.reordered_operand": (run_where, [(600, 600), np.transpose], [(60, 60), np.transpose]),
    "cpu.cond_take.streaming": (run_cond_take, [STREAMED], [1000]),
    "cpu.nonzero.streaming": (run_nonzero, [(1200, 1200)], [(30, 30)]),
    "cpu.masked_sum.partial_sums": (run_masked_sum, [1 << 20], [1000]),
    "cpu.gather.prefetch_by_offset": (run_gather, [(1, 50_000, 4), 100], [(1, 50, 4), 100]),
    "cpu.gather.prefetch_sweep": (run_gather, [(20, 500, 1), 400], [(20, 500, 1), 4]),
    "cpu.gather.reused_offsets": (run_gather, [(20, 50, 1), 40], [(1, 50, 1), 40]),
    "cpu.gather.streaming": (run_gather, [(1, 50, 128), 20_000], [(1, 50, 127), 20_000]),
    "cpu.gather.long_rows": (run_gather, [(1, 5, 1024), 3], [(1, 5, 1023), 3]),
    "cpu.gather.streaming_long_rows": (run_gather, [(1, 5, 1024), 2048], [(1, 5, 1024), 3]),
    "cpu.gather_elements.prefetch_by_offset": (run_gather_elements, [(1, 200_000), 100], [(1, 200), 100]),
    "cpu.gather_elements.prefetch_sweep": (run_gather_elements, [(20, 500), 400], [(20, 500), 4]),
    "cpu.gather_elements.streaming": (run_gather_elements, [(2048, 50), 1024], [(20, 50), 10]),
    "cpu.scatter.private_copies": (
        run_scatter,
        [np.int32, (1, 50, 1), 200_000],
        [np.float32, (1, 50, 1), 200_000],
    ),
    "cpu.scatter.column_partitions": (
        run_scatter,
        [np.int32, (1, 50, 4096), 100],
        [np.int32, (1, 50, 4), 100],
    ),
    "cpu.scatter.block_partitions": (
        run_scatter,
        [np.float32, (1, 200_000, 1), 100_000],
        [np.float32, (1, 50, 1), 100_000],
    ),
    "cpu.scatter.direct_indices": (run_scatter, [np.int32, (1, 50, 1), 64], [np.int32, (1, 50, 4), 64]),
    "cpu.scatter.prefetch_by_offset": (
        run_scatter,
        [np.int32, (1, 50_000, 4), 64],
        [np.int32, (1, 50, 4), 64],
    ),
    "cpu.scatter.prefetch_sweep": (run_scatter, [np.int32, (20, 500, 1), 400], [np.int32, (20, 500, 1), 4]),
    "cpu.scatter.fp16_chains": (run_scatter, [np.float16, (1, 5000, 1), 9], [np.float16, (1, 50, 1), 9]),
    "cpu.scatter_elements.as_scatter": (run_scatter_elements, [(50,)], [(50, 3)]),
    "cpu.embedding_bag.prefetch": (run_embedding_bag, [10_000, 32], [100, 32]),
    "cpu.embedding_bag.short_rows": (run_embedding_bag, [100, 8], [100, 9]),
    "cpu.topk.small_k": (run_topk, [(100, 50, 1), 5], [(1, 5000, 1), 5]),
    "cpu.topk.prefilter": (run_topk, [(1, 5000, 1), 5], [(1, 5000, 1), 4000]),
    "cpu.topk.sampled_threshold": (run_topk, [(4, 70_000, 1), 2500], [(4, 70_000, 1), 25]),
    "cpu.topk.split_columns": (run_topk, [(1, 400_000, 1), 5], [(8, 50_000, 1), 5]),
    "cpu.topk.threaded_finish": (run_topk, [(3, 200_000, 1), 1000], [(3, 200_000, 1), 5]),
    "cpu.topk.parallel_merge": (run_topk, [(1, 50_000, 1), 20_000], [(1, 50_000, 1), 200]),
    "cpu.most_kept.broadcast": (run_most_kept, [(1, 50, 1), (9, 50, 1)], [(9, 50, 1), (9, 50, 1)]),
    "cpu.score.transposed": (run_score, [100, 128, 32], [100, 128, 1]),
    "cpu.score.row_major": (run_score, [100, 128, 1], [100, 128, 32]),
    "cpu.score.by_queries": (run_score, [40, 128, 3000], [3000, 128, 40]),
    "cpu.search.split_rows": (run_search, [100_000], [1000]),
}


@pytest.fixture
def cpu(request):
    if request.config.getoption("backend") != "cpu":
        pytest.skip("these are the CPU backend's counters")
    harness = Harness(CpuBackend(THREADS, request.config.getoption("level")))
    yield harness
    harness.check_guards()


@pytest.mark.parametrize("counter", CASES)
def test_an_optimisation_is_used_only_where_it_suits(cpu, rng, counter):
    run, suited, unsuited = CASES[counter]
    before = OPTIMISATIONS.get(counter, 0)
    run(cpu, rng, *unsuited)
    assert OPTIMISATIONS.get(counter, 0) == before
    run(cpu, rng, *suited)
    assert OPTIMISATIONS.get(counter, 0) > before


def test_every_counter_in_the_source_has_a_case():
    source = "".join(path.read_text() for path in (PACKAGE / "cpu").rglob("*.py"))
    assert set(re.findall(r'"(cpu\.[^"]*)"', source)) == {
        *CASES,
        "cpu.shadow.scored_rows",
    }  # In test_shadow.py.
