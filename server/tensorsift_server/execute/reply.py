"""Describes how a transport sends replies, so that a reply can be refused or charged before the commit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorsift._shared.status import ReplyTooLarge
from tensorsift._shared.wire import CHUNK_BYTES, MAX_MESSAGE_BYTES, PAGE_BYTES, whole_pages
from tensorsift_kernels.view import Buffer, DType, Shape, View
from tensorsift_server.ir.types import Typed, max_bytes
from tensorsift_server.plan.program import Program


def reply_too_large(problem: str, output_bytes: int) -> ReplyTooLarge:
    error = ReplyTooLarge("REPLY_TOO_LARGE", f"{problem}; use RunStream. Nothing was written")
    error.output_bytes = output_bytes
    return error


class LentMemory:
    """Pages that a caller has lent for one call's outputs, each of which gets whole pages.

    It is the buffer of their views, whose offsets count from the start of the caller's shared memory.
    """

    def __init__(self, shared: Buffer, start: int, nbytes: int) -> None:
        self.address = shared.address
        self._shared, self._start, self._nbytes = shared, start, nbytes
        self._used = self._reserved = 0

    def empty(self, dtype: DType, shape: Shape) -> View | None:
        """The next pages, if there are enough besides those that are reserved."""
        nbytes = whole_pages(math.prod(shape) * dtype.size)
        if self._used + self._reserved + nbytes > self._nbytes:
            return None
        self._used += nbytes
        return View(self, dtype, shape, None, (self._start + self._used - nbytes) // dtype.size)

    def holds(self, output: object) -> bool:
        return isinstance(output, View) and output.buffer is self

    def check_room(self, nbytes: int) -> None:
        if (needed := self._used + self._reserved + nbytes) > self._nbytes:
            raise reply_too_large(f"the outputs need {needed:,} bytes, and {self._nbytes:,} are lent", needed)

    def reserve(self, outputs: Sequence[Typed]) -> None:
        """Keep pages for those of the outputs that are not here yet, or refuse the reply."""
        nbytes = sum(whole_pages(max_bytes(output)) for output in outputs if not self.holds(output))
        self.check_room(nbytes)
        self._reserved += nbytes

    def take_reserved(self, dtype: DType, shape: Shape) -> View:
        self._reserved -= whole_pages(math.prod(shape) * dtype.size)
        view = self.empty(dtype, shape)
        assert view
        return view


class ReplyFormat(NamedTuple):
    """A transport's limit on a reply, and upper bounds on the size of each part of one."""

    #: The most that one message holds. A larger reply is streamed from the devices, or refused.
    max_bytes: int
    #: Whether the outputs' data follows the first message, in chunks.
    is_streamed: bool
    #: Overheads: for each tensor, for each of its extents, and for each stored name in the reply.
    tensor_bytes: int = 0
    extent_bytes: int = 0
    name_bytes: int = 0
    #: The size of an element that is sent as a number. Zero if elements are sent as raw bytes.
    number_bytes: int = 0
    #: How many copies of a message, and of a chunk, exist while it is encoded and sent.
    message_copies: int = 0
    chunk_copies: int = 0
    #: A reply up to this size is covered by what the transport charges for every request.
    prepaid_bytes: int = 0
    #: Where streamed outputs go in place of chunks. They must all fit.
    lent: LentMemory | None = None

    def check(self, nbytes: int, outputs: int) -> None:
        """Refuse a reply of at least this size, with this many outputs, if it cannot be sent."""
        if nbytes <= self.max_bytes:
            return
        if self.lent:
            self.lent.check_room(nbytes)
        elif not self.is_streamed:
            problem = f"the reply needs {nbytes:,} bytes, and one message holds {self.max_bytes:,}"
            raise reply_too_large(problem, nbytes + outputs * PAGE_BYTES)

    def size(self, outputs: Sequence[Typed], program: Program, describes: bool) -> int:
        """A bound on the size of the reply, as one message."""
        total = self.tensor_bytes
        for output in outputs:
            total += math.prod(output.shape) * (self.number_bytes or output.dtype.size)  # type: ignore[arg-type]
            total += self.tensor_bytes + self.extent_bytes * len(output.shape)
        for name in (*program.stored, *(write.name for write in program.writes)):
            total += self.name_bytes + len(name.encode()) * (1 + describes)
        return total

    def memory(self, size: int, outputs: Sequence[Typed]) -> int:
        """The host memory to charge for sending a reply of that size."""
        if size <= self.prepaid_bytes:
            return 0
        data = sum(map(max_bytes, outputs)) if self.is_streamed else 0
        return self.message_copies * (size - data) + self.chunk_copies * min(data, CHUNK_BYTES)


#: For a result that this process reads itself. Nothing is encoded, so nothing is charged.
IN_PROCESS = ReplyFormat(MAX_MESSAGE_BYTES, is_streamed=True)
