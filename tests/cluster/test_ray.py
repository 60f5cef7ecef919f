"""A real Ray cluster of three nodes, with real gateways. Starting is slow, so the tests share them."""

import collections
import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorsift as ts
from tests.cluster.ledger import Ledger
from tests.cluster.sharded import ALWAYS_SHARDED_OPS, check_case, check_each_op, check_program
from tests.cuda.backends import emulated_environment
from tests.support import reference
from tests.support.arrays import DTYPES, assert_same, moderate
from tests.support.cases import CASES
from tests.support.nodes import Nodes, wait_for_shards
from tests.support.paths import PATHS, connect
from tests.support.servers import COMMAND, wait_until
from tests.support.tables import run_models

SHARDS = 3
MEMORY = 64 << 20
#: No rows, empty shards, uneven shards, and more than one round of blocks.
ROWS = [0, 5, 1024, 1500, 2100, 3073, 4200]


@pytest.fixture(scope="module")
def nodes():
    with contextlib.closing(Nodes(workers=2)) as started:
        yield started


class DurableGateway:
    """A gateway with a data folder, which a test can kill and restart."""

    def __init__(self, nodes, path):
        self._nodes, self.flags = nodes, ("--device", "cpu", "--memory", MEMORY, "--data-dir", path)
        self.server = nodes.gateway(SHARDS, *self.flags)

    def kill(self):
        self.server.process.kill()
        self.server.process.wait()

    def restart(self):
        self.server.close()
        self.server = self._nodes.gateway(SHARDS, *self.flags)


@pytest.fixture(scope="module")
def durable(nodes, tmp_path_factory):
    gateway = DurableGateway(nodes, tmp_path_factory.mktemp("data"))
    yield gateway
    gateway.server.close()


@pytest.fixture
def c(durable):
    yield durable.server.client
    client, log = durable.server.client, durable.server.log()
    print(log[-5000:])  # Shown only if the test has failed.
    client.run(delete=[handle.name for handle in client.list()])
    assert "has a bug" not in log


def test_each_shard_is_an_actor_on_a_worker(c, nodes):
    assert sum(device.name.startswith("shard") for device in c.info().devices) == SHARDS
    assert len(nodes.shards()) == SHARDS


@pytest.mark.parametrize("path", PATHS)
def test_sharded_and_plain_tensors_on_every_path(durable, c, rng, path):
    table, plain = rng.standard_normal((150_000, 16), np.float32), np.arange(100_000)
    with connect(durable.server, path) as client:
        sharded, whole = client.put("sharded", table, sharded=True), client.put("whole", plain)
        for _ in range(3):
            ids = rng.integers(0, len(plain), 5)
            assert_same(client.run(ts.gather(sharded, ids)), table[ids])
            assert_same(client.run(ts.gather(whole, ids)), ids)
            for small, expected in (
                (whole[:3], plain[:3]),
                (abs(whole), plain),
                (sharded[:9000], table[:9000]),
            ):
                for array, wanted in zip(
                    client.run(sharded, small, sharded > 0), (table, expected, table > 0), strict=True
                ):
                    assert_same(array, wanted)
                assert_same(client.run(small), expected)


def test_a_sharded_table(c):
    run_models(c, 1, 20, writers=2, sharded=True)
    table = c.create_table(
        "t", {"id": np.arange(4200), "vec": np.arange(4200.0)[:, None]}, key="id", sharded=True
    )
    assert table.delete(where="id < 1500 or id == 4198") == 1501
    assert table.search([1], 3, metric="dot", exclude=[4197])["id"].tolist() == [4199, 4196, 4195]


def test_conformance_cases(c):
    for program, expected in CASES.values():
        check_case(c, program, expected)


def test_each_op(c, rng):
    ran = collections.Counter()
    for dtype in ("float32", "bfloat16", "float64", "float16", "int16", "bool"):
        ran += check_each_op(c, rng, dtype, "float" in dtype, ROWS)
    assert set(ran) >= set(ALWAYS_SHARDED_OPS)


def test_programs(c, rng):
    ran = [check_program(c, rng, dtype, arithmetic, ROWS) for dtype in DTYPES for arithmetic in (False, True)]
    assert sum(ran) >= len(ran) // 2


