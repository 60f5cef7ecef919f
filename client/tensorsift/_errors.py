"""The errors of the service. The server raises these classes, and the SDK raises them again."""

from __future__ import annotations

from typing import ClassVar

import grpc


class Error(Exception):
    """Any failure of a call. Match on the class and on `reason`; the message is for people."""

    code: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL

    def __init__(self, reason: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(reason, message, retry_after)
        #: A stable name for the cause, such as "INDEX_OUT_OF_BOUNDS".
        self.reason = reason
        self.message = message
        #: Seconds after which the same call may succeed, if the server expects the cause to pass.
        self.retry_after = retry_after
        #: Set if the call's writes may have been committed. Repeated with this id, they are applied once.
        self.request_id: str | None = None

    def __str__(self) -> str:
        return self.message


class InvalidArgument(Error, ValueError):
    """A bad program, shape, dtype, axis, k or index, or something past a fixed limit."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFound(Error, KeyError):
    """No tensor has that name, or it has expired."""

    code = grpc.StatusCode.NOT_FOUND


class Conflict(Error):
    """An etag is stale, or a name exists that was to be created."""

    code = grpc.StatusCode.ABORTED


class AlreadyApplied(Error):
    """The writes were committed, but the outputs were lost with the first reply."""

    code = grpc.StatusCode.ALREADY_EXISTS


class ResourceExhausted(Error):
    """The server's memory, disk or queue is full."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class FailedPrecondition(Error):
    """The named device is absent, or the server is read-only."""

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
    """The timeout passed."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class DataLoss(Error):
    """A stored tensor is damaged or gone."""

    code = grpc.StatusCode.DATA_LOSS


class Misuse(InvalidArgument, TypeError):
    """What Python expects a `TypeError` for, such as the truth of a lazy value."""


class Unreachable(Unavailable):
    """No connection could be made, so the call was never sent."""


def leaves_doubt(error: Error) -> bool:
    """Whether a write that failed so may have been committed. gRPC's own errors say nothing either way."""
    is_transport = error.reason in grpc.StatusCode.__members__ and not isinstance(error, Unreachable)
    return is_transport or error.reason == "WRITE_IN_DOUBT"
