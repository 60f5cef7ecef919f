"""Estimates a long column's threshold from a sample, for a k too large for the prefilter to find one.

Without a threshold, a candidate list fills and is pruned many times. The estimate is deliberately low. If it
still proves too high, the column is scanned again without it, so it never changes a result.
"""

import math
from typing import Any

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.topk.candidates import Candidates, find_threshold, raise_threshold
from tensorsift_kernels.cpu.ops.topk.keys import Order, to_keys
from tensorsift_kernels.cpu.ops.topk.prefilter import CHUNK
from tensorsift_kernels.cpu.runtime.kernel import inline
from tensorsift_kernels.cpu.simd.vector import convert, load, store

MIN_K = 2048
MAX_SAMPLES = 8192
MARGIN = 3  # In standard deviations. About one estimate in a thousand is then too high.
_SCRAMBLE = 0x9E37_79B9  # Multiples of the golden ratio keep the samples out of step with any period.


def choose_sample(n: int, k: int) -> tuple[int, int]:
    """How many elements to sample, or 0, and the rank in the sample of the threshold."""
    if n <= CHUNK or not MIN_K <= k <= n // 2:
        return 0, 0
    samples = min(k, MAX_SAMPLES)
    expected = samples * k / n
    return samples, math.ceil(expected + MARGIN * math.sqrt(expected))


@inline
def sample_threshold(x: Ptr[Any], n: int, sampling: tuple[int, int], order: Order, best: Candidates) -> None:
    """Set an empty list's threshold from a stratified sample. The list's memory holds the sampled keys."""
    samples, rank = sampling
    stratum = n // samples
    for sample in range(samples):
        at = sample * stratum + ((sample * _SCRAMBLE & 0xFFFF_FFFF) * stratum >> 32)
        store(best.keys + sample, convert(to_keys(load(x + at, 1), order), best.keys))
    raise_threshold(best, find_threshold(best.keys, samples, (rank, 0), best.stop)[0])
