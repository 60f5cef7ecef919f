"""`search_shadow`, which takes the queries in rounds."""

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Metric, SkippedRows
from tensorsift_kernels.cpu.ops.criteria import SliceArguments, listing_masks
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
from tensorsift_kernels.view import FLOAT32, INT32, INT64, View

CODE_BYTES = 128 << 10  # The most for a round's queries, which stay in the second-level cache.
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
    (n, d), (q, k) = table.shape, values.shape
    most = min(MAX_SUMS, CODE_BYTES // d, LIST_BYTES // (cpu.threads * thread_words(1, k, d) * INT64.size))
    rounds, (block_count, words) = -(-q // max(1, most)), shape_for(n, d)
    size = -(-q // rounds)
    traffic = block_count * words * INT32.size * -(-size // QUERIES_PER_READ)
    shape = thread_count(cpu, traffic), thread_words(size, k, d)
    if 2 * math.prod(shape) * INT64.size > launch.alloc.room():  # The float scan needs less.
        return False
    scratch = launch.alloc.empty(INT64, shape)
    factors = launch.alloc.empty(FLOAT32, (size, FACTOR_WORDS + words // GROUP_WORDS * SIGNED_WORDS))
    beginner, scanner, finisher, scorer = _load(cpu, launch, table)
    # Survivors are scored row by row, unless they are too short for that kernel.
    scoring = int64s(Scoring(d, metric, SCORED_AT_ONCE, SCORED_AT_ONCE, PASS_QUERIES * (d >= ACCUMULATORS)))
    gave_up = ctypes.c_int64()
    for first in range(0, q, size):
        own_groups = groups_of(groups, first, min(size, q - first))
        params = _params(table, k, metric, own_groups, scratch)
        common, done = (queries.address + first * d * FLOAT32.size, factors, int64s(params)), 0
        if not beginner(*common, scratch, shadow.centre):
            return False
        args = *common, table, scorer, scoring, ctypes.byref(launch.stop), ctypes.byref(gave_up)
        while done < params.chunks and not gave_up.value:
            launch.pause()
            if not (blocks := shadow.blocks()):
                return False
            current = SliceArguments(own_groups, skipped)
            _, work = run_slice(
                cpu,
                launch,
                scanner,
                (*args, blocks, *current.values),
                params.chunks,
                traffic,
                1,
                scratch,
                done,
            )
            done = work[0]
            del blocks  # During a pause, an eviction must be able to free them.
        launch.check()
        if gave_up.value:
            return False
        out = values.address + first * k * FLOAT32.size, indices.address + first * k * INT64.size
        counters.count("cpu.shadow.scored_rows", finisher(*common, scratch, *out))
    return True


def _params(table: View, k: int, metric: Metric, groups: Sequence[QueryGroup], scratch: View) -> ScanParams:
    (n, d), q, threads = table.shape, sum(group.size for group in groups), scratch.shape[0]
    (blocks, words), (affordable, expected) = shape_for(n, d), estimate(table, k, groups)
    chunks = -(-blocks // CHUNK_BLOCKS)
    strides = itertools.count(int(chunks * _GOLDEN_RATIO))
    return ScanParams(
        n=n,
        d=d,
        q=q,
        k=k,
        metric=metric,
        row_bytes=d * table.dtype.size,
        block_words=words,
        chunks=chunks,
        stride=next(stride for stride in strides if math.gcd(stride, chunks) == 1),
        streams=STREAMS if STREAMS * q <= MAX_SUMS else 1,
        threads=threads,
        thread_words=scratch.shape[1],
        masks=listing_masks(groups),
        allowance=int(expected + max(affordable, 0) * EARLY_SHARE / threads),
        chunk_allowance=int(max(affordable, 0) / chunks),
    )


def _load(cpu: Cpu, launch: Launch, table: View) -> list[Callable[..., Any]]:
    own = [cpu.load(kernel, launch) for kernel in (begin, scan, finish)]
    return [*own, cpu.load(score_rows, launch, float_type(table.dtype))]
