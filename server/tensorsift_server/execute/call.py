"""A decoded program with its inputs, and its result before encoding."""

import abc
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift_kernels.view import Buffer, DType, Shape, View
from tensorsift_server.device.device import Device
from tensorsift_server.execute.reply import IN_PROCESS, ReplyFormat
from tensorsift_server.execute.request import Request
from tensorsift_server.ir.values import Value
from tensorsift_server.plan.program import Expiry, Program, ReadWriteSet, Write
from tensorsift_server.store.journal import Receipt
from tensorsift_server.store.latches import Reader

#: A function that consumes the next bytes of a streamed input.
Sink: TypeAlias = Callable[[memoryview | bytes], Awaitable[None]]


class RowWrite(NamedTuple):
    """New values for some rows of a stored tensor, in its dtype. There is at least one element.

    The tensor is taken as rows of as many elements as each of `values` has, whatever its own shape.
    """

    #: Sorted, distinct int64s. Those past the tensor's end continue it, with no gap.
    positions: Array
    values: Array


@dataclass(slots=True)
class Call:
    """A program to run for a request, with its inputs and options."""

    request: Request
    program: Program
    #: Dense views in host memory. The interpreter takes them out of the list, and may overwrite or keep them.
    inputs: list[View]
    #: Whether each input is a literal.
    literals: list[bool]
    device: str = ""
    reply: ReplyFormat = IN_PROCESS
    etags: dict[str, str] = field(default_factory=dict)
    request_id: str = ""
    #: For a write with a request id: a digest of each input's name, type and bytes.
    digests: list[bytes] = field(default_factory=list)
    #: Whether the reply describes the stored tensors that were read.
    describe: bool = False
    #: Changes to the journal's notes, which are committed with the call's writes.
    notes: Mapping[str, bytes | None] = field(default_factory=dict)
    #: For a program that stands for another request: makes that request's receipt, from the call's response.
    make_receipt: Callable[[service_pb2.RunResponse], Receipt] | None = None
    #: If there are any, the program only stores each of these unsharded names as it is, and does not run.
    row_writes: Mapping[str, RowWrite] = field(default_factory=dict)
    #: Whether the server made the program, and so its writes need no `Guard`.
    is_trusted: bool = False

    @property
    def read_write_set(self) -> ReadWriteSet:
        return self.program.read_write_set(self.etags)

    @property
    def has_receipt(self) -> bool:
        """Whether its reply is recorded, so that a retry is not applied twice."""
        return bool(self.request_id and (self.program.writes or self.program.deletes))

    def expiry_of(self, write: Write) -> Expiry | None:
        """The expiry that a write sets, or None to keep the old one. Only an update inherits an expiry."""
        is_update = write.name in self.program.updated or write.name in self.etags
        return write.expiry or (None if is_update else Expiry())


class Piped(abc.ABC):
    """An output that is streamed through this process, and is never whole in its memory."""

    dtype: DType
    shape: Shape

    @abc.abstractmethod
    def batches(self) -> AsyncIterator[list[Array]]:
        """The output's bytes in order, in lists of at most a chunk."""


class Result(NamedTuple):
    """What a call returns to its transport."""

    #: The reply, without its outputs.
    response: service_pb2.RunResponse
    #: Dense views in host memory or, if there is a reader, any values on `device`.
    outputs: Sequence[Value | Piped]
    device: Device
    #: Keeps the snapshot of the stored buffers that the outputs share.
    reader: Reader | None = None
    #: The devices of those outputs' buffers that are elsewhere.
    remote: Mapping[Buffer, Device] = MappingProxyType({})

    def close(self) -> None:
        """Call it once the outputs have been read, or never will be."""
        if self.reader:
            self.reader.close()
