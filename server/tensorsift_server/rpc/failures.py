"""Turns whatever ended a call into the error that its caller gets, and reports it."""

import logging
from collections.abc import Callable

import grpc

from tensorsift import DeadlineExceeded, Error, ResourceExhausted, Unavailable
from tensorsift_kernels.compiler.pool import CompileError
from tensorsift_server.device.allocator import RETRY_SECONDS, FullOfTensors
from tensorsift_server.errors import clear_frames
from tensorsift_server.rpc.admission import Admission
from tensorsift_server.rpc.call_log import CallLog
from tensorsift_server.store.store import Store
from tensorsift_server.telemetry.trace import Trace

log = logging.getLogger(__name__)


class Cancelled(Error):
    """The error in metrics and logs for a call whose caller gave up, or whose deadline passed."""

    code = grpc.StatusCode.CANCELLED


def timed_out() -> Error:
    return DeadlineExceeded("DEADLINE_EXCEEDED", "the timeout passed before the call had finished")


def caller_gone() -> Error:
    return Unavailable("CALLER_GONE", "the connection was lost")


class Failures:
    """Reports failed calls to admission, the metrics and the log."""

    def __init__(self, store: Store, admission: Admission, call_log: CallLog) -> None:
        self._store, self._admission, self._call_log = store, admission, call_log

    def report(self, failure: BaseException, trace: Trace, peer: Callable[[], str]) -> Error:
        """The error to send. The failure's frames are cleared, so it cannot be logged afterwards."""
        try:
            error = self._as_error(trace.method, failure)
            self._admission.record_failure(error)
            self._call_log.finish(trace, error, peer)
            return error
        finally:
            clear_frames(failure)

    def _as_error(self, method: str, failure: BaseException) -> Error:
        if isinstance(failure, FullOfTensors) and self._store.is_freeing_expired():
            message = "the call needs the memory of expired tensors, which is being freed; try again"
            return ResourceExhausted(failure.reason, message, RETRY_SECONDS)
        if isinstance(failure, Error):
            return failure
        if not isinstance(failure, Exception):
            return Cancelled("CANCELLED", "the caller gave up or stalled")
        if isinstance(failure, MemoryError):
            return ResourceExhausted(
                "MEMORY_FULL", "the machine is out of memory, although the budget is not"
            )
        if isinstance(failure, grpc.aio.InternalError):  # Raised by a write to a caller that has gone.
            return caller_gone()
        log.error("%s failed", method, exc_info=failure)
        if isinstance(failure, CompileError):
            return Error("COMPILE_FAILED", "a kernel could not be compiled; the server's log says why")
        return Error("INTERNAL", "the server has a bug; its log has the details")
