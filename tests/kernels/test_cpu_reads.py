"""The CPU's data-movement kernels read nothing outside their inputs. A stray read hits a guard page."""

import ctypes
import mmap

import numpy as np
import pytest

from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.view import View
from tests.support.arrays import WORDS, any_bits, coin
from tests.support.kernel_checks import (
    check_cond_take,
    check_copy,
    check_cumsum,
    check_gather,
    check_gather_elements,
    check_isin_few,
    check_isin_range,
    check_keys,
    check_reduce,
    check_where,
)


class Fenced:
    """A buffer with an unreadable guard page right before its start or right after its end."""

    def __init__(self, data, side):
        padded = len(data) + -len(data) % mmap.PAGESIZE
        self._mapping = mmap.mmap(-1, padded + 2 * mmap.PAGESIZE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        for fence in (base, base + mmap.PAGESIZE + padded):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        self.address = base + mmap.PAGESIZE + (padded - len(data) if side == "end" else 0)
        ctypes.memmove(self.address, data, len(data))


@pytest.fixture(params=["start", "end"])
def fenced(request, device, monkeypatch):
    """`device`, with every input next to a guard page."""
    if not isinstance(device.backend, CpuBackend):
        pytest.skip("only host memory can be fenced")
    put = device.put

    def put_fenced(x, skew=0):
        view = put(x)
        reaches = [(extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True)]
        first, span = -sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))
        data = device.get(view.restrided((span,), (1,), -first)).tobytes()
        return View(Fenced(data, request.param), view.dtype, view.shape, view.strides, first)

    monkeypatch.setattr(device, "put", put_fenced)
    return device


@pytest.mark.parametrize("dtype", WORDS)
def test_reads_stay_inside(fenced, rng, dtype):
    for height, width in [(1, 1), (45, 3), (700, 2), (131, 7), (33, 35), (3, 1400), (136, 300)]:
        x, mask = any_bits(rng, dtype, (height, width)), coin(rng, (height, width))
        for view in (x, x.T, x[:, ::2], x[:, ::-1], x[::-1]):
            check_copy(fenced, view)
        check_where(fenced, mask[:, :1].copy(), x, x[0])
        check_cond_take(fenced, x, mask)
        check_keys(fenced, x, x[::-1].copy())
        check_isin_few(fenced, x, x[0, :3])
        check_isin_range(fenced, x, x[0] % 100)
        for slabs in (x[np.newaxis], x[..., np.newaxis]):
            check_reduce(fenced, "sum", slabs)
            check_reduce(fenced, "max", slabs)
            check_cumsum(fenced, slabs)
        check_gather(fenced, rng, x[np.newaxis], 3 * height)
        check_gather(fenced, rng, x[..., np.newaxis], 3 * width)
        check_gather_elements(fenced, rng, x, 1, width)
