"""When a failed call is tried again, and what its caller is told if it is not."""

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

#: How long a call with no timeout is tried for: if it cannot get through, and if the server is overloaded
#: or a write is in doubt.
UNAVAILABLE_SECONDS, PATIENT_SECONDS = 3.0, 60.0
#: The server keeps a write's receipt for an hour. A later repeat would be applied again.
RECEIPT_SECONDS = 3300.0
FIRST_PAUSE_SECONDS = 0.02
#: Refusals cost the server time too, so a crowd of refused calls comes back more slowly.
LONGEST_PAUSE_SECONDS, LONGEST_OVERLOAD_PAUSE_SECONDS = 0.5, 2.0
#: The server looks for a write's receipt before it can give these, so they settle any doubt.
_CONCLUSIVE = (AlreadyApplied, Conflict, InvalidArgument, NotFound)


class Attempts:
    """One call's deadline and retries. A write has a `request_id`, which makes a repeat safe."""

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
        #: When it first failed, and since when it has been unable to get through.
        self._failed = self._unavailable = math.inf
        #: When its last attempt began, and the first that may have been committed. These go by the wall
        #: clock, as the server's receipts do, which also runs while this machine sleeps.
        self._sent = self._doubted = math.inf
        self._last: Error | None = None

    def time_left(self) -> float | None:
        """The timeout of the attempt that begins now."""
        left = self._deadline - time.monotonic()
        if self._request_id:
            self._sent = time.time()
            left = min(left, self._doubted + RECEIPT_SECONDS - self._sent)
        if left <= 0:
            late = DeadlineExceeded("DEADLINE_EXCEEDED", "the timeout passed before the call was sent")
            raise self._final(self._last or late)
        return None if left == math.inf else left

    def pause_after(self, error: Error, was_committed: bool = False) -> float:
        """The seconds to wait before the next attempt. Raises if there is to be none."""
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
