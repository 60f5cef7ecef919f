"""Each path of the GPU's topk and search, at sizes that span several blocks."""

import collections
import re

import numpy as np
import pytest

from tensorsift_kernels.backend import Metric
from tensorsift_kernels.compiler.pool import COMPILE_POOL
from tensorsift_kernels.cuda.backend import CudaBackend
from tensorsift_kernels.cuda.ops.topk.dispatch import TopK
from tensorsift_kernels.cuda.ops.topk.keys import key_order
from tensorsift_kernels.cuda.ops.topk.packed_keys import variant_for
from tensorsift_kernels.cuda.runtime import stream
from tensorsift_kernels.cuda.runtime.kernel import Variant
from tensorsift_kernels.query_groups import QueryGroup
from tensorsift_kernels.view import FLOAT32, UINT8, View
from tests.support import reference
from tests.support.arrays import SIZES, assert_same, awkward, coin, moderate, normal, patterned, scrambled
from tests.support.kernel_checks import check_search, check_topk, score

SHORT, WARP, RADIX = "_rank_select", "_warp_select", "_count_digits"
TILES, MERGE = "_sort_tiles", "_merge_runs"

# A shape, k, and the kernels that must run on several blocks.
PATHS = {
    "short rows": ((150, 11, 1), 4, [SHORT]),
    "short columns": ((3, 64, 21), 64, [SHORT]),
    "a warp a row": ((37, 601, 1), 33, [WARP]),
    "a warp a column": ((2, 700, 13), 9, [WARP]),
    "many warps a row": ((1, 60_001, 1), 100, [WARP, TILES]),
    "many warps a column": ((2, 9000, 3), 7, [WARP]),
    "a block a row": ((19, 1500, 1), 300, [RADIX, TILES]),
    "whole rows": ((21, 333, 1), 333, [RADIX, TILES]),
    "many blocks a row": ((2, 21_001, 1), 700, [RADIX]),
    "many blocks a column": ((1, 13_000, 3), 2000, [RADIX, TILES, MERGE]),
    "an odd number of runs": ((2, 15_000, 1), 9000, [RADIX, TILES, MERGE]),
}


@pytest.fixture
def grids(device, monkeypatch):
    """Gives the card room for many blocks, and lists each kernel's grids."""
    seen, run = collections.defaultdict(list), device.backend.run

    def record(launch, kernel, blocks, *arguments):
        seen[(kernel.kernel if isinstance(kernel, Variant) else kernel).function.__name__].append(blocks)
        run(launch, kernel, blocks, *arguments)

    monkeypatch.setattr(device.backend, "run", record)
    device.backend.max_blocks = 64
    return seen


