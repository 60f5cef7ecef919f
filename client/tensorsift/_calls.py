"""The logic of each client method, without I/O, shared by the blocking and asyncio clients.

A call is a generator that yields `Action`s. A client performs each, and resumes the generator
with the reply, or throws the error into it.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tensorsift._actions import Action, Pause, Pipelined, Reply, Stream, Unary
from tensorsift._arguments import Ttl, bad_argument, check_name, check_text, check_timeout, ttl_seconds
from tensorsift._errors import Error, NotPipelined, NotStarted
from tensorsift._program import BULK_BYTES, INLINE_BYTES, Program
from tensorsift._replies import Download, inline_array
from tensorsift._reports import DeviceInfo, Explanation, ServerInfo
from tensorsift._retries import Attempts
from tensorsift._shared import wire
from tensorsift._shared.dtypes import DTYPE_OF, Array
from tensorsift._shared.status import ReplyTooLarge
from tensorsift._values import Fields, Handle, Message, Source, Value, as_source
from tensorsift.v1 import service_pb2

MAX_REMEMBERED_PROGRAMS = 1024
LARGE_REPLY_BYTES = 128 << 10  # From this size, a reply is faster through shared memory.
MAX_SPARE_BYTES = 16 << 20
#: The most that one call moves through shared memory. Larger inputs would take their memory a third time, and
#: larger outputs would get fresh pages each time. Both travel in chunks.
SHARED_INPUT_BYTES, SHARED_OUTPUT_BYTES = 64 << 20, 512 << 20
_NO_FIELDS: dict[str, Any] = {}
_SEQUENCES = (tuple, list)


_Result = TypeVar("_Result")
Call: TypeAlias = Generator[Action, Any, _Result]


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

    def __init__(self, timeout: float | None, is_local: bool = False) -> None:
        """`is_local` says that every call goes to a local socket, and so can use shared memory."""
        self._timeout, self._is_local = timeout, is_local
        #: The room to allow for the next reply of each program whose replies are large, by a hash of the
        #: program and its inputs' size. A call that is refused as REPLY_TOO_LARGE may run twice.
        self._reply_bytes: dict[int, int] = {}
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
        _, arrays = yield from self._run(program, fields, self.attempts(timeout, fields.get("request_id")))
        return _unflatten(outputs[0] if len(outputs) == 1 else outputs, iter(arrays)) if outputs else None

    def small_read(self, outputs: tuple[Any, ...], timeout: float | None) -> Pipelined | None:
        """The first attempt of a `run` that has no options, if its inputs and past replies are small.

        A client performs it with no generator, and passes the outcome to one of the next two methods.
        """
        program = Program(_flatten(outputs, []), ())
        timeout = self._timeout if timeout is None else check_timeout(timeout)
        if (
            program.input_bytes > BULK_BYTES
            or not outputs
            or (timeout is not None and not 0 < timeout < math.inf)
        ):
            return None
        if self._reply_bytes and _size_key(program) in self._reply_bytes:
            return None
        return Pipelined(program, _NO_FIELDS, timeout, False, 0, False)

    def finish_read(self, outputs: tuple[Any, ...], action: Pipelined, arrays: list[Array]) -> Any:
        if len(arrays) == 1 and isinstance(outputs[0], Value) and arrays[0].nbytes <= LARGE_REPLY_BYTES:
            return arrays[0] if len(outputs) == 1 else _unflatten(outputs, iter(arrays))
        if sum([array.nbytes for array in arrays]) > LARGE_REPLY_BYTES:
            self._record_reply_size(_size_key(action.program), arrays)
        return _unflatten(outputs[0] if len(outputs) == 1 else outputs, iter(arrays))

    def retry_read(
        self, outputs: tuple[Any, ...], action: Pipelined, error: Error, began: float
    ) -> Call[Any]:
        """The rest of a call whose `small_read`, begun at that monotonic time, has failed."""
        timeout = None if action.timeout is None else action.timeout - (time.monotonic() - began)
        _, arrays = yield from self._run(action.program, {}, Attempts(timeout), error)
        return _unflatten(outputs[0] if len(outputs) == 1 else outputs, iter(arrays))

    def put(
        self,
        writes: Iterable[tuple[str, Any, Fields]],
        etags: Mapping[str, str] | None,
        device: str | None,
        request_id: str | None,
        timeout: float | None,
        deletes: Sequence[str] = (),
    ) -> Call[list[Handle]]:
        """Commit `writes` together. Each is a name, a value and the result of `write_options`."""
        program = Program((), [_make_write(*write) for write in writes])
        fields = request_fields(True, etags, device, request_id)
        if deletes:
            fields["deletes"] = deletes
        written, _ = yield from self._run(program, fields, self.attempts(timeout, fields["request_id"]))
        return [Handle(info) for info in written]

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
        raw = yield from call_unary("Explain", request, self.attempts(timeout))
        response = service_pb2.ExplainResponse.FromString(raw)
        types = [
            (DTYPE_OF[output.dtype], tuple(None if n < 0 else n for n in output.shape))
            for output in response.outputs
        ]
        return Explanation(types, response.device, response.memory_bytes, response.text)

    def stat(self, name: str, timeout: float | None) -> Call[Handle]:
        request = service_pb2.GetTensorRequest(name=check_name(name))
        raw = yield from call_unary("GetTensor", request.SerializeToString(), self.attempts(timeout))
        return Handle(service_pb2.GetTensorResponse.FromString(raw).tensor)

    def list_tensors(self, prefix: str, timeout: float | None) -> Call[list[Handle]]:
        request = service_pb2.ListTensorsRequest(prefix=check_name(prefix))
        attempts = self.attempts(timeout)
        handles: list[Handle] = []
        while True:
            raw = yield from call_unary("ListTensors", request.SerializeToString(), attempts)
            page = service_pb2.ListTensorsResponse.FromString(raw)
            handles += map(Handle, page.tensors)
            if not page.next_page_token:
                return handles
            request.page_token = page.next_page_token

    def info(self, timeout: float | None) -> Call[ServerInfo]:
        raw = yield from call_unary("GetServerInfo", b"", self.attempts(timeout))
        info = service_pb2.GetServerInfoResponse.FromString(raw)
        devices = [
            DeviceInfo(
                d.name,
                d.description,
                d.memory_limit,
                d.memory_used,
                d.fault,
                dict(sorted(d.memory_by_use.items())),
            )
            for d in info.devices
        ]
        return ServerInfo(info.version, devices, list(info.ops), info.durable, info.read_only, info.http_port)

    def attempts(self, timeout: float | None, request_id: str | None = None) -> Attempts:
        return Attempts(self._timeout if timeout is None else check_timeout(timeout), request_id)

    def _run(
        self, program: Program, fields: dict[str, Any], attempts: Attempts, failure: Error | None = None
    ) -> Call[Reply]:
        """Run a program, with retries: on a pipeline if it fits, or else by RunStream or Run.

        `failure` is that of a pipelined attempt that has already been made.
        """
        key, is_write = _size_key(program), "request_id" in fields
        reply_bytes, is_resent = self._reply_bytes.get(key, 0), False
        if self._is_local and not self.progress:
            may_pipeline, max_reply = program.input_bytes <= SHARED_INPUT_BYTES, SHARED_OUTPUT_BYTES
        else:
            may_pipeline, max_reply = program.input_bytes <= BULK_BYTES, wire.MAX_PIPELINED_BYTES
        while True:
            time_left, download = None if failure else attempts.time_left(), None
            try:
                if failure:
                    raise failure
                if may_pipeline and reply_bytes <= max_reply:
                    reply: Reply = yield Pipelined(
                        program, fields, time_left, is_write, reply_bytes, is_resent
                    )
                elif max(program.input_bytes, reply_bytes) > INLINE_BYTES:
                    download = Download(self.progress)
                    yield Stream(
                        self._upload(program.request(fields), program), download.feed, time_left, is_write
                    )
                    reply = download.finish()
                else:
                    raw = yield Unary("Run", program.request(fields), time_left, is_write)
                    response = service_pb2.RunResponse.FromString(raw)
                    reply = response.writes, [inline_array(tensor) for tensor in response.outputs]
            except Error as error:
                failure = None
                if isinstance(error, NotPipelined):
                    may_pipeline = False
                elif error.reason == "REPLY_TOO_LARGE" and not download:
                    needed = error.output_bytes if isinstance(error, ReplyTooLarge) else 0
                    may_pipeline &= self._is_local and needed > reply_bytes
                    reply_bytes = _with_spare(needed) if may_pipeline else max(needed, INLINE_BYTES + 1)
                elif isinstance(error, NotStarted) and not is_resent:
                    is_resent = True
                else:
                    yield Pause(attempts.pause_after(error, bool(download and download.has_begun)))
                error.__traceback__ = None  # Its frames form a cycle, which would keep the call's results.
            else:
                if reply_bytes or sum([array.nbytes for array in reply[1]]) > LARGE_REPLY_BYTES:
                    self._record_reply_size(key, reply[1])
                return reply

    def _upload(self, request: bytes, program: Program) -> Iterator[bytes]:
        yield wire.encode_header(request)
        sent = len(request)
        for chunk in program.chunks():
            yield chunk
            sent += len(chunk)
            if self.progress:
                self.progress(min(sent, program.input_bytes), program.input_bytes)

    def _record_reply_size(self, key: int, arrays: list[Array]) -> None:
        """Pages that go unused cost little, so the room for a program's replies falls slowly."""
        nbytes = _with_spare(sum(wire.whole_pages(array.nbytes) for array in arrays))
        earlier = self._reply_bytes.pop(key, 0)
        if self._is_local and earlier <= SHARED_OUTPUT_BYTES:
            nbytes = max(nbytes, earlier - earlier // 8)
        if len(self._reply_bytes) >= MAX_REMEMBERED_PROGRAMS:
            self._reply_bytes.clear()
        if nbytes > LARGE_REPLY_BYTES:
            self._reply_bytes[key] = nbytes


def _with_spare(nbytes: int) -> int:
    return nbytes + min(nbytes // 8, MAX_SPARE_BYTES)


def _size_key(program: Program) -> int:
    return hash((program.structure, program.input_bytes.bit_length()))


def call_unary(method: str, request: bytes, attempts: Attempts, is_write: bool = False) -> Call[bytes]:
    """Make a unary RPC, with retries. A write must have a request id."""
    while True:
        time_left = attempts.time_left()
        try:
            reply: bytes = yield Unary(method, request, time_left, is_write)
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
    fields = request_fields(bool(writes or deletes), etags, device, request_id)
    if deletes:
        fields["deletes"] = deletes
    return Program(_flatten(outputs, []), writes), fields


def _make_write(name: str, value: Any, options: Fields) -> tuple[Fields, Source]:
    return (("name", check_name(name)), *options), as_source(value)


def request_fields(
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
