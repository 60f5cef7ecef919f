"""The errors of the service. The server raises these classes, and the SDK raises them again."""

from __future__ import annotations

import re
from typing import Any, ClassVar

import grpc
from google.rpc import error_details_pb2, status_pb2

DOMAIN = "tensorsift"
_DETAILS_KEY = "grpc-status-details-bin"
_MAX_MESSAGE_BYTES = 1500  # It travels twice, escaped, and gRPC drops trailers of about 8 KB.
DROPPED_SECONDS = 0.05
#: How gRPC words the failure of a call that it had no connection for, and the usual causes.
_NEVER_SENT = ("failed to connect to all addresses", "dns resolution failed", "errors resolving")
_CAUSES = (
    ("dns|resolving", "that name does not resolve"),
    ("refused", "nothing listens there; check the address, and that the server is running"),
    ("certificate|peer name|hostname", "its certificate is not trusted for that name; check the authority"),
    ("ssl|tls", "the TLS handshake failed; check that both sides use TLS, and the client's certificate"),
    ("timed out|timeout|deadline", "it does not answer; check the address and the firewall"),
    ("closed|reset|end of tcp", "it closed the connection; if it speaks TLS, so must this client"),
)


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


def from_rpc(failure: Any, address: str = "its address") -> Error:
    """The error that a failed call, sync or asyncio, stands for. gRPC's own have their code as reason."""
    code = failure.code()
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    for key, value in failure.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
                detail.Unpack(retry)
    if info.domain != DOMAIN:
        return _from_transport(code, (failure.details() or "").lower(), address)
    retry_after = retry.retry_delay.ToMilliseconds() / 1000 if retry.HasField("retry_delay") else None
    return _BY_CODE.get(code, Error)(info.reason, failure.details() or code.name, retry_after)


class Misuse(InvalidArgument, TypeError):
    """What Python expects a `TypeError` for, such as the truth of a lazy value."""


class Unreachable(Unavailable):
    """No connection could be made, so the call was never sent."""


def leaves_doubt(error: Error) -> bool:
    """Whether a write that failed so may have been committed. gRPC's own errors say nothing either way."""
    is_transport = error.reason in grpc.StatusCode.__members__ and not isinstance(error, Unreachable)
    return is_transport or error.reason == "WRITE_IN_DOUBT"


def _from_transport(code: grpc.StatusCode, details: str, address: str) -> Error:
    """Only gRPC's wording tells these apart. What it does not recognise counts as a lost connection."""
    status, server = grpc.StatusCode, f"the server at {address}"
    if code is status.DEADLINE_EXCEEDED:
        return DeadlineExceeded(code.name, f"the timeout passed before {server} answered")
    if code is status.UNAVAILABLE and any(words in details for words in _NEVER_SENT):
        cause = next((cause for pattern, cause in _CAUSES if re.search(pattern, details)), "no connection")
        return Unreachable(code.name, f"cannot reach a server at {address}: {cause}")
    if http := re.search(r"http\S* header with status: (\d+)", details):
        message = f"a proxy or web server at {address} answered HTTP {http[1]}; check the address"
        return _BY_CODE.get(code, Error)(code.name, f"{message}, and the proxy's size limits and timeouts")
    if code is status.CANCELLED:  # How gRPC sheds a burst, and how a stalled download is ended.
        return Unavailable(status.UNAVAILABLE.name, f"{server} dropped the call; try again", DROPPED_SECONDS)
    if code in (status.UNAVAILABLE, status.INTERNAL, status.UNKNOWN):
        return Unavailable(status.UNAVAILABLE.name, f"the connection to {server} was lost during the call")
    if code is status.UNIMPLEMENTED:
        return Unimplemented(code.name, f"{server} lacks this method; check the address, or upgrade it")
    if code is status.RESOURCE_EXHAUSTED and "larger than max" in details:
        message = "the program is too large for one message, even without its inputs; split it"
        return ResourceExhausted("MESSAGE_TOO_LARGE", message)
    message = f"a proxy in front of {server} refused the call as {code.name}; check its settings and its log"
    return _BY_CODE.get(code, Error)(code.name, message)
