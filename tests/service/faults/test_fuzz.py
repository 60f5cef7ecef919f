"""No request, however wrong, crashes or hangs the server, or gets any error but a deliberate refusal."""

import collections
import contextlib
import itertools
import random
import zlib

import pytest
from google.protobuf.message import DecodeError

import tensorsift as ts
from tensorsift._shared import wire
from tensorsift._shared.status import from_call_error
from tensorsift.v1 import service_pb2 as pb
from tensorsift_server.rpc.codec.pipelined import parse_message
from tests.service.faults.fuzzing import PREFIX, SECRET, Fuzzer, corrupt
from tests.support.paths import PATHS, RawPipeline, exchange
from tests.support.servers import wait_until

REFUSALS = (
    ts.InvalidArgument,
    ts.NotFound,
    ts.Conflict,
    ts.AlreadyApplied,
    ts.ResourceExhausted,
    ts.FailedPrecondition,
    ts.Unimplemented,
    ts.PermissionDenied,
)


class Sender:
    """Sends requests by each path in turn, and yields the outcome of each call: reply bytes, or an error."""

    def __init__(self, server, metadata):
        self._server, self._metadata, self._streams = server, metadata, {}
        self._chooser = random.Random(0)

    def send(self, path, method, messages):
        if path != "unary" and method == "Run":
            yield from self._pipelined(path, *messages)
            return
        try:
            yield b"".join(exchange(self._server, path, method, messages, self._metadata))
        except ts.Error as error:
            yield error

    def close(self):
        for stream in self._streams.values():
            stream.close()

    def _pipelined(self, path, raw):
        """Prepare the request, and run it again with its inputs, as they are and at other lengths."""
        if path not in self._streams or self._streams[path].is_draining:
            if old := self._streams.get(path):
                old.close()
            self._streams[path] = RawPipeline(self._server, path, self._metadata)
        stream, number, inputs = self._streams[path], self._chooser.randrange(1, 9), []
        with contextlib.suppress(DecodeError):
            inputs = [given.tensor.data for given in pb.RunRequest.FromString(raw).inputs]
        resized = [self._chooser.choice([data, data * 2, data[: len(data) // 2], b""]) for data in inputs]
        for call in {"request": raw}, {"inputs": inputs}, {"inputs": resized}:
            try:
                yield stream.run(program=number, **call).SerializeToString()
            except ts.Error as error:
                yield error
        if self._chooser.random() < 0.2:  # The same calls in a damaged message, on a stream of their own.
            calls = [{"tag": 1, "program": 1, "inputs": inputs, "etags": {"t": "e"}, "timeout_micros": 10**7}]
            whole = wire.field_head(3, len(raw)) + raw + pb.PipelineCall(program=1).SerializeToString()
            message = (
                wire.field_head(1, len(whole)) + whole + pb.PipelineRequest(calls=calls).SerializeToString()
            )
            if _has_short_timeout(damaged := corrupt(self._chooser, message)):
                return
            try:
                for reply in exchange(self._server, path, "Pipeline", [damaged], self._metadata):
                    replies = pb.PipelineResponse.FromString(reply).replies
                    yield from (from_call_error(r.error) if r.error.code else reply for r in replies)
            except ts.Error as error:
                yield error


def _has_short_timeout(message):
    """Whether damage has given a call so little time that its outcome is a matter of chance."""
    with contextlib.suppress(ts.Error):
        return any(0 < call.timeout_micros < 10**6 for call in parse_message(message)[0])
    return False


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["in memory", "durable", "not optimised", "confined"])
def test_generated_and_mutated_requests(serve, tmp_path, full, kind):
    (tokens := tmp_path / "tokens").write_text(f"owner\nconfined write {PREFIX}")
    flags = {"durable": ["--data-dir", tmp_path / "data"], "not optimised": ["--no-optimise"]}.get(kind, [])
    flags += ["--memory", "64MiB", "--token-file", tokens]
    server = serve(*flags)
    metadata = [("authorization", "Bearer " + ("confined" if kind == "confined" else "owner"))]
    reasons = collections.Counter()
    with (
        ts.connect(server.address, token="owner") as owner,
        contextlib.closing(Sender(server, metadata)) as sender,
    ):
        secret = owner.put(SECRET, [7])
        wait_until(server.is_serving, 280)
        requests = itertools.islice(Fuzzer(zlib.crc32(kind.encode())), 25_000 if full else 500)
        for number, (method, messages) in enumerate(requests):
            path = PATHS[number % len(PATHS)]
            for outcome in sender.send(path, method, messages):
                if isinstance(outcome, bytes):
                    reasons["OK"] += 1
                    assert kind != "confined" or secret.etag.encode() not in outcome
                else:
                    is_meant = isinstance(outcome, REFUSALS) and outcome.reason != outcome.code.name
                    assert is_meant, (number, path, method, messages, server.log()[-3000:])
                    reasons[outcome.reason] += 1
        print(dict(reasons.most_common()))
        assert reasons["OK"] > reasons.total() / 5
        assert len(reasons) > 20
        server.check_log()
        assert "Warning:" not in server.log()
        assert kind != "confined" or owner.stat(SECRET).etag == secret.etag
        owner.run(delete=[handle.name for handle in owner.list()])
        wait_until(lambda: owner.info().devices[0].memory_used < 64 << 10, 10)
