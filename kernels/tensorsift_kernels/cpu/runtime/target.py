"""The vector levels that kernels are compiled for.

Code depends on the level and not on the CPU's model, so one cache serves every host of a level.
"""

import functools
import platform
from typing import NamedTuple

from llvmlite import binding


class Level(NamedTuple):
    """A set of instructions to compile for."""

    cpu: str  #: LLVM's name for the baseline.
    needs: tuple[str, ...] = ()  #: The host features that select the level.
    tuning: str = ""

    def has(self, feature: str) -> bool:
        return feature in self.needs


_V2 = ("sse4.2", "popcnt", "ssse3", "cx16")
_V3 = (*_V2, "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Older AVX-512 CPUs slow down on 512-bit code and cannot compress bytes, so they run the AVX2 level.
_AVX512 = (*_V4, "avx512vbmi", "avx512vbmi2", "avx512vpopcntdq", "avx512vnni")

#: Best first.
LEVELS = {
    "avx512": Level("x86-64-v4", _AVX512, "-prefer-256-bit"),
    "avx2": Level("x86-64-v3", _V3),
    "sse4": Level("x86-64-v2", _V2),
    "generic": Level("generic"),
}

#: In a compiler process, the level being built. Intrinsics read it to choose their instructions.
building = LEVELS["generic"]


@functools.cache
def supported_levels() -> list[str]:
    """The levels that this host can run, best first."""
    features = binding.get_host_cpu_features()
    return [name for name, level in LEVELS.items() if all(features.get(need) for need in level.needs)]


def target_name(level: str) -> str:
    """The cache's name for a level on this platform."""
    return f"{platform.system()}-{platform.machine()}-{level}".lower()
