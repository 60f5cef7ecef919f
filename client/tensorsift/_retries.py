"""The retry policy: exponential backoff with jitter, time limits, and the error raised on giving up.

A write is *in doubt* after an attempt that failed but may have been committed.
"""

import math
import random
import time

from tensorsift._errors import (
    AlreadyApplied,
    Conflict,
    DeadlineExceeded,
    Error,
    InvalidArgument,
    NotFound,
    Unavailable,
    leaves_doubt,
)

#: How long a call with no timeout is retried while the server is unavailable.
UNAVAILABLE_SECONDS = 3.0
#: The same limit while the server is overloaded, or a write is in doubt.
PATIENT_SECONDS = 60.0
#: How long a write in doubt is retried. The server forgets a request id after an hour, and would then apply
#: the write again.
RECEIPT_SECONDS = 3300.0
FIRST_PAUSE_SECONDS = 0.02
#: The caps on the backoff. The one under overload is higher, since refusing a call also costs the server.
LONGEST_PAUSE_SECONDS, LONGEST_OVERLOAD_PAUSE_SECONDS = 0.5, 2.0
#: The server raises these only after looking up the request id, so they end any doubt about a write.
_CONCLUSIVE = (AlreadyApplied, Conflict, InvalidArgument, NotFound)


class Attempts:
    """The deadline and retry state of one call. A write has a `request_id`, which makes a retry safe."""

    __slots__ = (
        "_deadline",
        "_doubted",
        "_failed",
        "_last",
        "_pause",
        "_request_id",
        "_sent",
        "_unavailable",
    )

    def __init__(self, timeout: float | None, request_id: str | None = None) -> None:
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._request_id = request_id
        self._pause = FIRST_PAUSE_SECONDS
        #: When the call first failed, and since when the server has been unavailable. Infinite if never.
        self._failed = self._unavailable = math.inf
        #: When the latest attempt began, and the first that may have been committed. These use the wall
        #: clock, as the server's receipts do: unlike the monotonic one, it runs while this machine sleeps.
        self._sent = self._doubted = math.inf
        self._last: Error | None = None

    def time_left(self) -> float | None:
        """Start an attempt, and return its timeout in seconds, or None. Raises if no time is left."""
        left = self._deadline - time.monotonic()
        if self._request_id:
            self._sent = time.time()
            left = min(left, self._doubted + RECEIPT_SECONDS - self._sent)
        if left <= 0:
            late = DeadlineExceeded("DEADLINE_EXCEEDED", "the timeout passed before the call was sent")
            raise self._final(self._last or late)
        return None if left == math.inf else left

    def pause_after(self, error: Error, was_committed: bool = False) -> float:
        """Record a failed attempt, and return the seconds to wait before the next. Raises to give up."""
        if was_committed or leaves_doubt(error):
            self._doubted = min(self._doubted, self._sent)
        is_overload = error.retry_after is not None
        if not (is_overload or isinstance(error, Unavailable)):
            raise self._final(error)
        now, self._last = time.monotonic(), error
        self._failed = min(self._failed, now)
        self._unavailable = math.inf if is_overload else min(self._unavailable, now)
        if self._deadline < math.inf:
            give_up = self._deadline
        elif self._doubted < math.inf:
            give_up = self._failed + PATIENT_SECONDS
        else:
            give_up = min(self._failed + PATIENT_SECONDS, self._unavailable + UNAVAILABLE_SECONDS)
        longest = LONGEST_OVERLOAD_PAUSE_SECONDS if is_overload else LONGEST_PAUSE_SECONDS
        pause = max(min(self._pause, longest), error.retry_after or 0)
        pause *= 1 + random.SystemRandom().random() / 2  # Forked workers would share any other generator.
        self._pause = min(2 * self._pause, longest)
        if now + FIRST_PAUSE_SECONDS >= give_up:
            raise self._final(error)
        return min(pause, give_up - now - FIRST_PAUSE_SECONDS)

    def _final(self, error: Error) -> Error:
        """Add to `error` the failure that led to a timeout, and advice if a write is in doubt."""
        if isinstance(error, DeadlineExceeded) and self._last:
            error.message += f". The attempt before had failed: {self._last}"
        if self._doubted < math.inf and not isinstance(error, _CONCLUSIVE):
            error.request_id = self._request_id
            if self._doubted + RECEIPT_SECONDS > time.time():
                advice = f"repeat it within the hour with request_id={self._request_id!r} to apply it once"
            else:
                advice = "it is too late to repeat it safely, so look at the tensor"
            error.message += f". The write is in doubt, and may or may not have been committed; {advice}"
        return error