@pytest.mark.parametrize("dtype", [*SIZES, "long float32"], ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_every_path(device, grids, rng, path, dtype):
    shape, k, kernels = PATHS[path]
    if isinstance(dtype, str):
        dtype, device.backend.long_row = np.float32, 65
    x = awkward(rng, dtype, shape)
    check_topk(device, x, k, skew=1)
    check_topk(device, x, k, False, coin(rng, shape, 0.6))
    check_topk(device, x, k, True, scrambled(rng, coin(rng, shape, 0.7 * k / shape[1])))
    assert [name for name in kernels if max(grids[name], default=0) < 2] == []


@pytest.mark.parametrize("pattern", ["ascending", "descending", "constant", "relu", "sawtooth", "mostly nan"])
@pytest.mark.parametrize("k", [1, 256, 257, 4096])
def test_ties_and_order_across_blocks(device, grids, rng, pattern, k):
    check_topk(device, patterned(rng, pattern, (1, 40_000, 1)), k)
    assert max(grids[WARP if k <= 256 else RADIX]) > 1


def test_tiles_are_tiled_again(device, grids, rng):
    device.backend.max_blocks = 72
    check_topk(device, awkward(rng, np.int16, (1, 300_000, 1)), 256)
    assert grids[TILES] == [9, 2, 1]


def test_keys_that_differ_only_in_their_last_digit(device, grids, rng):
    check_topk(device, rng.integers(0, 300, (2, 9000, 1)) + (5 << 40), 1000)


def test_millions_of_one_digit(device, grids, rng):
    """Counts too large for one `block_scan`, below the digit that holds the k-th."""
    x = np.zeros((1, (1 << 20) + 900, 1), np.uint8)
    x[0, rng.permutation(x.size)[:800]] = 200
    check_topk(device, x, x.size - 400, largest=False)


@pytest.mark.parametrize("dtype", SIZES, ids=str)
@pytest.mark.parametrize("k", [20, 300])
def test_indices_past_32_bits(device, rng, dtype, k):
    """Only the first and last slabs of a row that is too long for a test."""
    x, far = moderate(rng, dtype, (1, 6000, 1)), (1 << 36) - 3500
    held, values, indices = device.put(x), device.out(dtype, (1, k, 1)), device.out(np.int64, (1, k, 1))
    variant, order = variant_for(held.dtype, long_rows=True), key_order(held.dtype, True)
    selector = TopK(device.backend, device.launch, variant, order, k, rows=1, n=far + 6000, slab=5700)
    selector.add_slab(held.sliced(1, 0, 300), None)
    selector.add_slab(held.sliced(1, 300, 5700), None, far + 300)
    selector.write(values, indices, None)
    want, positions = reference.topk(x, k, 1)
    assert_same(device.get(values), want)
    assert_same(device.get(indices), np.where(positions < 300, positions, positions + far))


@pytest.mark.parametrize("shape", [(1, 70_001, 1), (3, 9000, 2), (2, 700, 45), (900, 37, 1)])
def test_most_kept_on_many_blocks(device, grids, rng, shape):
    dense = coin(rng, shape)
    for mask in (dense, scrambled(rng, dense)):
        want = reference.truth(mask).sum(1).max()
        assert device.backend.most_kept(device.launch, device.put(mask, skew=3)) == want
    assert min(grids["_count_kept"]) > 1


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(("n", "q", "k"), [(2100, 11, 6), (9000, 1, 40), (7300, 3, 300), (13_000, 2, 700)])
def test_search_over_slabs_and_batches(device, grids, rng, dtype, n, q, k):
    device.backend.slab_bytes = 32 << 10
    table, queries = moderate(rng, dtype, (n, 4)), normal(rng, dtype, 0, 4, q)[1]
    scores = score(device, table, queries, Metric.DOT)
    for mask in (None, coin(rng, (1, n), 0.03), coin(rng, (q, n))):
        grids.clear()
        check_search(device, table, queries, Metric.DOT, k, mask=mask, scores=scores)
        assert len(grids[WARP] + grids["_collect"]) > 1


@pytest.mark.parametrize("metric", Metric)
def test_scores_agree_between_block_shapes_and_loads(device, rng, metric):
    """Few queries or many, and wide loads or single ones, over several tiles and slices of columns."""
    table, queries = normal(rng, np.float32, 300, 72, 70)
    scores = score(device, table, queries, metric)
    np.testing.assert_allclose(scores, reference.score(table, queries, metric.name.lower()), 1e-5, 1e-4)
    assert_same(score(device, table, queries, metric, skew=1), scores)
    assert_same(score(device, table, queries[:7], metric), scores[:7])


@pytest.mark.parametrize("q", [2, 20])
def test_masked_out_rows_are_not_read(device, rng, q):
    """The masked-out rows lie outside the table's buffer, where the runner faults."""
    n, first, k = 3000, 1101, 9
    rows, queries = moderate(rng, np.float32, (200, 8)), moderate(rng, np.float32, (q, 8))
    buffer = device.backend.allocate(rows.nbytes)
    device.backend.upload(rows.view(np.uint8).ravel(), View(buffer, UINT8, (rows.nbytes,)))
    table = View(buffer, FLOAT32, (n, 8), offset=-8 * first)
    kept, mask = coin(rng, (q, 200)), np.zeros((q, n), bool)
    mask[:, first : first + 200] = kept
    values, indices = device.out(np.float32, (q, k)), device.out(np.int64, (q, k))
    operands = (
        table,
        device.put(queries),
        Metric.L2,
        False,
        values,
        indices,
        [QueryGroup(q, device.put(mask))],
    )
    device.backend.search(device.launch, *operands)
    want = reference.topk(reference.score(rows, queries, "l2"), k, 1, False, kept)
    assert_same(device.get(indices), want[1] + first)


def test_a_search_allocates_nothing_for_further_slabs(device, rng):
    device.backend.slab_bytes, scratch = 16 << 10, set()
    for n in (9000, 30_000):
        table, queries = map(device.put, normal(rng, np.float32, n, 1, 2))
        values, indices = device.out(np.float32, (2, 500)), device.out(np.int64, (2, 500))
        before = device.allocated
        device.backend.search(
            device.launch, table, queries, Metric.DOT, True, values, indices, [QueryGroup(2)]
        )
        scratch.add(device.allocated - before)
    assert len(scratch) == 1


def test_the_host_waits_only_after_the_last_pass(device, grids, rng, monkeypatch):
    x = device.put(normal(rng, np.float32, 9000, 1, 0)[0][None])
    values, indices = device.out(np.float32, (1, 600, 1)), device.out(np.int64, (1, 600, 1))
    waits, synchronize = [], stream.Stream.synchronize
    monkeypatch.setattr(stream, "RETAINED_BYTES", x.nbytes - 1)
    monkeypatch.setattr(device, "empty", lambda *layout: unguarded(device, *layout))
    monkeypatch.setattr(
        stream.Stream, "synchronize", lambda self: (waits.append(set(grids)), synchronize(self))
    )
    device.backend.topk(device.launch, x, True, values, indices)
    assert waits == [{RADIX, "_collect", TILES, "_unpack"}]


def unguarded(device, dtype, shape):
    return View(device.backend.allocate(int(np.prod(shape)) * dtype.size), dtype, shape)


def ptx_of(*kernels):
    chosen = [
        specialisation
        for specialisation in CudaBackend.specialisations()
        if specialisation.name in kernels and ".ops." in specialisation.module
    ]
    assert {specialisation.name for specialisation in chosen} == set(kernels)
    return [(specialisation, COMPILE_POOL.fetch(specialisation).decode()) for specialisation in chosen]


def test_passes_over_the_input_use_wide_loads():
    for specialisation, text in ptx_of(WARP, RADIX, "_collect", "_score_few", "_score_many", "_count_kept"):
        if specialisation.variant != ("int8",):  # A group of bytes is 8 of them.
            assert re.search(r"ld\.global\.(v4\.[bfu]32|v2\.[bfu]64)", text), specialisation


def test_the_last_block_sees_the_counts_of_the_others():
    """Checked in the PTX, since the runner's memory needs no fences."""
    for specialisation, text in ptx_of(RADIX):
        assert text.count("membar.gl") >= 2, specialisation
        assert "ld.relaxed.gpu" in text, specialisation
