"""Seeded arrays with awkward values and layouts, and an exact comparison."""

import numpy as np
from ml_dtypes import bfloat16

FLOATS = [np.dtype(t) for t in (np.float16, bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]
#: An unsigned integer of each size, for kernels that only move elements.
WORDS = ["u1", "u2", "u4", "u8"]
#: A dtype of each size, for kernels that order elements.
SIZES = [np.dtype(t) for t in (np.uint8, np.float16, np.float32, np.int64)]


def bits(x):
    return x.view(f"u{x.dtype.itemsize}")


def any_bits(rng, dtype, shape):
    """Uniformly random bytes: NaN payloads, denormals and bools other than 0 and 1 included."""
    dtype = np.dtype(dtype)
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).copy()


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.uint8([0, 1, 2, 128, 255]).view(bool)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.array([info.min, info.min + 1, 0, 1, 2, info.max // 2 + 1, info.max - 1, info.max], dtype)
    plain = bits(np.array([0, 1, 2.5, np.inf, np.nan], dtype))
    denormal, largest, odd_nan = 1, plain[3] - 1, plain[3] + 1
    positive = np.concatenate([plain, np.array([denormal, largest, odd_nan], plain.dtype)])
    return np.concatenate([positive, positive | (1 << 8 * dtype.itemsize - 1)]).view(dtype)


def awkward(rng, dtype, shape):
    """An array of half edge values, which also make many ties, and half random bits."""
    edges, noise = bits(edge_values(dtype)), bits(any_bits(rng, dtype, shape))
    return np.asarray(np.where(rng.random(shape) < 0.5, rng.choice(edges, shape), noise)).view(dtype)


def edge_pairs_and_noise(rng, dtype):
    """Two arrays, which pair each edge value with each other one."""
    pairs = np.meshgrid(*[bits(edge_values(dtype))] * 2)
    return [np.append(operand, bits(awkward(rng, dtype, 333))).view(dtype) for operand in pairs]


def moderate(rng, dtype, shape):
    """Small whole numbers, whose sums are exact in any order."""
    low = 0 if np.dtype(dtype).kind in "bu" else -4
    return np.asarray(rng.integers(low, 5, shape)).astype(dtype)


def coin(rng, shape, density=0.5):
    """A random mask, whose true bytes have any nonzero value."""
    return np.asarray(rng.integers(1, 256, shape, np.uint8) * (rng.random(shape) < density)).view(bool)


def scrambled(rng, x):
    """The same logical array with its axes stored in a random order, some reversed and some with gaps."""
    order = rng.permutation(x.ndim)
    steps = [int(rng.choice([1, 1, -1, 2])) if axis < 3 else 1 for axis in range(x.ndim)]
    storage = np.zeros([x.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], x.dtype)
    out = storage[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    bits(out)[...] = bits(x)
    return out


def patterned(rng, pattern, shape):
    """A float32 array with orders and ties that defeat sampling, heaps and thresholds, along axis 1."""
    noise, position = rng.normal(size=shape), np.arange(shape[1])[:, None]
    return {
        "ascending": lambda: np.sort(noise, 1),
        "descending": lambda: -np.sort(noise, 1),
        "constant": lambda: np.full(shape, 7.0),
        "relu": lambda: np.maximum(noise - 2, 0),
        "periodic": lambda: noise + 9 * (position % 16 == 3),
        "sawtooth": lambda: np.broadcast_to(position % 97, shape),
        "mostly -inf": lambda: np.where(noise > 2.5, noise, -np.inf),
        "mostly nan": lambda: np.where(noise > 1, noise, np.nan),
        "every magnitude": lambda: np.sign(noise) * 2.0 ** rng.integers(-120, 120, shape),
    }[pattern]().astype(np.float32, order="C")


def normal(rng, dtype, n, d, q):
    """A table `[n, d]` and queries `[q, d]`, normally distributed."""
    query_dtype = np.float64 if dtype == np.float64 else np.float32
    return rng.normal(size=(n, d)).astype(dtype), rng.normal(size=(q, d)).astype(query_dtype)


def assert_same(got, want):
    """Assert that two arrays are equal in dtype, shape and every bit."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_array_equal(bits(got), bits(want))
