"""The three paths that a program can take: an RPC of its own, a gRPC pipeline, and the local socket."""

import contextlib
import itertools
import os
import queue
import socket

import grpc

import tensorsift as ts
from tensorsift._errors import NotPipelined
from tensorsift._shared import frames, wire
from tensorsift._shared.status import from_call_error, from_rpc, from_status
from tensorsift.v1 import service_pb2 as pb
from tensorsift.v1 import table_pb2
from tests.support import http

PATHS = ("unary", "pipeline", "local")
HANG_SECONDS = 60


def connect(server, path, sdk=ts, **options):
    """An SDK client, blocking or of `ts.aio`, whose small calls take this path."""
    client = sdk.connect(f"local:{server.socket}" if path == "local" else server.address, **options)
    if path == "unary":
        client._pipeline_of = _refuse
    return client


def _refuse(_):
    raise NotPipelined("NOT_PIPELINED", "this client makes an RPC for each call")


def _serialised(message):
    return message if isinstance(message, bytes) else message.SerializeToString()


def _authorization(metadata):
    """The socket's header has one value, so several are joined as HTTP joins them."""
    return ", ".join(value for _, value in metadata)


class SocketCall:
    """One call on the local socket, written from the manual rather than with the SDK."""

    def __init__(self, server, method, metadata=(), descriptor=None, **fields):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(HANG_SECONDS)
        self.socket.connect(os.fspath(server.socket))
        self._file = self.socket.makefile("rb")
        header = pb.LocalHeader(method=method, authorization=_authorization(metadata), **fields)
        descriptors = [] if descriptor is None else [descriptor]
        socket.send_fds(self.socket, [frames.frame(header.SerializeToString())], descriptors)

    def send(self, message, kind=frames.MESSAGE):
        with contextlib.suppress(ConnectionError):  # `read` says why.
            self.socket.sendall(frames.frame(_serialised(message), kind))

    def end(self):
        self.send(b"", frames.END)

    def read(self):
        """The next message, or None at a successful end. Raises the call's error."""
        kind, size = frames.HEAD.unpack(self._file.read(frames.HEAD.size))
        body = self._file.read(size)
        if kind == frames.END and body:
            raise from_status(body)
        return None if kind == frames.END else body

    def close(self):
        self._file.close()
        self.socket.close()


class GrpcCall:
    """The same over stock gRPC."""

    def __init__(self, server, method, metadata=()):
        self._outbox = queue.SimpleQueue()
        is_of_tables = method in table_pb2.DESCRIPTOR.services_by_name["TableService"].methods_by_name
        start = server.channel.stream_stream(
            f"/{wire.TABLE_SERVICE if is_of_tables else wire.SERVICE}/{method}"
        )
        self._replies = start(iter(self._outbox.get, None), 10 * HANG_SECONDS, metadata)

    def send(self, message):
        self._outbox.put(_serialised(message))

    def end(self):
        self._outbox.put(None)

    def read(self):
        try:
            return next(self._replies, None)
        except grpc.RpcError as failure:
            raise from_rpc(failure) from None

    def close(self):
        self._replies.cancel()
        self.end()


def exchange(server, path, method, messages, metadata=()):
    """The replies of one call that is not pipelined, on the socket for "local", or else over gRPC.

    A unary call may also go over HTTP, as "json" or "proto".
    """
    if path in http.ENCODINGS:
        return [http.call_with_message(server, path, method, *messages, metadata)]
    with contextlib.closing((SocketCall if path == "local" else GrpcCall)(server, method, metadata)) as call:
        for message in messages:
            call.send(message)
        call.end()
        return list(iter(call.read, None))


class RawPipeline:
    """A stream of the "pipeline" or the "local" path, for one thread."""

    def __init__(self, server, path, metadata=(), **options):
        self.stream = (SocketCall if path == "local" else GrpcCall)(server, "Pipeline", metadata, **options)
        self.is_draining = False
        self._tags, self._early = itertools.count(1), {}

    def start(self, request=None, **fields):
        """Send a call, and return its tag. `request` may be bytes of any kind."""
        raw = pb.PipelineCall(tag=(tag := next(self._tags)), **fields).SerializeToString()
        if request is not None:
            request = _serialised(request)
            raw += wire.field_head(pb.PipelineCall.REQUEST_FIELD_NUMBER, len(request)) + request
        self.stream.send(wire.field_head(pb.PipelineRequest.CALLS_FIELD_NUMBER, len(raw)) + raw)
        return tag

    def cancel(self, tag):
        self.stream.send(pb.PipelineRequest(cancels=[tag]))

    def read(self):
        """Take one message. Returns False at the stream's successful end."""
        if (raw := self.stream.read()) is None:
            return False
        message = pb.PipelineResponse.FromString(raw)
        self.is_draining |= message.draining
        for reply in message.replies:
            assert reply.tag not in self._early, "a call was answered twice"
            self._early[reply.tag] = reply
        return True

    def is_answered(self, tag):
        return tag in self._early

    def reply(self, tag):
        while tag not in self._early:
            assert self.read(), "the stream ended with no reply"
        return self._early.pop(tag)

    def result(self, tag):
        """The call's `RunResponse`. Raises its error."""
        if (reply := self.reply(tag)).HasField("error"):
            raise from_call_error(reply.error)
        return reply.response

    def run(self, request=None, **fields):
        return self.result(self.start(request, **fields))

    def close(self):
        self.stream.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
