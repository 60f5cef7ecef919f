"""A request after decoding, and its result before encoding."""

import abc
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift_kernels.view import DType, Shape, View
from tensorsift_server.device.device import Device
from tensorsift_server.ir.values import Regions
from tensorsift_server.plan.program import Expiry, Program, ReadWriteSet, Write
from tensorsift_server.store.pins import Pin

SMALL_BYTES = 16 << 10  # A reply up to this size is paid for with the call itself.
#: Takes the next bytes of a streamed input.
Sink: TypeAlias = Callable[[memoryview | bytes], Awaitable[None]]


@dataclass(slots=True)
class Call:
    program: Program
    #: Dense views in host memory. Execution takes them out of the list, and may overwrite or keep them.
    inputs: list[View]
    #: Whether each input is a literal.
    literals: list[bool]
    device: str = ""
    etags: dict[str, str] = field(default_factory=dict)
    request_id: str = ""
    #: Who is calling. Request ids of different callers never meet.
    caller: bytes = b""
    #: For a write with a request id: a digest of each input's name, type and bytes.
    digests: list[bytes] = field(default_factory=list)
    #: Whether the reply describes the snapshot, and which names the caller may know of.
    describe: bool = False
    prefix: str = ""
    #: Changes to the journal's notes, which share the call's commit.
    notes: Mapping[str, bytes | None] = field(default_factory=dict)
    #: Whether the reply may be of any size.
    streamed: bool = False
    readable: bool = False
    #: When the caller stops waiting, by `time.monotonic`.
    deadline: float = math.inf
    #: Pays for host memory until the reply has left. Any thread may call it.
    charge: Callable[[int], None] | None = None

    @property
    def read_write_set(self) -> ReadWriteSet:
        return self.program.read_write_set(self.etags)

    @property
    def has_receipt(self) -> bool:
        return bool(self.request_id and (self.program.writes or self.program.deletes))

    def expiry_of(self, write: Write) -> Expiry | None:
        """None keeps the name's expiry, as an update does. New data must not inherit the old data's."""
        is_update = write.name in self.program.updated or write.name in self.etags
        return write.expiry or (None if is_update else Expiry())


class Piped(abc.ABC):
    """A streamed output that passes through this process, which never holds it whole."""

    dtype: DType
    shape: Shape

    @abc.abstractmethod
    def batches(self) -> AsyncIterator[list[Array]]:
        """Its bytes in order, in lists of at most a chunk."""


class Result(NamedTuple):
    #: The reply, without its outputs.
    response: service_pb2.RunResponse
    #: Dense views in host memory, or with a pin, any views and regions on `device`.
    outputs: Sequence[View | Regions | Piped]
    device: Device
    #: For the reader of the outputs to release.
    pin: Pin | None = None
