"""The logic of each client method, without I/O, shared by the blocking and asyncio clients.

A call is a generator that yields actions: `Unary`, `Stream` or `Pause`. A client performs each action, and
resumes the generator with the reply, or throws the error into it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tensorsift._arguments import Ttl, bad_argument, check_name, check_text, check_timeout, ttl_seconds
from tensorsift._errors import Error
from tensorsift._program import INLINE_BYTES, Program
from tensorsift._replies import Download, inline_array
from tensorsift._reports import DeviceInfo, Explanation, ServerInfo
from tensorsift._retries import Attempts
from tensorsift._shared import wire
from tensorsift._shared.dtypes import DTYPE_OF, Array
from tensorsift._values import Fields, Handle, Message, Source, Value, as_source
from tensorsift.v1 import service_pb2

MAX_REMEMBERED_PROGRAMS = 1024
_SEQUENCES = (tuple, list)


class Unary(NamedTuple):
    """An action: make a unary RPC, and resume the call with the reply's bytes."""

    method: str
    request: bytes
    timeout: float | None
    is_write: bool = False


class Stream(NamedTuple):
    """An action: make a RunStream RPC that sends `messages`, and pass each reply message to `feed`."""

    messages: Iterator[bytes]
    feed: Callable[[bytes], None]
    timeout: float | None
    is_write: bool


class Pause(NamedTuple):
    """An action: sleep before a retry."""

    seconds: float


_Result = TypeVar("_Result")
Call: TypeAlias = Generator[Unary | Stream | Pause, Any, _Result]


def write_options(ttl: Ttl, overwrite: bool, sharded: bool = False) -> Fields:
    """The fields of a `Write`, apart from its name and its value."""
    options: Fields = (("create_only", not overwrite), ("sharded", bool(sharded)))
    if ttl is None:
        return options
    seconds, nanos = divmod(math.ceil(ttl_seconds(ttl) * 10**9), 10**9)
    return (*options, ("ttl", Message([("seconds", seconds), ("nanos", nanos)])))


