"""Manifests, which represent sharded tensors in the gateway's store.

A sharded tensor is an ordinary entry whose data is a small JSON document, and whose etag has a prefix that no
other has. So names, locks, expiry and request ids work as for any tensor, and the commit that stores the
manifest is the decision of the two-phase commit.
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
#: What replies give as the device of a sharded tensor, or of a call that involves the shards.
DEVICE = "shards"
_NO_BYTES: Any = None


class Manifest(NamedTuple):
    """A sharded tensor's type, and the version of each shard's part."""

    dtype: DType
    shape: Shape
    #: The etag of each shard's part, which is stored under the tensor's name, or "" if the shard has no rows.
    parts: tuple[str, ...]

    @classmethod
    def read(cls, entry: Entry) -> Manifest:
        data = np.empty(entry.view.nbytes, np.uint8)
        entry.device.backend.download(entry.view, data)
        fields = json.loads(data.tobytes())
        return cls(DTYPE_OF_NUMPY[np.dtype(fields["dtype"])], tuple(fields["shape"]), tuple(fields["parts"]))

    def encode(self, host: CachingAllocator) -> View:
        """The JSON document, as a uint8 tensor in host memory."""
        data = json.dumps(
            {"dtype": NUMPY_DTYPE[self.dtype].name, "shape": self.shape, "parts": self.parts}
        ).encode()
        view = host.empty(UINT8, (len(data),))
        bytes_of(view).data[:] = data
        return view


@dataclass(frozen=True, slots=True)
class ShardedEntry(Entry):
    """The catalogue entry of a sharded tensor. Its view is the manifest, but `info` describes the tensor."""

    manifest: Manifest = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, entry: Entry, manifest: Manifest) -> ShardedEntry:
        """A copy of `entry` with its decoded manifest, and with the prefix on its etag."""
        fields = {field.name: getattr(entry, field.name) for field in dataclasses.fields(Entry)}
        fields["etag"] = ETAG_PREFIX + entry.etag.removeprefix(ETAG_PREFIX)
        return cls(**fields, manifest=manifest)

    def info(self) -> tensor_pb2.TensorInfo:
        info = Entry.info(self)
        info.dtype, info.shape[:], info.device = CODE[self.manifest.dtype], self.manifest.shape, DEVICE
        return info

    def planning_entry(self) -> Entry:
        """An entry with the tensor's dtype and shape but no buffer, for the planner."""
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
        name: entry.planning_entry() if isinstance(entry, ShardedEntry) else entry
        for name, entry in snapshot.items()
    }
