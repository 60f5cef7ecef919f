"""Calls over HTTP, written from the manual with the standard library."""

import base64
import contextlib
import json
import socket
from http.client import HTTPConnection, HTTPMessage, HTTPResponse, HTTPSConnection
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
from google.protobuf import json_format
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo

import tensorsift as ts
from tensorsift.v1 import service_pb2, table_pb2

ENCODINGS = ("json", "proto")
JSON = [("Content-Type", "application/json")]
MESSAGES = vars(service_pb2) | vars(table_pb2)
#: The unary methods, by name.
METHODS = {
    method.name: method
    for schema in (service_pb2, table_pb2)
    for service in schema.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if not method.name.endswith(("Stream", "Pipeline"))
}
_ERRORS = {kind.code: kind for kind in (*ts.Error.__subclasses__(), ts.Error)}


class Reply(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes

    def error(self):
        """The SDK's error for a failure."""
        document, info, retry = json.loads(self.body), ErrorInfo(), None
        for detail in document["details"]:
            value = base64.b64decode(detail["value"] + "==")
            if detail["type"] == "google.rpc.RetryInfo":
                retry = RetryInfo.FromString(value).retry_delay.ToMilliseconds() / 1000
            else:
                info.ParseFromString(value)
        return _ERRORS[grpc.StatusCode[document["code"].upper()]](info.reason, document["message"], retry)

    def checked(self):
        if self.status != 200:
            raise self.error()
        return self.body


def path_of(method):
    return f"/{METHODS[method].containing_service.full_name}/{method}"


def send(server, verb, path, body=None, headers=(), tls=None):
    """One request on a connection of its own. `headers` are pairs, which may repeat."""
    address = urlsplit(server.url).netloc
    connection = (
        HTTPSConnection(address, timeout=60, context=tls) if tls else HTTPConnection(address, timeout=60)
    )
    with contextlib.closing(connection):
        connection.putrequest(verb, path, skip_host=any(name == "Host" for name, _ in headers))
        for name, value in [*headers, *([] if body is None else [("Content-Length", len(body))])]:
            connection.putheader(name, value)
        connection.endheaders(body)
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def post(server, method, body, headers=()):
    """The reply to a request in JSON, given as bytes or as a document."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return send(server, "POST", path_of(method), body, [*JSON, *headers])


def call(server, method, body, headers=()):
    """The reply's document. Raises the call's error."""
    return json.loads(post(server, method, body, headers).checked())


def call_with_message(server, encoding, method, message, headers=()):
    """The reply in binary, whichever encoding carried it."""
    if encoding == "proto":
        headers = [("Content-Type", "application/proto"), *headers]
        return send(server, "POST", path_of(method), message.SerializeToString(), headers).checked()
    reply = call(server, method, json_format.MessageToDict(message), headers)
    return json_format.ParseDict(reply, MESSAGES[f"{method}Response"]()).SerializeToString()


def open_socket(server, data=b""):
    """A connection on which these bytes have been sent. Its small buffer lets an unread reply stall."""
    sock, address = socket.socket(), urlsplit(server.url)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
    sock.settimeout(60)
    sock.connect((address.hostname, address.port))
    sock.sendall(data)
    return sock


def head(method, *lines, encoding="json"):
    """The bytes of a request up to its body."""
    start = [f"POST {path_of(method)} HTTP/1.1", "Host: localhost", f"Content-Type: application/{encoding}"]
    return "\r\n".join([*start, *lines, "", ""]).encode()


def read_reply(sock):
    with HTTPResponse(sock) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())