def timestamp(microseconds: int) -> Message:
    """A `google.protobuf.Timestamp` for this many microseconds since the Unix epoch."""
    return Message([("seconds", microseconds // 10**6), ("nanos", microseconds % 10**6 * 1000)])


class Calls:
    """Creates the generator for each method of one client."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        #: Hashes of the programs whose last reply was large. These are streamed from the first attempt, since
        #: a unary call that is refused as REPLY_TOO_LARGE makes the program run twice.
        self._large_replies: set[int] = set()
        #: Called with the bytes transferred and the total, after each chunk of an upload or a download.
        self.progress: Callable[[int, int], None] | None = None

    def run(
        self,
        outputs: tuple[Any, ...],
        store: Mapping[str, Any] | None,
        delete: Iterable[str],
        etags: Mapping[str, str] | None,
        device: str | None,
        timeout: float | None,
        ttl: Ttl = None,
        overwrite: bool = True,
        request_id: str | None = None,
    ) -> Call[Any]:
        program, fields = _program(outputs, store, delete, etags, device, ttl, overwrite, request_id)
        _, arrays = yield from self._run(program, fields, timeout)
        return _unflatten(outputs[0] if len(outputs) == 1 else outputs, iter(arrays)) if outputs else None

    def put(
        self,
        writes: Iterable[tuple[str, Any, Fields]],
        etags: Mapping[str, str] | None,
        device: str | None,
        request_id: str | None,
        timeout: float | None,
    ) -> Call[list[Handle]]:
        """Commit `writes` together. Each is a name, a value and the result of `write_options`."""
        program = Program((), [_make_write(*write) for write in writes])
        response, _ = yield from self._run(program, _request_fields(True, etags, device, request_id), timeout)
        return [Handle(info) for info in response.writes]

    def explain(
        self,
        outputs: tuple[Any, ...],
        store: Mapping[str, Any] | None,
        delete: Iterable[str],
        etags: Mapping[str, str] | None,
        device: str | None,
        timeout: float | None,
        ttl: Ttl,
        overwrite: bool,
        request_id: str | None,
    ) -> Call[Explanation]:
        program, fields = _program(outputs, store, delete, etags, device, ttl, overwrite, request_id)
        request = wire.encode_header(program.request(fields))
        raw = yield from _call_unary("Explain", request, self.attempts(timeout))
        response = service_pb2.ExplainResponse.FromString(raw)
        types = [
            (DTYPE_OF[output.dtype], tuple(None if n < 0 else n for n in output.shape))
            for output in response.outputs
        ]
        return Explanation(types, response.device, response.memory_bytes, response.text)

    def stat(self, name: str, timeout: float | None) -> Call[Handle]:
        request = service_pb2.GetTensorRequest(name=check_name(name))
        raw = yield from _call_unary("GetTensor", request.SerializeToString(), self.attempts(timeout))
        return Handle(service_pb2.GetTensorResponse.FromString(raw).tensor)

    def list_tensors(self, prefix: str, timeout: float | None) -> Call[list[Handle]]:
        request = service_pb2.ListTensorsRequest(prefix=check_name(prefix))
        attempts = self.attempts(timeout)
        handles: list[Handle] = []
        while True:
            raw = yield from _call_unary("ListTensors", request.SerializeToString(), attempts)
            page = service_pb2.ListTensorsResponse.FromString(raw)
            handles += map(Handle, page.tensors)
            if not page.next_page_token:
                return handles
            request.page_token = page.next_page_token

    def info(self, timeout: float | None) -> Call[ServerInfo]:
        raw = yield from _call_unary("GetServerInfo", b"", self.attempts(timeout))
        info = service_pb2.GetServerInfoResponse.FromString(raw)
        devices = [
            DeviceInfo(d.name, d.description, d.memory_limit, d.memory_used, d.fault) for d in info.devices
        ]
        return ServerInfo(info.version, devices, list(info.ops), info.durable, info.read_only)

    def attempts(self, timeout: float | None, request_id: str | None = None) -> Attempts:
        return Attempts(self._timeout if timeout is None else check_timeout(timeout), request_id)

    def _run(
        self, program: Program, fields: dict[str, Any], timeout: float | None
    ) -> Call[tuple[service_pb2.RunResponse, list[Array]]]:
        """Run a program, with retries: by RunStream if its inputs or its reply are large, or else by Run."""
        attempts, is_write = self.attempts(timeout, fields.get("request_id")), "request_id" in fields
        request, program_hash = program.request(fields), hash(program.structure)
        streamed = program.input_bytes > INLINE_BYTES or program_hash in self._large_replies
        while True:
            time_left, download = attempts.time_left(), Download(self.progress) if streamed else None
            try:
                if download:
                    yield Stream(self._upload(request, program), download.feed, time_left, is_write)
                    response, arrays = download.finish()
                    self._record_reply_size(program_hash, sum(array.nbytes for array in arrays))
                    return response, arrays
                raw = yield Unary("Run", request, time_left, is_write)
                if len(raw) > INLINE_BYTES:
                    self._record_reply_size(program_hash, len(raw))
                response = service_pb2.RunResponse.FromString(raw)
                return response, [inline_array(tensor) for tensor in response.outputs]
            except Error as error:
                if error.reason == "REPLY_TOO_LARGE" and not streamed:
                    streamed = True
                else:
                    yield Pause(attempts.pause_after(error, bool(download and download.has_begun)))

    def _upload(self, request: bytes, program: Program) -> Iterator[bytes]:
        yield wire.encode_header(request)
        sent = len(request)
        for chunk in program.chunks():
            yield chunk
            sent += len(chunk)
            if self.progress:
                self.progress(min(sent, program.input_bytes), program.input_bytes)

    def _record_reply_size(self, program_hash: int, reply_bytes: int) -> None:
        if len(self._large_replies) >= MAX_REMEMBERED_PROGRAMS:
            self._large_replies.clear()
        (self._large_replies.add if reply_bytes > INLINE_BYTES else self._large_replies.discard)(program_hash)


def _call_unary(method: str, request: bytes, attempts: Attempts) -> Call[bytes]:
    """Make a unary RPC that writes nothing, with retries."""
    while True:
        time_left = attempts.time_left()
        try:
            reply: bytes = yield Unary(method, request, time_left)
            return reply
        except Error as error:
            yield Pause(attempts.pause_after(error))


def _program(
    outputs: tuple[Any, ...],
    store: Mapping[str, Any] | None,
    delete: Iterable[str],
    etags: Mapping[str, str] | None,
    device: str | None,
    ttl: Ttl = None,
    overwrite: bool = True,
    request_id: str | None = None,
) -> tuple[Program, dict[str, Any]]:
    """Check the arguments of `Client.run`, and return their program and the request's other fields."""
    writes: list[tuple[Fields, Source]] = []
    if store is not None:
        if not isinstance(store, Mapping):
            raise bad_argument("store", store, "a dict of names and values")
        options = write_options(ttl, overwrite)
        writes = [_make_write(name, value, options) for name, value in store.items()]
    if not writes and (ttl is not None or not overwrite):
        raise bad_argument("store", store, "ttl= and overwrite= only with tensors to store")
    if type(delete) is not tuple and not isinstance(delete, Iterable | None):
        raise bad_argument("delete", delete, "a name, or a list of names")
    deletes = list(map(check_name, [delete] if isinstance(delete, str) else () if delete is None else delete))
    fields = _request_fields(bool(writes or deletes), etags, device, request_id)
    if deletes:
        fields["deletes"] = deletes
    return Program(_flatten(outputs, []), writes), fields


def _make_write(name: str, value: Any, options: Fields) -> tuple[Fields, Source]:
    return (("name", check_name(name)), *options), as_source(value)


def _request_fields(
    is_write: bool, etags: Mapping[str, str] | None, device: str | None, request_id: str | None
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if request_id == "":  # The server would take it as no id at all.
        raise bad_argument("request_id", request_id, "1 to 128 bytes of text", "BAD_REQUEST_ID")
    if is_write:
        chosen_id = _new_request_id() if request_id is None else request_id
        fields["request_id"] = check_text("request_id", chosen_id, "BAD_REQUEST_ID")
    if etags is not None:
        if not isinstance(etags, Mapping):
            raise bad_argument("etags", etags, "a dict of names and etags")
        fields["etags"] = {check_name(name): check_text("an etag", etag) for name, etag in etags.items()}
    if device is not None:
        fields["device"] = check_text("device", device, "BAD_DEVICE")
    return fields


def _flatten(tree: Iterable[Any], leaves: list[Source]) -> list[Source]:
    """Append the leaves of nested tuples, lists and dicts to `leaves`, depth first, and return it."""
    for item in tree:
        if isinstance(item, Value):
            leaves.append(item._source)
        elif isinstance(item, _SEQUENCES):
            _flatten(item, leaves)
        elif isinstance(item, Mapping):
            _flatten(item.values(), leaves)
        else:
            leaves.append(as_source(item))
    return leaves


def _unflatten(tree: Any, arrays: Iterator[Array]) -> Any:
    """A copy of the tuples, lists and dicts of `tree`, with the next array in place of each leaf."""
    if isinstance(tree, Value):
        return next(arrays)
    if isinstance(tree, _SEQUENCES):
        items = [next(arrays) if type(item) is Value else _unflatten(item, arrays) for item in tree]
        return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)
    if isinstance(tree, Mapping):
        return {key: _unflatten(item, arrays) for key, item in tree.items()}
    return next(arrays)


def _new_request_id() -> str:
    return os.urandom(16).hex()
