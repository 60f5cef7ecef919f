"""Admission control: limits calls and concurrent reads, and ends transfers that have stalled.

Until the server asks for a message, flow control leaves all but one window of it with the sender. Once it
asks, gRPC accepts up to 16 MiB before the size is known. So each read needs a *read permit*. A few permits
are part of the server's fixed overhead, more are charged to the budget while it has plenty of room, and
further reads queue. When reads are queued, a slow caller's read loses its permit and continues without one.

The budget cannot count the windows of waiting calls, which gRPC widens to 4 MiB or more, or the reads that
have no permit. Nor is every waiting call visible: gRPC hands them over one at a time, so they pile up inside
it while large messages keep the event loop busy. At such times the process's resident memory is watched.
Past a ceiling, senders are throttled, and queued and slow reads are ended.

Timeouts count ticks of a 250 ms timer, so that a busy event loop does not make every caller look slow.
"""

from __future__ import annotations

import asyncio
import collections
import math
from typing import Protocol

from tensorsift import DeadlineExceeded, Error, ResourceExhausted
from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift_server.device.allocator import CachingAllocator, FullOfImages, Lease
from tensorsift_server.device.resident_memory import ResidentMemory
from tensorsift_server.rpc.connections import Meter

TICK_SECONDS = 0.25
STALL_SECONDS = 30.0
MEMORY_SECONDS = 2.0  # How long a transfer may stall while other calls are refused for lack of memory.
PERMIT_SECONDS = 0.25  # How long a read keeps its permit while others wait for one.
WAIT_SECONDS = 1.5  # How long a call's first read waits for a permit. Later reads wait without limit.
WATCH_SECONDS = 0.02  # The interval between checks for reads that must end to free memory.
RETRY_SECONDS = 0.05
MAX_CALLS = 2048
FREE_PERMITS = 4
CHARGED_SHARE = 4  # Charged permits take at most a quarter of the memory that is otherwise free.
WINDOW_BYTES = 256 << 10  # Each call's flow-control window, until gRPC has measured the network.


class Transfer(Protocol):
    """A call that is reading or writing a message, as admission sees it."""

    #: When the current message began to move, on `Admission.clock`.
    began: float
    has_permit: bool
    #: Whether one of its reads has kept others waiting. It then takes no more permits.
    is_slow: bool

    def peer(self) -> str: ...
    def stalled_seconds(self) -> float: ...
    def credit(self, nbytes: int, transfers: int) -> None: ...
    def end(self, error: Error) -> None: ...
    def reset(self) -> None: ...


