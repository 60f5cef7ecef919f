"""Passes each finished call's trace to the metrics, and logs the slow ones."""

import logging
from collections.abc import Callable

import cachetools

from tensorsift import Error
from tensorsift_server.errors import quoted
from tensorsift_server.telemetry.trace import Trace

log = logging.getLogger(__name__)

SLOW_SECONDS = 1.0
MAX_SLOW_LINES = 10  # Per second. On an overloaded server every call is slow, and logging would add load.


class CallLog:
    """Records finished calls. Not thread-safe: use it from the event loop."""

    def __init__(self) -> None:
        #: Updates the metrics, if they are served.
        self.count: Callable[[Trace, float, Error | None], None] | None = None
        self._just_logged: cachetools.TTLCache[object, None] = cachetools.TTLCache(MAX_SLOW_LINES, ttl=1.0)

    def finish(self, trace: Trace, error: Error | None, peer: Callable[[], str]) -> None:
        seconds = trace.stop()
        if self.count:
            self.count(trace, seconds, error)
        if seconds >= SLOW_SECONDS and len(self._just_logged) < MAX_SLOW_LINES:
            self._just_logged[object()] = None
            _log_slow(trace, seconds, error, peer())


def _log_slow(trace: Trace, seconds: float, error: Error | None, peer: str) -> None:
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
