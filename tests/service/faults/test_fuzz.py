"""No request, however wrong, crashes or hangs the server, or gets any error but a deliberate refusal."""

import collections
import itertools
import zlib

import grpc
import pytest

import tensorsift as ts
from tensorsift._shared.status import from_rpc
from tests.service.faults.frames import SERVICE
from tests.service.faults.fuzzing import PREFIX, SECRET, Fuzzer
from tests.support.servers import wait_until

HANG_SECONDS = 60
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


def send(channel, method, messages, metadata):
    if method == "RunStream":
        return b"".join(channel.stream_stream(SERVICE + method)(iter(messages), HANG_SECONDS, metadata))
    return channel.unary_unary(SERVICE + method)(*messages, HANG_SECONDS, metadata)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["in memory", "durable", "not optimised", "confined"])
def test_generated_and_mutated_requests(serve, tmp_path, full, kind):
    (tokens := tmp_path / "tokens").write_text(f"owner\nconfined write {PREFIX}")
    flags = {"durable": ["--data-dir", tmp_path / "data"], "not optimised": ["--no-optimise"]}.get(kind, [])
    flags += ["--memory", "64MiB", "--token-file", tokens]
    server = serve(*flags)
    metadata = [("authorization", "Bearer " + ("confined" if kind == "confined" else "owner"))]
    reasons = collections.Counter()
    with ts.connect(server.address, token="owner") as owner:
        secret = owner.put(SECRET, [7])
        wait_until(server.is_serving, 280)
        requests = itertools.islice(Fuzzer(zlib.crc32(kind.encode())), 25_000 if full else 500)
        for number, (method, messages) in enumerate(requests):
            try:
                replies = send(server.channel, method, messages, metadata)
            except grpc.RpcError as failure:
                error = from_rpc(failure)
                is_meant = isinstance(error, REFUSALS) and error.reason != error.code.name
                assert is_meant, (number, method, messages, server.log()[-3000:])
                reasons[error.reason] += 1
            else:
                reasons["OK"] += 1
                assert kind != "confined" or secret.etag.encode() not in replies
        print(dict(reasons.most_common()))
        assert reasons["OK"] > reasons.total() / 5
        assert len(reasons) > 20
        server.check_log()
        assert "Warning:" not in server.log()
        assert kind != "confined" or owner.stat(SECRET).etag == secret.etag
        owner.run(delete=[handle.name for handle in owner.list()])
        wait_until(lambda: owner.info().devices[0].memory_used < 64 << 10, 10)
