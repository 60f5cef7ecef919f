"""The headers of every reply, and errors as the Connect protocol sends them."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from google.protobuf import json_format
from google.rpc import error_details_pb2, status_pb2

from tensorsift import Error
from tensorsift._shared.status import to_status

JSON, PROTO = "application/json", "application/proto"
#: The console may load only its own files, call only this server, and never turn a string into markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Server": "tensorsift",
    "X-Content-Type-Options": "nosniff",
}
#: By gRPC's number for a code: Connect's name for it, and its HTTP status.
_CODES = {
    1: ("canceled", 499),
    3: ("invalid_argument", 400),
    4: ("deadline_exceeded", 504),
    5: ("not_found", 404),
    6: ("already_exists", 409),
    7: ("permission_denied", 403),
    8: ("resource_exhausted", 429),
    9: ("failed_precondition", 400),
    10: ("aborted", 409),
    12: ("unimplemented", 501),
    13: ("internal", 500),
    14: ("unavailable", 503),
    15: ("data_loss", 500),
    16: ("unauthenticated", 401),
}
_DETAILS = error_details_pb2.ErrorInfo, error_details_pb2.RetryInfo


def refusal(error: Error, http_status: int = 0, headers: Mapping[str, str] = {}) -> web.Response:
    """The reply for an error. By default its HTTP status follows from its code."""
    return status_reply(to_status(error)[2], http_status, headers)


def status_reply(
    trailers: tuple[tuple[str, bytes], ...], http_status: int = 0, headers: Mapping[str, str] = {}
) -> web.Response:
    """The same, from the trailers that gRPC would send."""
    status = status_pb2.Status.FromString(trailers[0][1])
    code, usual_status = _CODES[status.code]
    document = {"code": code, "message": status.message, "details": list(map(_detail, status.details))}
    challenge = {"WWW-Authenticate": "Bearer"} if code == "unauthenticated" else {}
    body = json.dumps(document, separators=(",", ":")).encode()
    return web.Response(
        status=http_status or usual_status,
        body=body,
        content_type=JSON,
        headers={**HEADERS, **headers, **challenge},
    )


def _detail(packed: Any) -> dict[str, Any]:
    (kind,) = (kind for kind in _DETAILS if packed.Is(kind.DESCRIPTOR))
    return {
        "type": packed.TypeName(),
        "value": base64.b64encode(packed.value).decode().rstrip("="),
        "debug": json_format.MessageToDict(kind.FromString(packed.value)),
    }
