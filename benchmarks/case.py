"""A benchmark case, and the checks of its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tensorsift as ts
from benchmarks.timing import Contenders
from tensorsift._shared.dtypes import Array

Check = Callable[..., bool]


@dataclass
class Case:
    """One workload: its inputs, tensorsift's program, the peers' equivalents and a check of the results."""

    #: Arrays allocated by `data.empty`, which are stored before timing starts.
    inputs: Sequence[Array]
    #: Takes a lazy value for each input, and returns one lazy result or a tuple of them.
    program: Callable[..., Any]
    #: The same work in other libraries. Each name starts with the library's.
    peers: Contenders
    #: Takes the results as arrays, and returns whether they are right.
    check: Check
    #: How many bytes of the inputs the workload must read. None means all.
    read_bytes: int | None = None

    def stored(self) -> dict[str, Array]:
        return {f"input{number}": array for number, array in enumerate(self.inputs)}

    def results(self) -> dict[str, ts.Value]:
        values = self.program(*map(ts.Value, self.stored()))
        return {
            f"result{number}": value
            for number, value in enumerate(values if isinstance(values, tuple) else [values])
        }

    def verify(self, results: Sequence[Array]) -> int:
        """Raise unless the results are right. Returns the bytes that the workload reads and writes."""
        if not self.check(*results):
            raise AssertionError("tensorsift's result is wrong")
        return (self.read_bytes or _nbytes(self.inputs)) + _nbytes(results)


def same_as(reference: Callable[[], Any]) -> Check:
    """A check that the results have the dtypes, shapes and bits of `reference()`."""

    def is_same(got: Array, want: Array) -> bool:
        bits = f"u{want.itemsize}"
        return got.dtype == want.dtype and np.array_equal(got.view(bits), want.view(bits))

    return _check_each(is_same, reference)


def close_to(reference: Callable[[], Any]) -> Check:
    """A check that the results are near `reference()`, for sums, whose rounding depends on their order."""

    def is_close(got: Array, want: Array) -> bool:
        tolerance = 2**-7 if got.itemsize == 2 else 1e-4
        error = np.abs(got.astype(want.dtype) - want).max()
        return got.shape == want.shape and bool(error <= tolerance * np.abs(want).max())

    return _check_each(is_close, reference)


def _check_each(agree: Callable[[Array, Array], bool], reference: Callable[[], Any]) -> Check:
    def check(*results: Array) -> bool:
        wanted = reference()
        pairs = zip(results, wanted if isinstance(wanted, tuple) else [wanted], strict=True)
        return all(agree(got, np.asarray(want)) for got, want in pairs)

    return check


def _nbytes(arrays: Sequence[Array]) -> int:
    return sum(array.nbytes for array in arrays)
