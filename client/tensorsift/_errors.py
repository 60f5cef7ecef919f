"""The errors of the service. The server raises these classes, and the SDK raises them again."""

from __future__ import annotations

from typing import Any, ClassVar

import grpc
from google.rpc import error_details_pb2, status_pb2

DOMAIN = "tensorsift"
_DETAILS_KEY = "grpc-status-details-bin"
_MAX_MESSAGE_BYTES = 1500  # It travels twice, escaped, and gRPC drops trailers of about 8 KB.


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
    """The timeout passed. A write may or may not have been committed."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class DataLoss(Error):
    """A stored tensor is damaged or gone."""

    code = grpc.StatusCode.DATA_LOSS


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def to_status(error: Error) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """The code, message and trailing metadata that carry `error`."""
    message = error.message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=error.code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN))
    if error.retry_after is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
        status.details.add().Pack(retry)
    return error.code, message, ((_DETAILS_KEY, status.SerializeToString()),)


def from_rpc(failure: Any) -> Error:
    """The error that a failed call, sync or asyncio, stands for. gRPC's own have their code as reason."""
    code = failure.code()
    info, retry = error_details_pb2.ErrorInfo(reason=code.name), error_details_pb2.RetryInfo()
    for key, value in failure.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
                detail.Unpack(retry)
    retry_after = retry.retry_delay.ToMilliseconds() / 1000 if retry.HasField("retry_delay") else None
    return _BY_CODE.get(code, Error)(info.reason, failure.details() or code.name, retry_after)