class Admission:
    """Counts calls in flight, and hands out read permits. Not thread-safe: use it from the event loop."""

    def __init__(
        self,
        host: CachingAllocator,
        resident: ResidentMemory,
        max_calls: int = MAX_CALLS,
        free_permits: int = FREE_PERMITS,
        may_charge: bool = True,
    ) -> None:
        self.calls = 0
        self.host = host
        #: The ticks so far, in seconds.
        self.clock = 0.0
        self.reading: set[Transfer] = set()
        self.writing: set[Transfer] = set()
        self.meter = Meter()
        self._resident = resident
        self._watcher: asyncio.TimerHandle | None = None
        self._max_calls = max_calls
        self._free_permits = free_permits
        self._may_charge = may_charge
        self._charged_permits: list[Lease] = []
        #: For each queued read: a future that says whether it got a permit, and when to refuse it.
        self._waiters: collections.deque[tuple[asyncio.Future[bool], float]] = collections.deque()
        self._short_of_memory = self._short_of_permits = False

    def enter(self) -> None:
        """Admit a call until `leave`, or refuse it."""
        if self.calls >= self._max_calls:
            raise _busy(f"{self._max_calls} calls are in flight")
        self.calls += 1

    def leave(self) -> None:
        self.calls -= 1

    def record_failure(self, error: Error) -> None:
        """A call that was refused for memory shortens the stall timeout until the next tick.

        Not so if it was refused for before-images: writers then give way to the download.
        """
        if not isinstance(error, FullOfImages):
            self._short_of_memory |= error.reason == "MEMORY_FULL" and error.retry_after is not None

    def try_acquire_permit(self) -> bool:
        if self._free_permits:
            self._free_permits -= 1
            return True
        charged = len(self._charged_permits) * MAX_MESSAGE_BYTES
        if not self._may_charge or CHARGED_SHARE * (charged + MAX_MESSAGE_BYTES) > self.host.room() + charged:
            return False
        self._charged_permits.append(self.host.charge(MAX_MESSAGE_BYTES, is_shared=True))
        return True

    async def wait_for_permit(self, is_first_read: bool) -> None:
        granted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiters.append((granted, self.clock + WAIT_SECONDS if is_first_read else math.inf))
        self._short_of_permits = True
        self.watch_memory()
        try:
            if not await granted:
                raise _busy("too many messages are arriving at once")
        except asyncio.CancelledError:
            if not granted.cancelled() and granted.result():
                self.release_permit()
            raise

    def release_permit(self) -> None:
        while self._waiters:
            granted, _ = self._waiters.popleft()
            if not granted.done():
                return granted.set_result(True)
        if self._charged_permits:
            self._charged_permits.pop()
        else:
            self._free_permits += 1

    def watch_memory(self) -> None:
        """Watch resident memory for as long as any read is queued or slow."""
        self._resident.watch()
        if not self._watcher:
            self._watcher = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._check_memory)

    def is_short_of_resident_memory(self) -> bool:
        """Whether resident memory is past its ceiling, although freed memory has been returned."""
        if self._resident.is_past_slack():
            self._resident.watch()
        return self._resident.is_over_ceiling

    def reap_stalled(self) -> None:
        """Advance the clock, end stalled transfers and take back slow reads' permits. Call it every tick."""
        self.clock += TICK_SECONDS
        self._credit_slow_transfers()
        self._refuse_waiters(self.clock)
        timeout = MEMORY_SECONDS if self._short_of_memory else STALL_SECONDS
        are_permits_wanted = self._short_of_permits or bool(self._waiters)
        self._short_of_memory = self._short_of_permits = False
        for write in [write for write in self.writing if write.stalled_seconds() > timeout]:
            write.reset()
        for read in list(self.reading):
            seconds = read.stalled_seconds()
            if seconds > STALL_SECONDS:
                read.end(DeadlineExceeded("TRANSFER_STALLED", f"no bytes came for {STALL_SECONDS:g} s"))
            elif seconds > timeout:
                message = f"no bytes came for {seconds:g} s, and other calls need the room; try again"
                read.end(ResourceExhausted("TRANSFER_STALLED", message, RETRY_SECONDS))
            elif are_permits_wanted and read.has_permit and self.clock - read.began > PERMIT_SECONDS:
                read.has_permit, read.is_slow = False, True
                self.release_permit()
                self.watch_memory()

    def _credit_slow_transfers(self) -> None:
        """gRPC reports only whole messages, so bytes on a transfer's connection count as its progress."""
        by_peer: dict[str, list[Transfer]] = collections.defaultdict(list)
        for transfer in (*self.reading, *self.writing):
            if self.clock - transfer.began > TICK_SECONDS or transfer.is_slow:
                by_peer[transfer.peer()].append(transfer)
        for peer, nbytes in self.meter.measure(by_peer.keys()).items():
            for transfer in by_peer[peer]:
                transfer.credit(nbytes, len(by_peer[peer]))

    def _check_memory(self) -> None:
        self._watcher = None
        slow_reads = [read for read in self.reading if read.is_slow]
        if self._waiters or slow_reads:
            if self._resident.is_over_ceiling:
                self._refuse_waiters(math.inf)
                for read in slow_reads:
                    read.end(_busy("too many large messages are arriving at once"))
            self.watch_memory()

    def _refuse_waiters(self, now: float) -> None:
        for granted, give_up in self._waiters:
            if give_up <= now and not granted.done():
                granted.set_result(False)
        self._waiters = collections.deque(waiter for waiter in self._waiters if not waiter[0].done())


def _busy(cause: str) -> ResourceExhausted:
    return ResourceExhausted("QUEUE_FULL", f"{cause}; try again", RETRY_SECONDS)
