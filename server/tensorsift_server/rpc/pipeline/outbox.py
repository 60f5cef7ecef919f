"""The replies that wait to be sent on one stream, and their charges on the budget."""

import asyncio
import bisect
import collections
import itertools

from tensorsift_server.device.allocator import CachingAllocator, Lease
from tensorsift_server.execute.request import OVERDRAFT_BYTES, Request
from tensorsift_server.rpc.codec.encode import MESSAGE_COPIES

MESSAGE_BYTES = 1 << 20  # A message takes no more replies once it has this much.
FULL_BYTES = 512 << 10  # With this much unsent, the stream starts no more calls.
FREE_BYTES = 64 << 10  # Unsent replies up to this size are part of the stream's own overhead.
CHARGE_BYTES = 128 << 10  # The least that is charged at a time, so that small replies share a charge.


class Outbox:
    """A queue with one consumer, which `wake` wakes. Not thread-safe: use it from the event loop."""

    def __init__(self, host: CachingAllocator) -> None:
        #: The bytes that are queued or being sent.
        self.nbytes = 0
        self._host, self._loop = host, asyncio.get_running_loop()
        self._replies: list[bytes] = []
        #: The requests that have paid for some of those, each with the stream's bytes up to its end.
        self._requests: collections.deque[tuple[int, Request]] = collections.deque()
        #: The bytes that are being sent, and those that have gone.
        self._taken = self._sent = 0
        self._covered = FREE_BYTES
        self._charges: list[Lease] = []
        self._consumer: asyncio.Future[None] | None = None
        self._has_room = asyncio.Event()

    def add(self, reply: bytes, request: Request | None = None) -> None:
        """Queue a reply that is small, or that `request` has paid for. That is released once it is sent."""
        self._replies.append(reply)
        self.nbytes += len(reply)
        if request:
            self._requests.append((self._sent + self.nbytes, request))

    def add_unpaid(self, reply: bytes) -> None:
        """Charge the budget for a reply and queue it, or raise."""
        if (missing := self.nbytes + len(reply) - self._covered) > 0:
            more = max(missing, CHARGE_BYTES)
            self._charges.append(
                self._host.charge(MESSAGE_COPIES * more, OVERDRAFT_BYTES // 2, is_shared=True)
            )
            self._covered += more
        self._replies.append(reply)
        self.nbytes += len(reply)

    def wake(self) -> None:
        if self._consumer and not self._consumer.done():
            self._consumer.set_result(None)

    def woken(self) -> asyncio.Future[None]:
        """A future that the next `wake` completes."""
        self._consumer = self._loop.create_future()
        return self._consumer

    async def wait_for_room(self) -> None:
        while self.nbytes >= FULL_BYTES:
            self._has_room.clear()
            await self._has_room.wait()

    def take(self) -> bytes:
        """The next message. Call `sent` once it has gone."""
        count = len(self._replies)
        if self.nbytes > MESSAGE_BYTES:
            count = 1 + bisect.bisect_left(list(itertools.accumulate(map(len, self._replies))), MESSAGE_BYTES)
        message = b"".join(self._replies[:count])
        del self._replies[:count]
        self._taken += len(message)
        return message

    def sent(self) -> None:
        if self.nbytes >= FULL_BYTES:
            self._has_room.set()
        self.nbytes, self._sent, self._taken = self.nbytes - self._taken, self._sent + self._taken, 0
        while self._requests and self._requests[0][0] <= self._sent:
            self._requests.popleft()[1].release()
        if self._charges and not self.nbytes:
            self._charges, self._covered = [], FREE_BYTES

    def clear(self) -> None:
        self._replies, self._taken = [], self.nbytes
        self.sent()
