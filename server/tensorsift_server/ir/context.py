"""The arguments that a running op gets besides its operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import flat_bytes
from tensorsift_kernels.backend import Backend, Metric
from tensorsift_kernels.launch import Allocator, Empty, Launch
from tensorsift_kernels.query_groups import QueryGroup
from tensorsift_kernels.view import INT64, Buffer, DType, Shape, View
from tensorsift_server.ir.before_images import BeforeImages
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY, NUMPY_DTYPE, array_of, bytes_of

NO_IMAGES: Mapping[Buffer, BeforeImages] = MappingProxyType({})


class Scan(NamedTuple):
    """One search of a table: the arguments of `Backend.search`, which fills `values` and `indices`."""

    table: View
    queries: View
    metric: Metric
    largest: bool
    values: View
    indices: View
    groups: Sequence[QueryGroup]


class Results(NamedTuple):
    """What an op is asked to produce."""

    #: What `infer` gave for the real operands.
    types: tuple[Any, ...]
    #: Whether anything reads each result. An op may give None for the others.
    wanted: tuple[bool, ...]
    #: A dense operand of the first result's type, which nothing else will read and the op may overwrite.
    reusable: View | None = None
    #: If nothing but the caller reads the results: allocates them in the caller's own memory. The caller can
    #: change that at any time, so the op must not read back anything that it would then trust, as an index.
    empty: Empty | None = None


class Context:
    """The device on which one call runs: its backend, allocators and stop flag, with helpers for ops."""

    __slots__ = ("backend", "empty", "host", "images", "launch")

    def __init__(
        self,
        backend: Backend,
        alloc: Allocator,
        host: Allocator,
        images: Mapping[Buffer, BeforeImages] = NO_IMAGES,
    ) -> None:
        self.backend = backend
        self.launch = Launch(alloc)
        self.empty = alloc.empty
        self.host = host
        #: For each stored buffer that has changed since the call's snapshot. `as_view` puts them back.
        self.images = images

    def output(self, results: Results) -> View:
        """Memory for an op's only result, which its kernels only fill."""
        if results.empty:
            return results.empty(*results.types[0])
        return results.reusable or self.empty(*results.types[0])

    def copy(self, x: View) -> View:
        out = self.empty(x.dtype, x.shape)
        self.backend.copy(self.launch, x, out)
        return out

    def dense(self, x: View) -> View:
        return x if x.is_dense else self.copy(x)

    def reshaped(self, x: View, shape: Shape) -> View:
        """`x` in another shape, copied only if its strides cannot give it."""
        return (x if x.is_dense or x.strides_for(shape) is not None else self.copy(x)).reshaped(shape)

    def cast(self, x: View, dtype: DType) -> View:
        """`x` as a dense view of that dtype."""
        if x.dtype == dtype:
            return self.dense(x)
        out = self.empty(dtype, x.shape)
        self.backend.cast(self.launch, self.dense(x), out)
        return out

    def indices(self, x: View, dtype: DType = INT64) -> View:
        """`x` as dense indices of that dtype. Conversion saturates, so a bad index stays out of bounds."""
        if x.dtype == dtype:
            return self.dense(x)
        out = self.empty(dtype, x.shape)
        self.backend.convert_indices(self.launch, self.dense(x), out)
        return out

    def upload(self, array: Array) -> View:
        out = self.empty(DTYPE_OF_NUMPY[array.dtype], array.shape)
        self.backend.upload(flat_bytes(array), out)
        return out

    def download(self, x: View) -> Array:
        """A copy in host memory, which the budget counts."""
        out = self.host.empty(x.dtype, x.shape)
        self.backend.download(self.dense(x), bytes_of(out))
        return array_of(out)

    def item(self, x: View, at: Shape = ()) -> Any:
        """One element, as a Python number."""
        skip = sum(index * stride for index, stride in zip(at, x.strides, strict=True))
        return read_scalar(self.backend, x.restrided((), (), skip))


def read_scalar(backend: Backend, x: View) -> Any:
    out = np.empty(x.dtype.size, np.uint8)
    backend.download(x, out)
    return out.view(NUMPY_DTYPE[x.dtype]).item()
