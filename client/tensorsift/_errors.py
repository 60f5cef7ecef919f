"""The service's exceptions. The server raises them, and the SDK rebuilds them from the gRPC status."""

from __future__ import annotations

from typing import ClassVar

import grpc


class Error(Exception):
    """The base class of tensorsift's errors. Match on the class and on `reason`; messages may change."""

    code: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL

    def __init__(self, reason: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(reason, message, retry_after)
        #: A stable name for the cause, such as "INDEX_OUT_OF_BOUNDS".
        self.reason = reason
        self.message = message
        #: Seconds after which the same call may succeed, if the server expects the cause to pass.
        self.retry_after = retry_after
        #: Set if the call's writes may have been committed. Repeat the call with this id to apply them once.
        self.request_id: str | None = None

    def __str__(self) -> str:
        return self.message


class InvalidArgument(Error, ValueError):
    """A program, shape, dtype, axis, k or index is invalid, or the call exceeds a fixed limit."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFound(Error, KeyError):
    """No tensor, table or row has that name or key, or the tensor has expired."""

    code = grpc.StatusCode.NOT_FOUND


class Conflict(Error):
    """An etag is stale, or a write with `overwrite=False` found that its name exists."""

    code = grpc.StatusCode.ABORTED


class AlreadyApplied(Error):
    """An earlier call with this request id committed the writes, and its outputs cannot be sent again."""

    code = grpc.StatusCode.ALREADY_EXISTS


class ResourceExhausted(Error):
    """Memory, the disk or a queue is full. `retry_after` is set if the server expects that to pass."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class FailedPrecondition(Error):
    """The server's or the client's state rules the call out.

    For example, the named device is absent, the server is read-only, or the client is closed.
    """

    code = grpc.StatusCode.FAILED_PRECONDITION


class Unimplemented(Error):
    """The server does not know an op, a field or an enum value."""

    code = grpc.StatusCode.UNIMPLEMENTED


class Unauthenticated(Error):
    """The token is missing or unknown."""

    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDenied(Error):
    """The token does not allow this call."""

    code = grpc.StatusCode.PERMISSION_DENIED


class Unavailable(Error):
    """The server, or a part of it that the call needs, cannot be reached."""

    code = grpc.StatusCode.UNAVAILABLE


class DeadlineExceeded(Error):
    """The call did not finish within its timeout."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class DataLoss(Error):
    """A stored tensor is corrupt, or was lost with its device."""

    code = grpc.StatusCode.DATA_LOSS


class Misuse(InvalidArgument, TypeError):
    """A misuse for which Python expects a `TypeError`, such as `bool()` of a lazy value."""


class Unreachable(Unavailable):
    """No connection could be made, so the call was never sent."""


class NotStarted(Unavailable):
    """A pipeline did not start the call, which can be sent again at once."""


class NotPipelined(FailedPrecondition):
    """No pipeline can take the call, so it needs an RPC of its own."""


def may_have_committed(error: Error) -> bool:
    """Whether a write that failed with `error` may have been committed.

    A transport error, whose reason is a gRPC code, leaves that unknown unless the call was never sent.
    """
    is_transport = error.reason in grpc.StatusCode.__members__ and not isinstance(error, Unreachable)
    return is_transport or error.reason == "WRITE_IN_DOUBT"
