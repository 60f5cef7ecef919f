"""Describes how a transport sends replies, so that a reply can be refused or charged before the commit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorsift._shared.wire import CHUNK_BYTES, MAX_MESSAGE_BYTES
from tensorsift_server.ir.types import Typed, max_bytes
from tensorsift_server.plan.program import Program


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
