"""What the blocking pipelines share. They have no thread to read: one caller at a time reads for all."""

from __future__ import annotations

import abc
import math
import os
import queue
import threading
import time
from typing import ClassVar, TypeAlias

from tensorsift._actions import Pipelined, Reply
from tensorsift._errors import Error
from tensorsift._shared.status import connection_lost, timed_out
from tensorsift._transport.loan import Loan
from tensorsift._transport.pipeline import BATCH_CALLS, WAITER, Pipeline

#: After this long with no call, a stream is read first. A call is then not sent on one that has ended.
IDLE_SECONDS = 0.005

#: Gets a call's outcome, or None when it is that caller's turn to read.
_Box: TypeAlias = "queue.SimpleQueue[Reply | Error | None]"


class BlockingPipeline(Pipeline):
    """Thread-safe.

    The callers that one message answers wake each other in turn, since they would only queue for the GIL if
    they all woke at once. They tend to call again, and those calls share a message.
    """

    #: A lone caller polls for its reply for this long before it sleeps, if its last reply came in that time.
    #: Sleeping and waking take longer than a look-up.
    SPIN_SECONDS: ClassVar[float]

    def __init__(self, address: str) -> None:
        super().__init__(address)
        #: Guards the pipeline's state, and is not held during I/O, which would let other threads queue on it.
        self._lock = threading.RLock()
        self._reading = threading.Lock()
        self._reader: _Box | None = None
        #: The callers that have been given their outcome but have not run since, and those that are next.
        self._woken: set[_Box] = set()
        self._ready: dict[_Box, Reply | Error] = {}
        self._last_call = time.monotonic()
        self._may_spin = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1
        #: Until when the reader polls without sleeping, and whether the last one had its reply by then.
        self._spins_until, self._was_quick = -math.inf, self._may_spin

    def call(self, action: Pipelined, loan: Loan | None = None) -> Reply:
        box: _Box = queue.SimpleQueue()
        tag, now = 0, time.monotonic()
        deadline = math.inf if action.timeout is None else now + action.timeout
        is_idle, self._last_call = now - self._last_call > IDLE_SECONDS, now
        try:
            if is_idle:
                self._catch_up()
            with self._lock:
                tag, raw = self.add(action, box, loan)
                self._outbox.append(raw)
            if not self._woken or len(self._outbox) >= BATCH_CALLS:
                self._send()
            outcome = self._await(tag, box, deadline)
        except Error:
            self._cancel(tag)
            raise
        except BaseException:  # An interrupt may have come between any two changes of the state.
            self.close(connection_lost(self.address))
            raise
        finally:
            self._leave(box)
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    @abc.abstractmethod
    def close(self, error: Error | None) -> None:
        """End the stream at once, from any thread, and fail its calls."""

    @abc.abstractmethod
    def _send(self) -> None:
        """Start to send the outbox, without waiting. `_poll` sends whatever is left."""

    @abc.abstractmethod
    def _poll(self, deadline: float) -> bool:
        """Handle the stream's next event, and return False if there was none by then. Only the reader may."""

    def _deliver(self, waiter: _Box, outcome: Reply | Error) -> None:
        if self._woken and self.is_open and waiter is not self._reader:
            self._ready[waiter] = outcome
        else:
            self._woken.add(waiter)
            waiter.put(outcome)

    def _catch_up(self) -> None:
        if self._reading.acquire(False):
            try:
                while self.is_open and self._poll(-math.inf):
                    pass
            finally:
                self._reading.release()

    def _await(self, tag: int, box: _Box, deadline: float) -> Reply | Error:
        while True:
            if self._reading.acquire(False):
                try:
                    self._reader, soon = box, time.monotonic() + self.SPIN_SECONDS
                    if self._was_quick and len(self.waiting) == 1:
                        self._spins_until = min(soon, deadline)
                    while (now := time.monotonic()) < deadline and tag in self.waiting:
                        self._poll(deadline)
                    self._was_quick = self._may_spin and now < soon
                finally:
                    self._spins_until = -math.inf
                    self._reading.release()
            seconds = deadline - time.monotonic()
            try:
                if outcome := box.get(True, None if seconds == math.inf else max(0, seconds)):
                    return outcome
            except queue.Empty:
                if seconds <= 0:
                    raise timed_out(self.address) from None

    def _cancel(self, tag: int) -> None:
        with self._lock:
            if raw := self.give_up(tag):
                self._outbox.append(raw)
        self._send()

    def _leave(self, box: _Box) -> None:
        """Wake the next caller that has an outcome. The last sends the outbox, and finds a reader."""
        with self._lock:
            self._woken.discard(box)
            self._ready.pop(box, None)
            if self._ready and not self._woken:
                self._woken.add(following := next(iter(self._ready)))
                following.put(self._ready.pop(following))
        if self._woken or not (self.waiting or self._outbox):
            return
        self._send()
        if not self._reading.locked():
            for waiting in reversed(list(self.waiting.values())):  # The last will read for the longest.
                if box := waiting[WAITER]:
                    box.put(None)
                    break
