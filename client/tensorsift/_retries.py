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
    may_have_committed,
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
        "_backoff",
        "_deadline",
        "_failing_since",
        "_in_doubt_since",
        "_last_error",
        "_request_id",
        "_sent_at",
        "_unavailable_since",
    )

    def __init__(self, timeout: float | None, request_id: str | None = None) -> None:
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._request_id = request_id
        self._backoff = FIRST_PAUSE_SECONDS
        #: When the call first failed, and since when the server has been unavailable. Infinite if never.
        self._failing_since = self._unavailable_since = math.inf
        #: When the latest attempt began, and the first that may have been committed. These use the wall
        #: clock, as the server's receipts do: unlike the monotonic one, it runs while this machine sleeps.
        self._sent_at = self._in_doubt_since = math.inf
        self._last_error: Error | None = None

    def time_left(self) -> float | None:
        """Start an attempt, and return its timeout in seconds, or None. Raises if no time is left."""
        left = self._deadline - time.monotonic()
        if self._request_id:
            self._sent_at = time.time()
            left = min(left, self._in_doubt_since + RECEIPT_SECONDS - self._sent_at)
        if left <= 0:
            timed_out = DeadlineExceeded("DEADLINE_EXCEEDED", "the timeout passed before the call was sent")
            raise self._annotate(self._last_error or timed_out)
        return None if left == math.inf else left

    def pause_after(self, error: Error, was_committed: bool = False) -> float:
        """Record a failed attempt, and return the seconds to wait before the next. Raises to give up."""
        if was_committed or may_have_committed(error):
            self._in_doubt_since = min(self._in_doubt_since, self._sent_at)
        is_overload = error.retry_after is not None
        if not (is_overload or isinstance(error, Unavailable)):
            raise self._annotate(error)
        now, self._last_error = time.monotonic(), error
        self._failing_since = min(self._failing_since, now)
        self._unavailable_since = math.inf if is_overload else min(self._unavailable_since, now)
        if self._deadline < math.inf:
            give_up_at = self._deadline
        elif self._in_doubt_since < math.inf:
            give_up_at = self._failing_since + PATIENT_SECONDS
        else:
            give_up_at = min(
                self._failing_since + PATIENT_SECONDS, self._unavailable_since + UNAVAILABLE_SECONDS
            )
        longest = LONGEST_OVERLOAD_PAUSE_SECONDS if is_overload else LONGEST_PAUSE_SECONDS
        pause = max(min(self._backoff, longest), error.retry_after or 0)
        pause *= 1 + random.SystemRandom().random() / 2  # Forked workers would share any other generator.
        self._backoff = min(2 * self._backoff, longest)
        if now + FIRST_PAUSE_SECONDS >= give_up_at:
            raise self._annotate(error)
        return min(pause, give_up_at - now - FIRST_PAUSE_SECONDS)

    def _annotate(self, error: Error) -> Error:
        """Add to `error` the failure that led to a timeout, and advice if a write is in doubt."""
        if isinstance(error, DeadlineExceeded) and self._last_error:
            error.message += f". The attempt before had failed: {self._last_error}"
        if self._in_doubt_since < math.inf and not isinstance(error, _CONCLUSIVE):
            error.request_id = self._request_id
            if self._in_doubt_since + RECEIPT_SECONDS > time.time():
                advice = f"repeat it within the hour with request_id={self._request_id!r} to apply it once"
            else:
                advice = "it is too late to repeat it safely, so look at the tensor"
            error.message += f". The write is in doubt, and may or may not have been committed; {advice}"
        return error
