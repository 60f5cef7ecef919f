"""A fault at each point of the protocol, on simulated shards with real data folders."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensorsift as ts
from tensorsift import _retries
from tensorsift._shared import wire
from tensorsift.v1 import service_pb2, service_pb2_grpc
from tensorsift_server.cluster import data_dir
from tensorsift_server.execute.request import Request
from tensorsift_server.ir.dtypes import bytes_of
from tensorsift_server.store.journal import Commit
from tests.cluster.ledger import Ledger
from tests.cluster.simulated import SimulatedCluster
from tests.support.arrays import assert_same
from tests.support.isolation import require_loopback_only
from tests.support.nodes import wait_for_shards
from tests.support.servers import COMMAND, error_of, wait_until

pytestmark = pytest.mark.usefixtures("tiny_blocks")
X = np.arange(42, dtype="f4").reshape(14, 3)
POINTS = [(method, when) for method in ("prepare", "commit") for when in ("before", "after")]


@pytest.fixture
def cluster(tmp_path):
    with SimulatedCluster(3, tmp_path) as started:
        yield started


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setattr(_retries, "UNAVAILABLE_SECONDS", 1e-9)
    monkeypatch.setattr(_retries, "PATIENT_SECONDS", 1e-9)


def shard_memory_used(c):
    wait_for_shards(c)
    return [device.memory_used for device in c.info().devices[1:]]


def take_down(cluster, shard):
    cluster.transports[shard].stays_down = True
    cluster.run_on_loop(cluster.transports[shard].crash())


@pytest.mark.usefixtures("no_retries")
@pytest.mark.parametrize("fault", ["crash", "lose_message"])
@pytest.mark.parametrize("point", POINTS, ids=" ".join)
def test_a_write_is_atomic(cluster, point, fault):
    c, transport = cluster.client, cluster.transports[1]
    ledger = Ledger(c, 2)
    ledger.step(c)
    transport.traps[point] = getattr(transport, fault)
    is_decided = point[0] == "commit"
    with contextlib.nullcontext() if is_decided else pytest.raises(ts.Unavailable):
        ledger.step(c)
    wait_for_shards(c)
    assert not transport.traps
    assert ledger.check(c) == 1 + is_decided
    ledger.step(c)
    assert ledger.check(c) == 2 + is_decided


def test_a_shard_that_restarts_between_its_vote_and_the_decision_keeps_the_write(cluster):
    c, (slow, _, early) = cluster.client, cluster.transports
    ledger = Ledger(c, 2)

    async def crash_the_other():
        await asyncio.sleep(0.5)
        await early.crash()
        await asyncio.sleep(0.7)  # Long enough to attach again, had the gateway not waited to decide.

    slow.traps["prepare", "after"] = crash_the_other
    ledger.step(c)
    wait_for_shards(c)
    assert ledger.check(c) == 1


@pytest.mark.usefixtures("no_retries")
@pytest.mark.parametrize("point", [("prepare", "after"), ("commit", "before")], ids=" ".join)
def test_a_new_gateway_resolves_the_last_gateways_prepared_writes(tmp_path, point):
    with SimulatedCluster(3, tmp_path) as first:
        ledger = Ledger(first.client, 2)
        for transport in first.transports:
            transport.stays_down, transport.traps[point] = True, transport.crash
        with contextlib.suppress(ts.Unavailable):
            ledger.step(first.client)
    with SimulatedCluster(3, tmp_path) as second:
        assert ledger.check(second.client) == (point[0] == "commit")
        ledger.step(second.client)
        assert second.client.stat("table").device == "shards"


def test_a_read_that_overtakes_the_decision_sees_the_write(cluster):
    c, transport = cluster.client, cluster.transports[2]
    ledger, resume = Ledger(c, 2), asyncio.Event()
    transport.traps["commit", "before"] = resume.wait
    with ThreadPoolExecutor(1) as threads:
        writing = threads.submit(ledger.step, c)
        wait_until(lambda: not transport.traps)
        assert ledger.check(c) == 1
        cluster.run_on_loop(_set_event(resume))
        writing.result()


def test_a_message_from_an_earlier_session_changes_nothing(cluster):
    c, transport = cluster.client, cluster.transports[0]
    table = c.put("t", X, sharded=True)
    first = cluster.gateway.shard_clients[0].session
    transport.traps["run", "before"] = transport.lose_message
    assert_same(c.run(table), X)
    assert cluster.run_on_loop(transport.send(first, "attach", {})).reason == "SESSION_ENDED"
    assert_same(c.run(table), X)


def test_readers_see_one_snapshot(cluster):
    c = cluster.client
    ledger = Ledger(c, 2)
    with ThreadPoolExecutor(3) as threads:
        writing = threads.submit(lambda: [ledger.step(c) for _ in range(40)])

        def read():
            seen = set()
            while not writing.done():
                seen.add(ledger.check(c))
            return seen

        seen = [threads.submit(read) for _ in range(2)]
        assert len(seen[0].result() | seen[1].result()) > 1
        writing.result()


@pytest.mark.usefixtures("no_retries")
def test_calls_that_do_not_need_a_missing_shard_go_on(cluster):
    c = cluster.client
    table, doomed = c.put("t", X, sharded=True), c.put("doomed", X, sharded=True)
    before = shard_memory_used(c)[1]
    take_down(cluster, 1)
    for needs_shard in (table, ts.topk(table, 1, 0), ts.gather(table, [0, 2]), ts.nonzero(table)):
        with pytest.raises(ts.Unavailable, match="shard 1"):
            c.run(needs_shard)
    with pytest.raises(ts.Unavailable):
        c.put("t", ts.scatter(table, [0, 2], -1))
    assert "shard 1" in c.info().devices[2].fault
    c.put("t", ts.scatter(table, [4], 99))
    c.delete(doomed.name)
    assert c.run(ts.gather(table, [0, 4]))[:, 0].tolist() == [0, 99]
    cluster.transports[1].stays_down = False
    assert shard_memory_used(c)[1] <= before // 2
    assert_same(c.get("t"), np.where(np.arange(14)[:, None] == 4, 99, X))


@pytest.mark.usefixtures("no_retries")
def test_a_silent_shard_is_unavailable_within_the_deadline(cluster):
    c, resume = cluster.client, asyncio.Event()
    table = c.put("t", X, sharded=True)
    cluster.transports[0].traps.update({(method, "before"): resume.wait for method in ("run", "status")})
    with pytest.raises(ts.Unavailable, match="not answering"):
        c.run(table, timeout=4)
    assert_same(c.run(table[2:6]), X[2:6])
    cluster.run_on_loop(_set_event(resume))
    assert_same(c.run(table), X)


def test_without_a_data_folder_a_lost_shard_is_data_loss():
    with SimulatedCluster(3) as cluster:
        c = cluster.client
        table, short = c.put("t", X, sharded=True), c.put("short", X[:2], sharded=True)
        cluster.run_on_loop(cluster.transports[1].crash())
        for needs_shard in (table, ts.topk(table, 1, 0), ts.nonzero(table < 0)):
            with pytest.raises(ts.DataLoss, match="'t'"):
                c.run(needs_shard)
        with pytest.raises(ts.DataLoss):
            c.put("t", ts.concat([table, X]))
        assert_same(c.run(c.put("short", ts.concat([short, X[2:]]))), X)
        assert_same(c.run(c.put("t", X, sharded=True)), X)


@pytest.mark.usefixtures("no_collections")
def test_a_shard_that_is_full_fails_the_whole_write():
    with SimulatedCluster(3, memory=32 << 20) as cluster:
        c = cluster.client
        c.put("ballast", ts.full((1, 24 << 20), 0, "uint8"), sharded=True)  # All on shard 0.
        table, used = c.put("t", X, sharded=True), shard_memory_used(c)
        with pytest.raises(ts.ResourceExhausted):
            c.put("t", ts.full((6, 5 << 20), 1, "uint8"), sharded=True)
        wait_until(lambda: shard_memory_used(c) == used, 10)
        assert c.stat("t").etag == table.etag
        assert_same(c.get("t"), X)


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("is_write", [False, True])
def test_a_call_that_fails_on_every_shard_returns_its_memory(cluster, is_write):
    c = cluster.client
    table, columns = c.put("t", X + 300, sharded=True), np.zeros(100_000, int)
    used = [device.memory_used for device in c.info().devices]
    failing = ts.cast(ts.gather(table, columns, axis=1), "uint8")
    with pytest.raises(ts.InvalidArgument, match="on shard"):
        c.put("u", failing, sharded=True) if is_write else c.run(failing)
    wait_until(lambda: [device.memory_used for device in c.info().devices] == used, 10)


def test_a_reply_from_the_shards_is_charged_like_any_other(c, monkeypatch):
    charges, charge, largest = [], Request.charge, []
    monkeypatch.setattr(Request, "charge", lambda *args: (charges.append(args[1]), charge(*args)))
    for sharded in (False, True):
        table = c.put("t", np.ones((8, 1 << 16), "u1"), sharded=sharded)
        charges.clear()
        rows = c.run(ts.gather(table, [0, 7, 2, 4]))
        largest.append(max(charges))
    assert largest[0] >= 2 * rows.nbytes
    assert largest[1] == pytest.approx(largest[0], rel=0.01)


@pytest.mark.parametrize("mebibytes", [3, 4, 7, 8, 15])
def test_a_small_gateway_sends_a_table_of_any_size(mebibytes):
    with SimulatedCluster(3, memory=32 << 20) as cluster:
        table = cluster.client.put("t", ts.full((mebibytes * 4, 1 << 18), 7, "uint8"), sharded=True)
        assert_same(cluster.client.run(table), np.full(table.shape, 7, "u1"))


@pytest.mark.usefixtures("no_retries")
def test_a_decision_in_doubt_is_resolved_before_the_shards_abort(cluster, monkeypatch):
    c, journal = cluster.client, cluster.gateway.store.journal
    ledger, record, prepared_counts = Ledger(c, 2), journal.record, []

    async def fail_twice(commit):
        prepared_counts.append(len(cluster.transports[0]._shard._participant.store.prepared_txns()))
        if len(prepared_counts) <= 2:
            raise ts.Unavailable("WRITE_IN_DOUBT", "the sync failed")
        return await record(commit)

    monkeypatch.setattr(journal, "record", fail_twice)
    with pytest.raises(ts.Unavailable):
        ledger.step(c)
    assert prepared_counts == [1, 1, 1]
    assert ledger.check(c) == 0


def test_an_upload_that_stops_halfway_changes_nothing(cluster):
    c = cluster.client
    table, used = c.put("t", X, sharded=True), shard_memory_used(c)
    header = service_pb2.RunRequest(
        inputs=[
            {
                "name": "x",
                "streamed": True,
                "tensor": {"dtype": "DTYPE_UINT8", "shape": [8, wire.CHUNK_BYTES]},
            }
        ],
        writes=[{"name": "t", "value": {"value": "x"}, "sharded": True}],
    )
    chunk = service_pb2.RunStreamRequest(chunk={"data": bytes(wire.CHUNK_BYTES)})
    with grpc.insecure_channel(cluster.address) as channel:
        messages = iter([service_pb2.RunStreamRequest(header=header), *[chunk] * 5])
        error = error_of(list, service_pb2_grpc.TensorServiceStub(channel).RunStream(messages))
    assert error.reason == "WRONG_BYTE_COUNT"
    wait_until(lambda: shard_memory_used(c) == used, 10)
    assert c.stat("t").etag == table.etag


def test_parts_are_freed_with_their_tensor(cluster):
    c = cluster.client
    for name in ("deleted", "replaced", "shortened"):
        c.put(name, X, sharded=True)
    c.put("expiring", X, sharded=True, ttl=0.2)
    c.run(store={"replaced": X}, delete=["deleted"])
    c.put("shortened", X[:1], sharded=True)
    wait_until(lambda: shard_memory_used(c)[1:] == [0, 0])
    assert [handle.name for handle in c.list()] == ["replaced", "shortened"]


def test_preconditions_hold_for_sharded_tensors(cluster):
    c = cluster.client
    first = c.put("t", X, sharded=True)
    c.put("t", ts.scatter(first, [0], 1), etag=first.etag)
    with pytest.raises(ts.Conflict):
        c.put("t", X, sharded=True, etag=first.etag)
    with pytest.raises(ts.Conflict):
        c.put("t", X, sharded=True, overwrite=False)


def test_a_repeated_request_is_applied_once(cluster):
    c = cluster.client
    ledger = Ledger(c, 2)
    for _ in range(2):
        ledger.step(c, request_id="the same")
    ledger.acknowledged = 1
    assert ledger.check(c) == 1


@pytest.mark.parametrize("length", [3, 1 << 19], ids=["inline", "streamed"])
def test_an_id_is_refused_with_other_rows(cluster, length):
    c, rows = cluster.client, np.zeros((8, length), "f4")
    etag = c.put("t", rows, sharded=True, request_id="once").etag
    assert c.put("t", rows, sharded=True, request_id="once").etag == etag
    rows[5, -1] = 1
    with pytest.raises(ts.Error) as refusal:
        c.put("t", rows, sharded=True, request_id="once")
    assert (refusal.value.reason, c.stat("t").etag) == ("REQUEST_ID_REUSED", etag)


def test_a_new_sharded_value_clears_the_expiry_and_an_update_keeps_it(c):
    first = c.put("t", X, sharded=True, ttl=1000)
    assert c.put("t", ts.scatter(first, [0], 1)).expires == first.expires
    assert c.put("t", X, sharded=True).expires is None


def test_a_folder_is_read_only_as_it_was_written(tmp_path):
    with SimulatedCluster(3, tmp_path) as cluster:
        cluster.client.put("t", X, sharded=True)
        with pytest.raises(ts.FailedPrecondition, match="another server"):
            SimulatedCluster(3, tmp_path)
    with pytest.raises(ts.FailedPrecondition, match="written with --shards 3"):
        SimulatedCluster(2, tmp_path)
    with pytest.raises(ts.FailedPrecondition, match="belongs to a cluster"):
        SimulatedCluster(3, tmp_path / "shards/0")
    single = subprocess.run(
        [*COMMAND, "serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "--shards 3" in single.stderr
    shutil.rmtree(tmp_path / "shards/2")
    with SimulatedCluster(3, tmp_path) as cluster:
        assert_same(cluster.client.run(cluster.client["t"][:4]), X[:4])
        with pytest.raises(ts.DataLoss, match="not in its folder"):
            cluster.client.get("t")
        newer = json.dumps({"format": data_dir.FORMAT + 1}).encode()
        cluster.run_on_loop(cluster.gateway.store.commit(Commit([], {}, [], None, {data_dir.NOTE: newer})))
    with pytest.raises(ts.FailedPrecondition, match="upgrade"):
        SimulatedCluster(3, tmp_path)


def test_the_format_is_the_documented_one(cluster, tmp_path):
    cluster.client.put("t", X[:3], sharded=True)
    entry = cluster.gateway.store.catalogue.get("t")
    parts = [transport._shard._participant.store.catalogue.find("t") for transport in cluster.transports]
    assert entry.etag.startswith("s-")
    assert json.loads(bytes_of(entry.view).tobytes()) == {
        "dtype": "float32",
        "shape": [3, 3],
        "parts": [parts[0].etag, parts[1].etag, ""],
    }
    note = json.loads(cluster.gateway.store.journal.notes["cluster"])
    assert note == {"format": 1, "id": note["id"], "shards": 3}
    assert sorted(path.name for path in (tmp_path / "shards").iterdir()) == ["0", "1", "2"]


def test_a_server_without_shards_never_imports_ray():
    code = "import sys, tensorsift_server.cli.bootstrap.cluster; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shards", "2"], "--ray and --shards go together"),
        (["--ray", "127.0.0.1:1"], "--ray and --shards go together"),
        (["--ray", "127.0.0.1:1", "--shards", "2"], "install tensorsift[ray]"),
    ],
)
def test_a_gateway_that_lacks_something_says_what(flags, words):
    code = "import sys; sys.modules['ray'] = None; import tensorsift_server.__main__"
    command = [sys.executable, "-c", code, "serve", "--listen", "127.0.0.1:0", "--device", "cpu", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert words in done.stderr.splitlines()[-1]


def test_ray_is_not_started_beside_a_real_interface(monkeypatch):
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(RuntimeError, match="eth0"):
        require_loopback_only()


async def _set_event(event):
    event.set()
