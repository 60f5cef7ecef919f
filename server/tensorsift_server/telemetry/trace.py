"""Times the phases of a call. Each layer marks its phase on the trace of the running task."""

from contextvars import ContextVar
from time import perf_counter
from typing import Literal, TypeAlias

Phase: TypeAlias = Literal["receive", "locks", "plan", "queue", "run", "commit", "sync", "send"]


class Trace:
    """What metrics and logs report of one call. After `stop`, its phases add up to the call's time."""

    __slots__ = (
        "_since",
        "device",
        "held",
        "method",
        "op",
        "phase",
        "received",
        "request_id",
        "seconds",
        "sent",
    )

    def __init__(self, method: str) -> None:
        self.method = method
        self.op = self.device = self.request_id = ""
        #: The bytes of its messages.
        self.received = self.sent = 0
        #: The bytes that the call holds now, by the name of the device. Each allocator keeps its own count.
        self.held: dict[str, int] = {}
        self.phase: Phase = "receive"
        self.seconds: dict[Phase, float] = {}
        self._since = perf_counter()

    def enter(self, phase: Phase) -> None:
        now, ended = perf_counter(), self.phase
        self.seconds[ended] = self.seconds.get(ended, 0.0) + now - self._since
        self.phase, self._since = phase, now

    def stop(self) -> float:
        """End the last phase, and return the call's time in seconds."""
        self.enter("send")
        return sum(self.seconds.values())


#: Work that no call asked for, such as loading and expiry, uses the default, which nothing reads.
TRACE = ContextVar("trace", default=Trace(""))  # noqa: B039
