"""Answers a whole `RunRequest` from its compiled plan, if one like it has come before."""

import cachetools

from tensorsift import Error
from tensorsift.v1 import service_pb2
from tensorsift_server.execute.compiled.plan import Compiler
from tensorsift_server.execute.request import Request
from tensorsift_server.rpc.auth import Access
from tensorsift_server.rpc.codec import decode, encode
from tensorsift_server.rpc.codec.decode_cost import is_cheap
from tensorsift_server.rpc.codec.prepared import Prepared

MAX_REQUEST_BYTES = 256 << 10
CACHE_BYTES = 8 << 20


class RepeatedReads:
    """Prepared reads, by their bytes without their inputs' data. Use it from the event loop."""

    def __init__(self, compiler: Compiler, access: Access) -> None:
        self._compiler, self._access = compiler, access
        #: Each with the sizes that it declares for its inputs.
        self._recent: cachetools.FIFOCache[bytes, tuple[Prepared, list[int]]] = cachetools.FIFOCache(
            CACHE_BYTES, lambda item: item[0].nbytes
        )

    def answer(self, raw: bytes, request: Request) -> bytes | None:
        """The `RunResponse`, or None if the call is for the interpreter, which also reports any error."""
        if len(raw) > MAX_REQUEST_BYTES or not is_cheap(raw, service_pb2.RunRequest):
            return None
        message = decode.parse(service_pb2.RunRequest.FromString, raw)
        if message.request_id or message.writes or message.etags:
            return None
        inputs = []
        for given in message.inputs[:]:
            inputs.append(data := given.tensor.data)
            if not data:
                return None
            given.tensor.ClearField("data")
        key, sizes = message.SerializeToString(), list(map(len, inputs))
        prepared, declared = self._recent.get(key) or self._prepare(key, raw, sizes)
        if not (prepared and prepared.compiled and sizes == declared):
            return None
        trace = request.trace
        trace.op = prepared.program.main_op
        self._access.authorise(request.grant, prepared.program)
        trace.enter("run")
        if not (outputs := prepared.compiled.run(inputs)):
            trace.enter("receive")
            return None
        trace.device = self._compiler.host.name
        reply = b"".join([*encode.compiled_parts(outputs)[0], prepared.compiled.response])
        if len(reply) > encode.SMALL_BYTES:
            request.charge(encode.MESSAGE_COPIES * len(reply))
        return reply

    def _prepare(self, key: bytes, raw: bytes, sizes: list[int]) -> tuple[Prepared | None, list[int]]:
        try:
            prepared = Prepared(raw, self._compiler)
        except Error:
            return None, []
        if len(key) <= prepared.nbytes < CACHE_BYTES // 4:
            self._recent[key] = prepared, sizes
        return prepared, sizes
