"""Moves NumPy arrays to and from a backend, with guard bytes around everything that it may write."""

import math

import numpy as np

from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import UINT8, DType, Kind, View
from tests.support.arrays import DTYPES

GUARD_BYTES, GUARD = 256, 0xA5
_KINDS = {"b": Kind.BOOL, "i": Kind.INT, "u": Kind.UINT, "f": Kind.FLOAT}
KERNEL_DTYPES = {
    dtype: DType(Kind.BFLOAT if dtype.name == "bfloat16" else _KINDS[dtype.kind], dtype.itemsize)
    for dtype in DTYPES
}
NUMPY_DTYPES = {dtype: numpy for numpy, dtype in KERNEL_DTYPES.items()}


class Harness:
    """A backend and a launch for one test.

    The harness is the launch's allocator, so that a kernel's own outputs and scratch are guarded too.
    """

    def __init__(self, backend):
        self.backend = backend
        self.launch = Launch(self)
        self.allocated = 0
        self._guarded = []

    def room(self):
        return 1 << 40

    def empty(self, dtype, shape, skew=0):
        """A view filled with the guard value, starting `skew` elements past a cache line."""
        start, nbytes = GUARD_BYTES + skew * dtype.size, math.prod(shape) * dtype.size
        total = start + nbytes + GUARD_BYTES
        whole = View(self.backend.allocate(total), UINT8, (total,))
        self.backend.upload(np.full(total, GUARD, np.uint8), whole)
        self._guarded += [whole.sliced(0, 0, start), whole.sliced(0, start + nbytes, GUARD_BYTES)]
        self.allocated += nbytes
        return View(whole.buffer, dtype, tuple(shape), offset=start // dtype.size)

    def out(self, dtype, shape, skew=0):
        return self.empty(KERNEL_DTYPES[np.dtype(dtype)], shape, skew)

    def put(self, x, skew=0):
        """Copy `x` to the device, keeping its strides."""
        x = np.asarray(x)
        if not x.size:
            return self.out(x.dtype, x.shape, skew)
        strides = tuple(stride // x.itemsize for stride in x.strides)
        reaches = [(extent - 1) * stride for extent, stride in zip(x.shape, strides, strict=True)]
        first, span = -sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))
        host = np.zeros(span * x.itemsize, np.uint8)
        word = f"u{x.itemsize}"
        np.ndarray(x.shape, word, host, first * x.itemsize, x.strides)[...] = x.view(word)
        flat = self.out(x.dtype, (span,), skew)
        self.backend.upload(host, flat)
        return flat.restrided(x.shape, strides, first)

    def get(self, view):
        """A dense view's contents."""
        assert view.is_dense
        host = np.empty(view.nbytes, np.uint8)
        self.backend.download(view, host)
        return host.view(NUMPY_DTYPES[view.dtype]).reshape(view.shape)

    def check_guards(self):
        for guard in self._guarded:
            assert (self.get(guard) == GUARD).all(), "a kernel wrote outside its output"
        self._guarded.clear()
