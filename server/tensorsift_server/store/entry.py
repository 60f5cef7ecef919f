"""The catalogue's entry for a stored tensor."""

from dataclasses import dataclass, field
from typing import TypeVar, cast

from tensorsift.v1 import tensor_pb2
from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import CachingAllocator, Lease
from tensorsift_server.device.device import Device
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.ir.dtypes import CODE

_Structure = TypeVar("_Structure", bound=DerivedStructure)

ENTRY_BYTES = 1024  # An entry's Python objects and its slots in the catalogue, apart from its name.


@dataclass(frozen=True, slots=True)
class Entry:
    """One version of a stored tensor. After an in-place patch, the next version has the same buffer."""

    name: str
    #: Dense, at the start of a lease that no other name shares.
    view: View
    device: Device
    etag: str
    #: Unix seconds, or None for never.
    expires: float | None
    #: The charge on the host's budget for the entry's own Python objects.
    bookkeeping: Lease
    #: The bytes of the device's budget that its buffer takes, once any rows that were cut off are freed.
    capacity: int
    #: Why it could not be loaded from disk, if so. The view then has a dtype and a shape, but no bytes.
    damage: str = ""
    #: The structures computed from this version, by kind. Only the `Store` adds and removes them.
    derived: dict[str, DerivedStructure] = field(default_factory=dict, compare=False, repr=False)

    @property
    def stored_bytes(self) -> int:
        return 0 if self.damage else self.view.nbytes

    @property
    def lease(self) -> Lease:
        return cast(Lease, self.view.buffer)

    def ready(self, kind: type[_Structure]) -> _Structure | None:
        """Its structure of that kind, if calls can use it."""
        structure = self.derived.get(kind.kind)
        return structure if isinstance(structure, kind) and structure.is_ready else None

    def full_info(self) -> tensor_pb2.TensorInfo:
        """`info`, with its derived structures."""
        info = self.info()
        for kind, structure in self.derived.items():
            if memory := structure.memory:
                capacity = cast(Lease, memory.buffer).capacity
                info.derived.add(kind=kind, memory_bytes=capacity, ready=structure.is_built)
        return info

    def info(self) -> tensor_pb2.TensorInfo:
        view = self.view
        info = tensor_pb2.TensorInfo(
            name=self.name,
            dtype=CODE[view.dtype],
            shape=view.shape,
            etag=self.etag,
            device=self.device.name,
        )
        if self.expires is not None:
            info.expire_time.FromMicroseconds(round(self.expires * 1e6))
        return info


def entry_bytes(name: str) -> int:
    """What the host's budget is charged for an entry of this name."""
    return ENTRY_BYTES + 4 * len(name)


def new_entry(
    host: CachingAllocator,
    name: str,
    view: View,
    device: Device,
    etag: str,
    expires: float | None,
    damage: str = "",
) -> Entry:
    """Make an unpublished entry, and charge `host` for its bookkeeping."""
    bookkeeping, capacity = host.charge(entry_bytes(name)), cast(Lease, view.buffer).capacity
    return Entry(name, view, device, etag, expires, bookkeeping, capacity, damage)