def test_a_table_twice_the_size_of_any_budget(c, durable, rng, tmp_path):
    x = moderate(rng, "f4", (4096, 128))[rng.integers(4096, size=2 * MEMORY // 512)]
    query, at, added = (
        moderate(rng, "f4", 128),
        rng.integers(len(x), size=500),
        moderate(rng, "f4", (3000, 128)),
    )
    assert x.nbytes >= 2 * max(device.memory_limit for device in c.info().devices)
    table, peak = c["table"], durable.server.peak_resident_bytes()
    np.save(file := tmp_path / "table.npy", x)
    subprocess.run([*COMMAND, "put", "--sharded", file, "--server", c.address], check=True)
    c.put("table", ts.scatter(table, at, query, reduce="add"))
    c.put("table", ts.concat([table, added]))
    np.add.at(x, at, query)
    x = np.concatenate([x, added])
    for got, want in zip(
        c.run(ts.topk(ts.score(table, query), 700)), reference.topk(x @ query, 700), strict=True
    ):
        assert_same(got, want)
    assert np.array_equal(c.get("table"), x)
    assert durable.server.peak_resident_bytes() - peak < MEMORY


def test_the_bytes_of_a_search_depend_on_k_and_not_on_the_table(c, rng):
    def loopback_bytes():
        (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
        return int(line.split()[1])

    def search_bytes(rows, k):
        """The network traffic of one search. The minimum of several leaves out Ray's background traffic."""
        table, sizes = c.put("table", ts.full((rows, 16), 1, "float32"), sharded=True), []
        for _ in range(15):
            before = loopback_bytes()
            c.run(ts.topk(ts.score(table, np.ones(16, "f4")), k))
            sizes.append(loopback_bytes() - before)
        return min(sizes)

    small, large, more = search_bytes(6000, 10), search_bytes(1_000_000, 10), search_bytes(1_000_000, 2010)
    assert large < 1.5 * small < 100_000
    candidates = 2000 * (4 + 8) * (SHARDS + 1)  # From each shard, and then to the client.
    assert 0.8 * candidates < more - large < 1.5 * candidates


@contextlib.contextmanager
def writing(ledger, c):
    """Run the ledger's steps in a thread, from before the block until it ends. Some may be UNAVAILABLE."""
    stop, first = threading.Event(), ledger.acknowledged

    def write():
        while not stop.is_set():
            with contextlib.suppress(ts.Unavailable):
                ledger.step(c)

    with ThreadPoolExecutor(1) as threads:
        writer = threads.submit(write)
        try:
            wait_until(lambda: ledger.acknowledged >= first + 3 or writer.done())
            yield
        finally:
            stop.set()
        writer.result()


def wait_for_progress(ledger):
    start = ledger.acknowledged
    wait_until(lambda: ledger.acknowledged >= start + 3, 150)


def test_shards_are_killed_during_writes(c, nodes):
    ledger = Ledger(c, 1024)
    with writing(ledger, c):
        for shard in nodes.shards()[:2]:
            shard.kill()
            wait_for_progress(ledger)
    ledger.check(c)


def test_a_frozen_shard_is_unavailable_within_the_deadline(c, nodes):
    table = c.put("table", np.arange(SHARDS * 1024), sharded=True)
    frozen, answered = nodes.shards()[0], 0
    frozen.suspend()
    try:
        for row in range(0, SHARDS * 1024, 1024):
            with contextlib.suppress(ts.Unavailable):
                answered += c.run(table[row], timeout=8) == row
    finally:
        frozen.resume()
    assert answered == SHARDS - 1


def test_a_node_is_killed_during_writes(c, nodes):
    ledger = Ledger(c, 1024)
    with writing(ledger, c):
        nodes.kill_worker(max(nodes.workers, key=lambda node: len(nodes.shards(node))))
        assert c.get("steps", timeout=60) >= 3  # The gateway's own tensors go on.
        wait_for_progress(ledger)
    ledger.check(c)


def test_the_gateway_is_killed_during_writes(c, durable):
    ledger = Ledger(c, 1024)
    with writing(ledger, c):
        durable.kill()
    durable.restart()
    steps = ledger.check(durable.server.client)
    ledger.step(durable.server.client)
    assert ledger.check(durable.server.client) == steps + 1


def test_a_second_gateway_is_refused(c, nodes, durable):
    flags = ["--listen", "127.0.0.1:0", "--ray", nodes.address, "--shards", SHARDS, *durable.flags]
    second = subprocess.run(
        [*COMMAND, "serve", *map(str, flags)], capture_output=True, text=True, timeout=120
    )
    assert second.returncode == 1
    assert "another server is using" in second.stderr


def test_a_gateway_without_rays_token_says_so(nodes, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path))
    flags = ["--listen", "127.0.0.1:0", "--device", "cpu", "--ray", nodes.address, "--shards", "1"]
    done = subprocess.run([*COMMAND, "serve", *flags], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "set RAY_AUTH_TOKEN" in done.stderr.splitlines()[-1]


def test_without_a_data_folder_a_killed_shard_is_data_loss(nodes):
    others = set(nodes.shards())
    with nodes.gateway(1, "--device", "cpu") as server:
        table = server.client.put("table", np.arange(10), sharded=True)
        (shard,) = set(nodes.shards()) - others
        shard.kill()
        wait_until(lambda: set(nodes.shards()) - others - {shard}, 120)
        wait_for_shards(server.client)
        with pytest.raises(ts.DataLoss, match="'table'"):
            server.client.run(ts.nonzero(table))
        server.process.terminate()
        assert server.process.wait(60) == 0
    wait_until(lambda: set(nodes.shards()) <= others)


def test_the_default_budgets_of_the_shards_that_a_node_can_hold_fit_it(nodes):
    nodes.add_worker()  # In place of the one that was killed.
    with nodes.gateway(2, "--device", "cpu") as server:
        own, *shards = (device.memory_limit for device in server.client.info().devices)
    assert shards == [own // 2] * 2


def test_a_shard_whose_constructor_raises_is_reported_and_started_again(nodes, tmp_path):
    script = """if True:
        import asyncio, os, sys
        import tensorsift as ts
        from tensorsift_server.cluster import ray_transport
        from tensorsift_server.cluster.protocol import ShardSettings

        address, obstacle = sys.argv[1:]

        def set_up():
            if os.path.exists(obstacle):
                raise OSError("the driver is not loaded yet")
            return 1 << 26

        async def attach(actor):
            for session in range(1, 5):
                try:
                    return print(await actor.send(session, "attach", {}))
                except ts.Unavailable as error:
                    print(error)
                if session == 2:
                    os.remove(obstacle)

        settings = ShardSettings("", 0, None, None)
        with ray_transport.start_shards(address, [settings], False, set_up) as (actor,):
            asyncio.run(attach(actor))
    """
    (obstacle := tmp_path / "obstacle").touch()
    first, second, *_, last = subprocess.check_output(
        [sys.executable, "-c", script, nodes.address, obstacle], text=True, timeout=200
    ).splitlines()
    assert first == second == "it failed to start: OSError: the driver is not loaded yet"
    assert last.startswith("cpu of ")


def test_a_shard_uses_the_gpu_that_ray_gives_it(nodes, monkeypatch, tmp_path, rng):
    """The PTX runner stands in for the driver, on a new node alone."""
    with monkeypatch.context() as patch:
        for name, value in emulated_environment(1, tmp_path).items():
            patch.setenv(name, value)
        nodes.add_worker(gpus=1)
    x, query = moderate(rng, "f4", (1500, 8)), moderate(rng, "f4", 8)
    with nodes.gateway(1) as server:
        c = server.client
        table = c.put("table", x[:1000], sharded=True)
        c.put("table", ts.concat([table, x[1000:]]))
        shard = c.info().devices[-1]
        assert shard.description.startswith("cuda:0: Emulated")
        assert shard.memory_used >= x.nbytes
        for got, want in zip(
            c.run(ts.topk(ts.score(table, query), 9)), reference.topk(x @ query, 9), strict=True
        ):
            assert_same(got, want)
        assert_same(c.get("table"), x)
