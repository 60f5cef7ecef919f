"""Counts each finished call, passes its trace to the metrics, and logs it if it was slow."""

import logging
import time
from collections.abc import Callable
from typing import Protocol

import cachetools

from tensorsift import Error
from tensorsift_server.errors import quoted
from tensorsift_server.telemetry.call_counts import CallCounts
from tensorsift_server.telemetry.trace import Trace

log = logging.getLogger(__name__)

SLOW_SECONDS = 1.0
MAX_SLOW_LINES = 10  # Per second. On an overloaded server every call is slow, and logging would add load.


class CallMetrics(Protocol):
    def count(self, trace: Trace, seconds: float, error: Error | None) -> None: ...
    def count_inline(
        self, labels: tuple[str, str, str], seconds: float, received: int, sent: int
    ) -> None: ...


class CallLog:
    """Records finished calls. Not thread-safe: use it from the event loop."""

    def __init__(self) -> None:
        self.counts = CallCounts()
        #: Set if metrics are served.
        self.metrics: CallMetrics | None = None
        self._just_logged: cachetools.TTLCache[object, None] = cachetools.TTLCache(MAX_SLOW_LINES, ttl=1.0)

    def finish(self, trace: Trace, error: Error | None, peer: Callable[[], str]) -> None:
        seconds = trace.stop()
        if trace.method != "GetServerInfo":  # Watching the counts must not change them.
            self.counts.add(seconds, error is not None)
        if self.metrics:
            self.metrics.count(trace, seconds, error)
        if seconds >= SLOW_SECONDS:
            self._log_slow(trace, seconds, error, peer)

    def finish_inline(
        self,
        method: str,
        op: str,
        device: str,
        began: float,
        inputs: list[bytes],
        sent: int,
        peer: Callable[[], str],
    ) -> None:
        """Record a call that succeeded without leaving the event loop, and so needs no trace."""
        seconds = time.monotonic() - began
        self.counts.add(seconds, False)
        if self.metrics:
            self.metrics.count_inline((method, op, device), seconds, sum(map(len, inputs)), sent)
        if seconds >= SLOW_SECONDS:  # It waited for its caller to read earlier replies.
            trace = Trace(method)
            trace.op, trace.device, trace.seconds = op, device, {"receive": seconds}
            trace.received, trace.sent = sum(map(len, inputs)), sent
            self._log_slow(trace, seconds, None, peer)

    def _log_slow(self, trace: Trace, seconds: float, error: Error | None, peer: Callable[[], str]) -> None:
        if len(self._just_logged) < MAX_SLOW_LINES:
            self._just_logged[object()] = None
            _log(trace, seconds, error, peer())


def _log(trace: Trace, seconds: float, error: Error | None, peer: str) -> None:
    phases = {phase: round(spent, 4) for phase, spent in trace.seconds.copy().items()}
    fields = {
        "method": trace.method,
        "op": trace.op,
        "device": trace.device,
        "request_id": trace.request_id,
        "peer": peer,
        "code": error.code.name if error else "OK",
        "reason": error.reason if error else "",
        "seconds": round(seconds, 4),
        "phases": phases,
        "received_bytes": trace.received,
        "sent_bytes": trace.sent,
    }
    log.warning(
        "slow call: %s from %s, request id %s, took %.3f s (%s) and ended %s",
        f"{trace.method} ({trace.op})" if trace.op else trace.method,
        peer,
        quoted(trace.request_id),
        seconds,
        ", ".join(f"{phase} {spent:.3f}" for phase, spent in phases.items()),
        fields["code"],
        extra=fields,
    )
