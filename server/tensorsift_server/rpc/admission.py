"""Lets calls in before their messages are read, and cancels transfers that have stopped.

gRPC holds a message of up to 16 MiB before we learn its size. So only a few calls may be reading their first
message at once; the others wait, and flow control keeps their bytes with their senders.
"""

import asyncio
import time
from typing import Any

from tensorsift._errors import DeadlineExceeded, ResourceExhausted
from tensorsift._wire import MAX_MESSAGE_BYTES
from tensorsift_server.pool.memory import Arena, Lease

STALL_SECONDS = 30.0
GRACE_SECONDS = 0.5  # A slower reader gives its turn to the next, so that it holds up nobody.
MIN_READERS = 4
MAX_CALLS = 2048
RETRY_SECONDS = 0.05
#: A call's own objects, and how many times over its message is held while it is decoded.
CALL_BYTES, MESSAGE_COPIES = 8 << 10, 2
#: Small calls may pass the budget by this much together, so that a full server can still list and delete.
OVERDRAFT_BYTES, SMALL_MESSAGE_BYTES = 4 << 20, 64 << 10


class Admission:
    """For the event loop's thread alone."""

    def __init__(self, host: Arena) -> None:
        self.calls = 0
        self._host = host
        self._turns = asyncio.Semaphore(max(MIN_READERS, host.limit // (8 * MAX_MESSAGE_BYTES)))
        #: Each transfer under way, with when it began; and those of them that hold a turn.
        self._watched: dict[asyncio.Timeout, float] = {}
        self._with_turn: set[asyncio.Timeout] = set()

    def enter(self) -> None:
        if self.calls >= MAX_CALLS:
            raise ResourceExhausted(
                "QUEUE_FULL", f"{MAX_CALLS} calls are in flight; try again", RETRY_SECONDS
            )
        self.calls += 1

    def leave(self) -> None:
        self.calls -= 1

    async def first_message(self, context: Any) -> Any:
        """The call's first message, or `grpc.aio.EOF`."""
        await self._turns.acquire()
        return await self.transfer(context.read(), has_turn=True)

    def charge(self, nbytes: int) -> Lease:
        """Pay for a call whose message has this size."""
        overdraft = OVERDRAFT_BYTES if nbytes <= SMALL_MESSAGE_BYTES else 0
        return self._host.charge(CALL_BYTES + MESSAGE_COPIES * nbytes, overdraft)

    async def transfer(self, step: Any, has_turn: bool = False) -> Any:
        """Await one read or write. `patrol` sets its timeout, which saves a timer for each."""
        timeout = asyncio.timeout(None)
        self._watched[timeout] = time.monotonic()
        if has_turn:
            self._with_turn.add(timeout)
        try:
            async with timeout:
                return await step
        except TimeoutError:
            raise DeadlineExceeded("TRANSFER_STALLED", f"no message moved for {STALL_SECONDS:g} s") from None
        finally:
            self._watched.pop(timeout, None)
            self._end_turn(timeout)

    def patrol(self) -> None:
        """To be called a few times a second."""
        now = time.monotonic()
        for timeout, began in list(self._watched.items()):
            if now - began > GRACE_SECONDS:
                self._end_turn(timeout)
            if now - began > STALL_SECONDS:
                del self._watched[timeout]
                timeout.reschedule(0)

    def _end_turn(self, timeout: asyncio.Timeout) -> None:
        if timeout in self._with_turn:
            self._with_turn.remove(timeout)
            self._turns.release()
