"""Lets calls in, pays for what gRPC holds on their behalf, and cancels transfers that have stopped.

Until we ask for a message, flow control keeps all but a window of it with its sender. Once we ask, gRPC takes
in up to 16 MiB before we learn the size. So each read needs a *place*. A few places are part of the fixed
overhead, more are paid for while the budget has plenty of room, and beyond that reads wait in line. A slow
caller's read gives up its place to those in line, and goes on without one.

The budget cannot count the windows of waiting calls, which gRPC widens to 4 MiB or more, or the reads with no
place. Nor do we see every waiting call: gRPC hands them over one at a time, so a crowd builds up inside it
while large messages keep the event loop busy. At such times the process's resident memory is watched. Past a
ceiling, senders are throttled, and waiting and slow reads are ended.

Time is counted in patrols, so that a busy event loop does not make every caller look slow.
"""

from __future__ import annotations

import asyncio
import collections
import math
from typing import Any

import grpc

from tensorsift import DeadlineExceeded, Error, ResourceExhausted
from tensorsift._shared.status import to_status
from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift_server.device.allocator import CachingAllocator, Lease
from tensorsift_server.device.resident_memory import ResidentMemory
from tensorsift_server.execute.call import SMALL_BYTES
from tensorsift_server.rpc import grpc_compat
from tensorsift_server.rpc.connections import Meter

TICK_SECONDS = 0.25
STALL_SECONDS = 30.0
MEMORY_SECONDS = 2.0  # How long a transfer may stall while others are refused for want of memory.
PLACE_SECONDS = 0.25  # How long a read keeps its place while others wait for one.
WAIT_SECONDS = 1.5  # In line for a place, for a call's first message. An upload under way waits on.
WATCH_SECONDS = 0.02  # Between checks for reads that must end to free memory.
RETRY_SECONDS = 0.05
MAX_CALLS = 2048
FREE_PLACES = 4
PAID_SHARE = 4  # Places take at most a quarter of the memory that is otherwise free.
WINDOW_BYTES = 256 << 10  # What gRPC accepts on each call unasked, until it has measured the network.
FRAMING_BYTES = 512  # More than HTTP/2 adds to a small call.
PROGRESS_BYTES = 4 << 10  # Less than this does not end a stall, so that empty chunks cannot hold memory.
#: A call's own objects, and how many times over a message is held on its way in or out.
CALL_BYTES, MESSAGE_COPIES = 2 * SMALL_BYTES, 2
#: Calls may pass the budget by this much together, so that a full server can still list, send and delete.
OVERDRAFT_BYTES = 8 << 20


