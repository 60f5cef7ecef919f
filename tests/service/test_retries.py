"""How long the SDK retries a call. The clock is fake, and only the pauses between attempts advance it."""

from types import SimpleNamespace

import pytest

import tensorsift as ts
from tensorsift import _retries
from tensorsift._errors import Unreachable

ERRORS = {
    "busy": lambda: ts.ResourceExhausted("QUEUE_FULL", "busy", 0.05),
    "down": lambda: Unreachable("UNAVAILABLE", "down"),
    "lost": lambda: ts.Unavailable("UNAVAILABLE", "lost"),
    "full": lambda: ts.ResourceExhausted("MEMORY_FULL", "full"),
    "unknown": lambda: ts.Unauthenticated("UNKNOWN_TOKEN", "unknown"),
    "stale": lambda: ts.Conflict("STALE_ETAG", "stale"),
}


@pytest.mark.parametrize(
    ("failures", "timeout", "is_write", "seconds", "is_in_doubt"),
    [
        ("busy", None, False, 60, False),
        ("busy", 200, True, 200, False),
        ("down", None, True, 3, False),
        ("down", 200, False, 200, False),
        ("lost", None, False, 3, False),
        ("lost down", None, True, 60, True),
        ("lost down", 7200, True, 3300, True),
        ("full", 200, True, 0, False),
        ("lost unknown", None, True, 0, True),
        ("lost stale", None, True, 0, False),
    ],
)
def test_when_the_sdk_stops_retrying(monkeypatch, failures, timeout, is_write, seconds, is_in_doubt):
    """`failures` names the error of each attempt in turn, and the last one repeats."""

    def keep_failing():
        while True:
            attempts.time_left()
            clock.now += attempts.pause_after(ERRORS[upcoming.pop(0) if len(upcoming) > 1 else upcoming[0]]())

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(_retries, "time", clock)
    attempts, upcoming = _retries.Attempts(timeout, "id" if is_write else None), failures.split()
    with pytest.raises(ts.Error, match=upcoming[-1]) as caught:
        keep_failing()
    assert seconds - 1 < clock.now < seconds + 1
    assert caught.value.request_id == ("id" if is_in_doubt else None)
    assert ("in doubt" in str(caught.value)) == is_in_doubt
