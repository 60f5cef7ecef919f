"""How the gateway's store keeps a sharded tensor.

It is an ordinary entry whose tensor is a small JSON document, and whose etag has a prefix that no other has.
So names, locks, expiry and request ids need nothing new, and the commit that stores the manifest is the
decision to apply the shards' parts.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorsift.v1 import tensor_pb2
from tensorsift_kernels.view import UINT8, DType, Shape, View
from tensorsift_server.cluster.expr import Constant, ShardedValue, Stored
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.ir.dtypes import CODE, DTYPE_OF_NUMPY, NUMPY_DTYPE, bytes_of
from tensorsift_server.store.entry import Entry

ETAG_PREFIX = "s-"
DEVICE = "shards"
_NO_BYTES: Any = None


class Manifest(NamedTuple):
    dtype: DType
    shape: Shape
    #: The etag of each shard's part, which it stores under the tensor's name. Empty where it has no rows.
    parts: tuple[str, ...]

    @classmethod
    def read(cls, entry: Entry) -> Manifest:
        data = np.empty(entry.view.nbytes, np.uint8)
        entry.device.backend.download(entry.view, data)
        fields = json.loads(data.tobytes())
        return cls(DTYPE_OF_NUMPY[np.dtype(fields["dtype"])], tuple(fields["shape"]), tuple(fields["parts"]))

    def encode(self, host: CachingAllocator) -> View:
        data = json.dumps(
            {"dtype": NUMPY_DTYPE[self.dtype].name, "shape": self.shape, "parts": self.parts}
        ).encode()
        view = host.empty(UINT8, (len(data),))
        bytes_of(view).data[:] = data
        return view


@dataclass(frozen=True, slots=True)
class Table(Entry):
    """The entry of a sharded tensor."""

    manifest: Manifest = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, entry: Entry, manifest: Manifest) -> Table:
        fields = {field.name: getattr(entry, field.name) for field in dataclasses.fields(Entry)}
        fields["etag"] = ETAG_PREFIX + entry.etag.removeprefix(ETAG_PREFIX)
        return cls(**fields, manifest=manifest)

    def info(self) -> tensor_pb2.TensorInfo:
        info = Entry.info(self)
        info.dtype, info.shape[:], info.device = CODE[self.manifest.dtype], self.manifest.shape, DEVICE
        return info

    def planning_entry(self) -> Entry:
        """An entry of the tensor's type, to plan with."""
        return dataclasses.replace(self, view=View(_NO_BYTES, self.manifest.dtype, self.manifest.shape))

    def sharded_value(self) -> ShardedValue:
        dtype, shape, etags = self.manifest
        return ShardedValue(
            dtype,
            shape,
            0,
            [Stored(self.name, etag) if etag else empty_part(dtype, shape) for etag in etags],
        )


def empty_part(dtype: DType, shape: Shape) -> Constant:
    return Constant(np.empty((0, *shape[1:]), NUMPY_DTYPE[dtype]))


def planning_snapshot(snapshot: Mapping[str, Entry]) -> dict[str, Entry]:
    """The snapshot, with each sharded tensor's type in place of its manifest's."""
    return {
        name: entry.planning_entry() if isinstance(entry, Table) else entry
        for name, entry in snapshot.items()
    }
