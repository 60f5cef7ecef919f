"""Converts between errors and gRPC statuses."""

import re
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from tensorsift._errors import (
    DeadlineExceeded,
    Error,
    InvalidArgument,
    ResourceExhausted,
    Unavailable,
    Unimplemented,
    Unreachable,
)
from tensorsift.v1 import service_pb2

DOMAIN = "tensorsift"
_DETAILS_KEY = "grpc-status-details-bin"
_MAX_MESSAGE_BYTES = 1500  # The message is sent twice, escaped, and gRPC drops trailers of about 8 KB.
DROPPED_SECONDS = 0.05  # The `retry_after` of a call that the server cancelled.
#: Phrases in gRPC's message when a call failed for lack of a connection, and so was never sent.
_NEVER_SENT = ("failed to connect to all addresses", "dns resolution failed", "errors resolving")
#: Patterns in such a message, and the cause to report for each. The first match wins.
_CAUSES = (
    ("dns|resolving", "that name does not resolve"),
    ("refused", "nothing listens there; check the address, and that the server is running"),
    ("certificate|peer name|hostname", "its certificate is not trusted for that name; check the authority"),
    ("ssl|tls", "the TLS handshake failed; check that both sides use TLS, and the client's certificate"),
    ("timed out|timeout|deadline", "it does not answer; check the address and the firewall"),
    ("closed|reset|end of tcp", "it closed the connection; if it speaks TLS, so must this client"),
)
_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}
_BY_NUMBER = {code.value[0]: kind for code, kind in _BY_CODE.items()}


class ReplyTooLarge(InvalidArgument):
    """A refusal of a reply that its transport cannot carry."""

    #: How much shared memory would hold the outputs that are known so far.
    output_bytes = 0


def to_status(error: Error) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """The code, message and trailing metadata that carry `error`."""
    message = _shortened(error.message)
    status = status_pb2.Status(code=error.code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN))
    if error.retry_after is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
        status.details.add().Pack(retry)
    return error.code, message, ((_DETAILS_KEY, status.SerializeToString()),)


def from_rpc(failure: Any, address: str = "its address") -> Error:
    """The `Error` for a failed RPC, blocking or asyncio. A transport error has its gRPC code as reason."""
    for key, value in failure.trailing_metadata() or ():
        if key == _DETAILS_KEY and (error := from_status(value)):
            return error
    return _from_transport(failure.code(), (failure.details() or "").lower(), address)


def from_status(raw: bytes) -> Error | None:
    """The `Error` in a serialised `google.rpc.Status`, if it is one of this service's."""
    status = status_pb2.Status.FromString(raw)
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    for detail in status.details:
        detail.Unpack(info)
        detail.Unpack(retry)
    return _error(status.code, info.reason, status.message, retry) if info.domain == DOMAIN else None


def to_call_error(error: Error) -> service_pb2.CallError:
    """The message that carries `error` on a pipeline."""
    sent = service_pb2.CallError(
        code=error.code.value[0], reason=error.reason, message=_shortened(error.message)
    )
    if error.retry_after is not None:
        sent.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
    if isinstance(error, ReplyTooLarge):
        sent.output_bytes = min(error.output_bytes, 2**64 - 1)
    return sent


def from_call_error(sent: service_pb2.CallError) -> Error:
    if sent.output_bytes:
        error = ReplyTooLarge(sent.reason, sent.message)
        error.output_bytes = sent.output_bytes
        return error
    return _error(sent.code, sent.reason, sent.message, sent)


def timed_out(address: str) -> Error:
    return _from_transport(grpc.StatusCode.DEADLINE_EXCEEDED, "", address)


def connection_lost(address: str) -> Error:
    return _from_transport(grpc.StatusCode.UNAVAILABLE, "", address)


def _shortened(message: str) -> str:
    return message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")


def _error(code: int, reason: str, message: str, retry: Any) -> Error:
    retry_after = retry.retry_delay.ToMilliseconds() / 1000 if retry.HasField("retry_delay") else None
    return _BY_NUMBER.get(code, Error)(reason, message, retry_after)


def _from_transport(code: grpc.StatusCode, details: str, address: str) -> Error:
    """The `Error` for a failure that gRPC or a proxy reported, rather than the server.

    Only gRPC's message text tells the causes apart. An UNAVAILABLE whose text is not recognised counts as a
    lost connection, which leaves a write in doubt.
    """
    status, server = grpc.StatusCode, f"the server at {address}"
    if code is status.DEADLINE_EXCEEDED:
        return DeadlineExceeded(code.name, f"the timeout passed before {server} answered")
    if code is status.UNAVAILABLE and any(words in details for words in _NEVER_SENT):
        cause = next((cause for pattern, cause in _CAUSES if re.search(pattern, details)), "no connection")
        return Unreachable(code.name, f"cannot reach a server at {address}: {cause}")
    if http := re.search(r"http\S* header with status: (\d+)", details):
        message = f"a proxy or web server at {address} answered HTTP {http[1]}; check the address"
        return _BY_CODE.get(code, Error)(code.name, f"{message}, and the proxy's size limits and timeouts")
    if code is status.CANCELLED:  # The server's gRPC shed a burst of calls, or a download stalled.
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
