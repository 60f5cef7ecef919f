"""Counts finished calls by their latency, for `GetServerInfo`."""

import bisect
import time

from tensorsift.v1 import service_pb2

#: Four to each doubling, from 10 µs to three hours. Anything slower counts in the last.
_BOUNDS = tuple(1e-5 * 2 ** (step / 4) for step in range(121))
_LAST = len(_BOUNDS) - 1


class CallCounts:
    """Totals since the server started. Not thread-safe: use it from the event loop."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._counts = [0] * len(_BOUNDS)
        self._failed = 0

    def add(self, seconds: float, has_failed: bool) -> None:
        self._counts[bisect.bisect_left(_BOUNDS, seconds, 0, _LAST)] += 1
        self._failed += has_failed

    def report(self) -> service_pb2.CallCounts:
        report = service_pb2.CallCounts(uptime_seconds=time.monotonic() - self._started, failed=self._failed)
        for bound, count in zip(_BOUNDS, self._counts, strict=True):
            if count:
                report.buckets.add(max_seconds=bound, count=count)
        return report
