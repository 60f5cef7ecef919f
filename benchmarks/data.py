"""Seeded inputs. Values are copied from cached random samples, since drawing them would dominate the run."""

import functools
import math
import zlib

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.cpu.runtime.memory import allocate, host_bytes

M = 1 << 20
SAMPLE_SIZE = 16_777_259  # A prime, so that no two rows of a longer tensor are equal.
BFLOAT16 = np.dtype(bfloat16)
Shape = int | tuple[int, ...]


def empty(shape: Shape, dtype: DTypeLike) -> Array:
    """An uninitialised array that is aligned and on huge pages, like a stored tensor."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return host_bytes(allocate(nbytes), 0, nbytes).view(dtype).reshape(shape)


def aligned_copy(array: Array) -> Array:
    """A dense copy in memory from `empty`."""
    out = empty(array.shape, array.dtype)
    out[...] = array
    return out


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


@functools.cache
def _uniform() -> Array:
    return np.random.default_rng(0).random(SAMPLE_SIZE, np.float32)


@functools.cache
def _values(dtype: np.dtype) -> Array:
    if dtype == np.float32:
        return np.random.default_rng(1).standard_normal(SAMPLE_SIZE, np.float32)
    if is_float(dtype):
        return _values(np.dtype(np.float32)).astype(dtype)
    if dtype == np.bool:
        return _uniform() < 0.5
    return (
        np.random.default_rng(2)
        .integers(0, 1 << 64, SAMPLE_SIZE * dtype.itemsize // 8, np.uint64)
        .view(dtype)
    )


class Data:
    """Generates the inputs of one trial, seeded by the trial's name."""

    def __init__(self, name: str) -> None:
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))

    def values(self, shape: Shape, dtype: DTypeLike = "float32") -> Array:
        """Standard normal floats, or integers from their whole range."""
        return self._copy_from(_values(np.dtype(dtype)), shape)

    def coin(self, shape: Shape, probability: float = 0.5) -> Array:
        """A random mask, each of whose elements is true with this probability."""
        return self._copy_from(_uniform()[: max(M + 7, int(np.prod(shape)))] < probability, shape)

    def sparse(self, shape: Shape, dtype: DTypeLike, density: float) -> Array:
        """Zeros and ones, with ones at this density."""
        bits = f"u{np.dtype(dtype).itemsize}"
        one_bits = np.ones((), dtype).view(bits)
        return np.multiply(self.coin(shape, density), one_bits, out=empty(shape, bits)).view(dtype)

    def indices(self, shape: Shape, extent: int | tuple[int, ...], order: str = "random") -> Array:
        """Indices below `extent`: "random", "sorted", all "equal", or "skewed" as in Zipf's law."""
        if order == "equal":
            return aligned_copy(np.full(shape, extent // 2))
        if order == "skewed":
            return aligned_copy((extent ** self.rng.random(shape)).astype(np.int64) - 1)
        drawn = self.rng.integers(0, extent, shape)
        return aligned_copy(np.sort(drawn) if order == "sorted" else drawn)

    def rows(self, shape: tuple[int, ...], dtype: DTypeLike, axis: int, order: str) -> Array:
        """Values with the order or the pattern that `order` names, along `axis`."""
        x = self.values(shape, dtype)
        match order:
            case "ascending" | "descending":
                wide = x.astype(np.float32) if x.itemsize == 2 else x  # NumPy sorts these much faster.
                x[...] = np.flip(np.sort(wide, axis), axis if order == "descending" else ())
            case "constant":
                x[...] = 1
            case "periodic":
                x[...] = x.take(np.arange(shape[axis]) % 64, axis)
            case "ReLU":
                np.maximum(x, x.dtype.type(0), out=x)
            case "mostly -inf":
                x[self.coin(shape, 0.999)] = -math.inf
            case "half NaN":
                x[self.coin(shape)] = math.nan
            case _:
                assert order == "random", order
        return x

    def _copy_from(self, sample: Array, shape: Shape) -> Array:
        """Fill a new array from `sample`, starting at a random offset and wrapping around."""
        out = empty(shape, sample.dtype)
        rest, start = out.reshape(-1), self.rng.integers(len(sample))
        while len(rest):
            part = sample[start : start + len(rest)]
            rest[: len(part)] = part
            rest, start = rest[len(part) :], 0
        return out
