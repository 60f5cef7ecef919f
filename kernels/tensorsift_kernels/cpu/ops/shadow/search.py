"""`search_shadow`, which takes the queries in rounds."""

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Metric, SkippedRows
from tensorsift_kernels.cpu.ops.criteria import Slice, listing_masks
from tensorsift_kernels.cpu.ops.score.common import ACCUMULATORS, PASS_QUERIES, Scoring
from tensorsift_kernels.cpu.ops.score.dispatch import score_rows
from tensorsift_kernels.cpu.ops.search import LIST_BYTES
from tensorsift_kernels.cpu.ops.shadow.bound import FACTOR_WORDS
from tensorsift_kernels.cpu.ops.shadow.cost import estimate
from tensorsift_kernels.cpu.ops.shadow.encode import encode
from tensorsift_kernels.cpu.ops.shadow.scan import (
    CHUNK_BLOCKS,
    MAX_SUMS,
    STREAMS,
    ScanParams,
    begin,
    finish,
    scan,
    thread_words,
)
from tensorsift_kernels.cpu.ops.shadow.survivors import SCORED_AT_ONCE
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import int64s
from tensorsift_kernels.cpu.runtime.parallel_for import run_slice, thread_count
from tensorsift_kernels.cpu.simd.byte_products import SIGNED_WORDS
from tensorsift_kernels.cpu.simd.floats import float_type
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.query_groups import QueryGroup, groups_of
from tensorsift_kernels.shadow import GROUP_WORDS, Shadow, shape_for
from tensorsift_kernels.view import FLOAT32, INT64, View

CODE_BYTES = 128 << 10
QUERIES_PER_READ = 8  # Bounding a row for this many takes about as long as reading it.
#: A scan gives up once it has scored the expected rows, this share of the affordable ones, and a further
#: share equal to that of the table which it has read. Floors start low, so most survivors come early.
EARLY_SHARE = 1 / 8
_GOLDEN_RATIO = 0.618


def load_shadow_kernels(cpu: Cpu, launch: Launch, table: View) -> None:
    cpu.load(encode, launch)
    _load(cpu, launch, table)


def search_shadow(
    cpu: Cpu,
    launch: Launch,
    shadow: Shadow,
    table: View,
    queries: View,
    metric: Metric,
    largest: bool,
    values: View,
    indices: View,
    groups: Sequence[QueryGroup],
    skipped: SkippedRows | None = None,
) -> bool:
    (n, d), (q, k), threads = table.shape, values.shape, cpu.threads
    # A round's codes stay in the second-level cache.
    most = min(MAX_SUMS, CODE_BYTES // d, LIST_BYTES // (threads * thread_words(1, k, d) * INT64.size))
    size, (block_count, words) = -(-q // -(-q // max(1, most))), shape_for(n, d)
    traffic, chunks = 4 * block_count * words * -(-size // QUERIES_PER_READ), -(-block_count // CHUNK_BLOCKS)
    stride = next(
        step for step in itertools.count(int(chunks * _GOLDEN_RATIO)) if math.gcd(step, chunks) == 1
    )
    shape = thread_count(cpu, traffic), thread_words(size, k, d)
    if 2 * math.prod(shape) * INT64.size > launch.alloc.room():  # The float scan needs less.
        return False
    scratch = launch.alloc.empty(INT64, shape)
    factors = launch.alloc.empty(FLOAT32, (size, FACTOR_WORDS + words // GROUP_WORDS * SIGNED_WORDS))
    beginner, scanner, finisher, scorer = _load(cpu, launch, table)
    scoring = int64s(Scoring(d, metric, SCORED_AT_ONCE, SCORED_AT_ONCE, PASS_QUERIES * (d >= ACCUMULATORS)))
    gave_up = ctypes.c_int64()
    for first in range(0, q, size):
        own_groups = groups_of(groups, first, count := min(size, q - first))
        affordable, expected = estimate(table, k, own_groups)
        params = ScanParams(
            n=n,
            d=d,
            q=count,
            k=k,
            metric=metric,
            row_bytes=d * table.dtype.size,
            block_words=words,
            chunks=chunks,
            stride=stride,
            streams=STREAMS if STREAMS * count <= MAX_SUMS else 1,
            threads=scratch.shape[0],
            thread_words=scratch.shape[1],
            masks=listing_masks(own_groups),
            allowance=int(expected + max(affordable, 0) * EARLY_SHARE / scratch.shape[0]),
            chunk_allowance=int(max(affordable, 0) / chunks),
        )
        common, done = (queries.address + first * d * FLOAT32.size, factors, int64s(params)), 0
        if not beginner(*common, scratch, shadow.centre):
            return False
        args = *common, table, scorer, scoring, ctypes.byref(launch.stop), ctypes.byref(gave_up)
        while done < chunks and not gave_up.value:
            launch.pause()
            if not (blocks := shadow.blocks()):
                return False
            current = Slice(own_groups, skipped)
            _, work = run_slice(
                cpu, launch, scanner, (*args, blocks, *current.arguments), chunks, traffic, 1, scratch, done
            )
            done, blocks = work[0], None  # During a pause, an eviction must be able to free them.
        launch.check()
        if gave_up.value:
            return False
        out = values.address + first * k * FLOAT32.size, indices.address + first * k * INT64.size
        counters.count("cpu.shadow.scored_rows", finisher(*common, scratch, *out))
    return True


def _load(cpu: Cpu, launch: Launch, table: View) -> list[Callable[..., Any]]:
    own = [cpu.load(kernel, launch) for kernel in (begin, scan, finish)]
    return [*own, cpu.load(score_rows, launch, float_type(table.dtype))]