class Admission:
    """For the event loop's thread alone."""

    def __init__(
        self,
        host: CachingAllocator,
        heap: ResidentMemory,
        max_calls: int = MAX_CALLS,
        free_places: int = FREE_PLACES,
        may_pay: bool = True,
    ) -> None:
        self.calls = 0
        self.host = host
        #: Seconds of patrols so far.
        self.clock = 0.0
        self.reading: set[RpcContext] = set()
        self.writing: set[RpcContext] = set()
        self.meter = Meter()
        self._heap = heap
        self._watcher: asyncio.TimerHandle | None = None
        self._max_calls = max_calls
        self._free = free_places
        self._may_pay = may_pay
        self._paid: list[Lease] = []
        #: Each waiting read, and when it is to be refused.
        self._line: collections.deque[tuple[asyncio.Future[bool], float]] = collections.deque()
        self._short_of_memory = self._short_of_places = False

    def enter(self) -> None:
        if self.calls >= self._max_calls:
            raise _busy(f"{self._max_calls} calls are in flight")
        self.calls += 1

    def leave(self) -> None:
        self.calls -= 1

    def note(self, error: Error) -> None:
        """Told of each failed call."""
        self._short_of_memory |= error.reason == "MEMORY_FULL" and error.retry_after is not None

    def take_place(self) -> bool:
        if self._free:
            self._free -= 1
            return True
        paid = len(self._paid) * MAX_MESSAGE_BYTES
        if not self._may_pay or PAID_SHARE * (paid + MAX_MESSAGE_BYTES) > self.host.room() + paid:
            return False
        self._paid.append(self.host.charge(MAX_MESSAGE_BYTES, is_shared=True))
        return True

    async def wait_for_place(self, is_first: bool) -> None:
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._line.append((turn, self.clock + WAIT_SECONDS if is_first else math.inf))
        self._short_of_places = True
        self.watch_memory()
        try:
            if not await turn:
                raise _busy("too many messages are arriving at once")
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.result():
                self.leave_place()
            raise

    def leave_place(self) -> None:
        while self._line:
            turn, _ = self._line.popleft()
            if not turn.done():
                return turn.set_result(True)
        if self._paid:
            self._paid.pop()
        else:
            self._free += 1

    def watch_memory(self) -> None:
        self._heap.watch()
        if not self._watcher:
            self._watcher = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._check_memory)

    def reap_stalled(self) -> None:
        self.clock += TICK_SECONDS
        self._credit_slow_transfers()
        self._refuse_waiters(self.clock)
        patience = MEMORY_SECONDS if self._short_of_memory else STALL_SECONDS
        are_places_wanted = self._short_of_places or bool(self._line)
        self._short_of_memory = self._short_of_places = False
        for rpc in [one for one in self.writing if one.stalled_seconds() > patience]:
            rpc.reset()
        for rpc in list(self.reading):
            seconds = rpc.stalled_seconds()
            if seconds > STALL_SECONDS:
                rpc.end(DeadlineExceeded("TRANSFER_STALLED", f"no bytes came for {STALL_SECONDS:g} s"))
            elif seconds > patience:
                message = f"no bytes came for {seconds:g} s, and other calls need the room; try again"
                rpc.end(ResourceExhausted("TRANSFER_STALLED", message, RETRY_SECONDS))
            elif are_places_wanted and rpc.has_place and self.clock - rpc.began > PLACE_SECONDS:
                rpc.has_place, rpc.is_slow = False, True
                self.leave_place()
                self.watch_memory()

    def _credit_slow_transfers(self) -> None:
        """A message that is still on its way makes progress whenever its connection does."""
        by_peer: dict[str, list[RpcContext]] = collections.defaultdict(list)
        for rpc in (*self.reading, *self.writing):
            if self.clock - rpc.began > TICK_SECONDS or rpc.is_slow:
                by_peer[rpc.context.peer()].append(rpc)
        for peer, nbytes in self.meter.measure(by_peer.keys()).items():
            for rpc in by_peer[peer]:
                rpc.credit(nbytes, len(by_peer[peer]))

    def _check_memory(self) -> None:
        self._watcher = None
        slow = [rpc for rpc in self.reading if rpc.is_slow]
        if self._line or slow:
            if self._heap.is_overgrown:
                self._refuse_waiters(math.inf)
                for rpc in slow:
                    rpc.end(_busy("too many large messages are arriving at once"))
            self.watch_memory()

    def _refuse_waiters(self, now: float) -> None:
        for turn, give_up in self._line:
            if give_up <= now and not turn.done():
                turn.set_result(False)
        self._line = collections.deque(waiter for waiter in self._line if not waiter[0].done())


class RpcContext:
    """One call. Its messages pass through here."""

    __slots__ = (
        "_admission",
        "_credited",
        "_ending",
        "_has_read",
        "_moved",
        "_since",
        "_task",
        "abort_error",
        "began",
        "charges",
        "context",
        "has_place",
        "is_slow",
    )

    def __init__(self, admission: Admission, context: Any) -> None:
        self.context = context
        #: Held until gRPC has let go of the reply.
        self.charges: list[Lease] = []
        #: Why the call was ended from outside, if it was.
        self.abort_error: Error | None = None
        #: Whether its read has a place, and whether it once kept others waiting, and so takes none.
        self.has_place = self.is_slow = False
        self._admission = admission
        self._ending: asyncio.Task[None] | None = None
        self._task: asyncio.Task[Any] | None = None
        self._has_read = False
        #: When its current message began to move, and when it last made progress.
        self.began = self._since = admission.clock
        #: The bytes since that progress, and those that its connection has moved during this message.
        self._moved = self._credited = 0

    def charge(self, nbytes: int) -> None:
        """Any thread may call this. Half of the overdraft is kept for small calls."""
        overdraft = OVERDRAFT_BYTES if nbytes < WINDOW_BYTES else OVERDRAFT_BYTES // 2
        self.charges.append(self._admission.host.charge(nbytes, overdraft))

    async def receive(self, has_place: bool = False) -> Any:
        """The next message, or `grpc.aio.EOF`."""
        admission = self._admission
        if self.is_slow:
            admission.watch_memory()
        elif not (has_place or admission.take_place()):
            await admission.wait_for_place(is_first=not self._has_read)
            self._since = admission.clock
        if self._moved >= PROGRESS_BYTES:
            self._since, self._moved = admission.clock, 0
        self.has_place, self._has_read, self.began, self._credited = (
            not self.is_slow,
            True,
            admission.clock,
            0,
        )
        admission.reading.add(self)
        try:
            raw = await self.context.read()
        except grpc.aio.AbortError as abort:
            abort.__traceback__ = None
        finally:
            admission.reading.discard(self)
            if self.has_place:
                self.has_place = False
                admission.leave_place()
        if self.abort_error:
            raise self.abort_error
        if raw is not grpc.aio.EOF:
            self._moved += len(raw)
            if len(raw) > WINDOW_BYTES:
                admission.watch_memory()
            elif admission.meter.watched and len(raw) <= SMALL_BYTES:
                admission.meter.discount(self.context.peer(), len(raw) + FRAMING_BYTES)
        return raw

    def credit(self, nbytes: int, transfers: int) -> None:
        """Its connection, which has this many slow transfers, has moved these bytes.

        Once it has moved more than all their messages can hold, the bytes must be other calls'.
        """
        self._credited += nbytes
        if self._credited <= (transfers + 1) * MAX_MESSAGE_BYTES:
            self._moved += nbytes
        if self._moved >= PROGRESS_BYTES:
            self._since, self._moved = self._admission.clock, 0

    async def send(self, message: bytes) -> None:
        self._watch_write()
        try:
            await self.context.write(message)
        finally:
            self._admission.writing.discard(self)

    def finish(self, reply_bytes: int) -> None:
        """gRPC sends a unary reply after its handler has returned, but in the same task."""
        if reply_bytes > SMALL_BYTES:
            self._watch_write().add_done_callback(self._close)
            return
        if self._admission.meter.watched:
            self._admission.meter.discount(self.context.peer(), reply_bytes)
        self._close()

    def stalled_seconds(self) -> float:
        return self._admission.clock - self._since

    def end(self, error: Error) -> None:
        """Send the status, which ends the read. Cancelling the read would leak a message that just came."""
        self._admission.reading.discard(self)
        self.abort_error = error
        self._ending = asyncio.create_task(_abort(self.context, to_status(error)))

    async def abort(self, status: tuple[Any, ...]) -> None:
        """Fail the call, unless `end` has. The handler then returns."""
        ending, self._ending, self.abort_error = self._ending, None, None
        await (ending or _abort(self.context, status))

    def reset(self) -> None:
        self._admission.writing.discard(self)
        if self._task:
            grpc_compat.reset(self._task)

    def _watch_write(self) -> asyncio.Task[Any]:
        self._task, self._credited = asyncio.current_task(), 0
        self.began = self._since = self._admission.clock
        assert self._task
        self._admission.writing.add(self)
        return self._task

    def _close(self, _: object = None) -> None:
        self._admission.writing.discard(self)
        self._task = None
        self.charges.clear()


async def _abort(context: Any, status: tuple[Any, ...]) -> None:
    try:
        await context.abort(*status)
    except grpc.aio.AbortError as abort:
        abort.__traceback__ = None  # The call keeps it, and this cycle would keep the call and its buffers.
    except grpc.aio.InternalError:
        pass  # The caller has gone.


def _busy(cause: str) -> ResourceExhausted:
    return ResourceExhausted("QUEUE_FULL", f"{cause}; try again", RETRY_SECONDS)
