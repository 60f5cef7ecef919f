"""Searches, updates and backups share a table on a real server, with no waiting and no copy of it."""

import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsift as ts
from tensorsift.v1 import service_pb2 as pb
from tests.service.faults.states import request_of
from tests.support.arrays import assert_same
from tests.support.metrics import scrape, total
from tests.support.servers import COMMAND, Server, error_of, wait_until

MIB = 1 << 20
T = ts.Value("t")


def start(*flags, **options):
    return Server("--device", "cpu", "--metrics-listen", "127.0.0.1:0", *flags, **options)


def command(server, *arguments):
    done = subprocess.run([*COMMAND, *arguments, "--server", server.address], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def download(server, name):
    """A download that has begun, and that the caller has yet to read."""
    replies = server.stub.RunStream(iter([pb.RunStreamRequest(header={"outputs": [{"stored": name}]})]))
    next(replies)
    return replies


@contextlib.contextmanager
def running(server, *outputs):
    """Run a call that would take minutes, until the block ends. It must not finish sooner."""
    before = total(scrape(server), "tensorsift_device_calls")
    call = server.stub.Run.future(request_of(*outputs))
    try:
        wait_until(lambda: call.done() or total(scrape(server), "tensorsift_device_calls") > before)
        yield call
        assert not call.done(), call.exception()
    finally:
        call.cancel()
    # Otherwise the next call's count would start from this one.
    wait_until(lambda: total(scrape(server), "tensorsift_device_calls") <= before)


def test_a_table_of_four_fifths_of_the_budget_is_never_copied(tmp_path):
    flags, length, row = ("--memory", "160MiB"), 128 * 1024, np.arange(256, dtype="f4")
    with start(*flags, "--data-dir", tmp_path / "data") as server:
        c, expected = server.client, np.ones((length, 256), "f4")
        c.run(store={"t": ts.full(expected.shape, 1, "float32"), "count": [0]})
        added, expected[[5, 900]] = ts.scatter(T, [5, 900], row, reduce="add"), row + 1
        for got, want in zip(
            c.run(added[[900, 7, 5]], added[4:6, ::2], added.T[3], added, store={"t": added}),
            [expected[[900, 7, 5]], expected[4:6, ::2], expected.T[3], expected],
            strict=True,
        ):
            assert_same(got, want)
        longer = ts.concat([T, ts.full((3000, 256), row, "float32")])
        assert_same(c.run(longer[-3001:-2999], store={"t": longer}), np.stack([expected[-1], row]))
        assert c.put("t", T[: ts.gather([length - 1], 0)]).shape == (length - 1, 256)
        assert c.put("t", ts.scatter(T, ts.nonzero([0, 0])[0], 9)).shape == (length - 1, 256)
        assert_same(c.get("t"), expected[:-1])

        done = threading.Event()

        def write(seed):
            """Each commit adds 1 to a row and to the count."""
            rng = np.random.default_rng(seed)
            with ts.connect(server.address) as own:
                while not done.is_set():
                    counted = ts.scatter(own["count"], [0], 1, reduce="add")
                    own.run(
                        store={
                            "t": ts.scatter(T, [rng.integers(length - 1)], 1, reduce="add"),
                            "count": counted,
                        }
                    )

        with ThreadPoolExecutor(2) as threads:
            writers = [threads.submit(write, seed) for seed in range(2)]
            try:
                command(server, "get", "--all", "-o", tmp_path / "backup.safetensors")
            finally:
                done.set()
        assert [writer.exception() for writer in writers] == [None, None]
        metrics = scrape(server)
        assert total(metrics, "tensorsift_optimisations_total", name="commit.before_images")
        assert not total(metrics, "tensorsift_errors_total", reason="MEMORY_FULL")
    with start(*flags) as server:
        command(server, "put", tmp_path / "backup.safetensors")
        table, count = server.client.run(T, ts.Value("count"))
        assert 0 < count[0] == (table - expected[:-1])[:, 0].sum()


def test_writers_give_way_when_images_fill_the_budget():
    with start("--memory", "64MiB") as server:
        c, rows = server.client, np.full((512, 1024), 2, "u1")
        c.put("t", ts.full((48 * 1024, 1024), 1, "uint8"))
        replies, firsts = download(server, "t"), iter(range(47 * 1024, 0, -512))

        def write(first):
            server.stub.Run(request_of(store={"t": ts.scatter(T, np.arange(512) + first, rows)}))

        for _ in range(60):  # The same rows again take no more room.
            write(47 * 1024)
        refusal = error_of(lambda: list(map(write, firsts)))
        assert (type(refusal), refusal.reason) == (ts.ResourceExhausted, "MEMORY_FULL")
        assert refusal.retry_after
        assert "overwritten rows" in refusal.message
        assert 6 * MIB < total(scrape(server), "tensorsift_memory_bytes", use="images") < 16 * MIB
        # The download has stalled, and these retries outlast what would end it for any other want of memory.
        with pytest.raises((ts.ResourceExhausted, ts.DeadlineExceeded)):
            c.put("t", ts.scatter(T, np.arange(512), rows), timeout=3.5)
        assert c.run(T[[47 * 1024, 0, 9], 0]).tolist() == [2, 1, 1]
        assert server.used_bytes() <= 64 * MIB
        assert sum(reply.chunk.data.count(1) for reply in replies) == 48 * MIB
        c.put("t", ts.scatter(T, np.arange(512), rows))
        wait_until(lambda: server.used_bytes() < 49 * MIB)


@pytest.fixture(scope="module")
def shared():
    with start("--memory", "2GiB") as server:
        wait_until(server.is_serving, 600)
        server.client.run(
            store={"t": ts.full((400_000, 64), 1, "float32"), "u": ts.full((99_000, 64), 1, "float32")}
        )
        yield server
        server.check_log()


def batch_search():
    return ts.topk(ts.score(T, ts.full((200_000, 64), 1, "float32")), 1)[1][0]


def test_updates_reads_and_small_searches_pass_batch_searches(shared):
    c = shared.client
    with contextlib.ExitStack() as batches:
        for _ in range(9):  # More than any machine has workers.
            batches.enter_context(running(shared, batch_search()))
        for value in 2, 3:
            c.put("t", ts.concat([ts.scatter(T, [7], value), np.ones((9000, 64), "f4")]), timeout=20)
            assert c.run(T[7, 0], timeout=20) == value
            assert c.run(ts.topk(ts.score(T, np.ones(64, "f4")), 1)[1], timeout=20) == [7]
            assert c.run(ts.topk(ts.score(c["u"], np.ones(64, "f4")), 1)[1], timeout=20) == [0]


def test_reads_pass_an_update_that_waits_for_a_call_that_cannot_overlay(shared):
    c = shared.client
    old = c.run(T[9, 0])
    with running(shared, batch_search(), abs(T)[0]):
        update = shared.stub.Run.future(request_of(store={"t": ts.scatter(T, [9], 0)}))
        wait_until(
            lambda: (
                c.run(T[9, 0]) == old
                and total(scrape(shared), "tensorsift_optimisations_total", name="latch.passed_commit")
            )
        )
        assert c.run(ts.topk(ts.score(T, np.ones(64, "f4")), 1)[0], timeout=20) >= 64
        assert c.run(abs(T)[9, 0], timeout=20) == old
        assert not update.done()
    update.result(20)
    assert c.run(T[9, 0]) == 0


def test_calls_that_wait_for_a_compile_hold_no_worker(tmp_path):
    with start(env={"TENSORSIFT_CACHE_DIR": str(tmp_path)}) as server:
        server.client.run(store={"t": np.ones((5000, 64), "f4"), "small": np.arange(4)})
        with (
            running(server, ts.topk(T, 3, axis=0)),
            running(server, ts.topk(ts.score(T, np.ones(64, "f4")), 5)),
        ):
            wait_until(lambda: total(scrape(server), "tensorsift_optimisations_total", name="job.idle") >= 2)
            assert server.client.get("small").tolist() == [0, 1, 2, 3]


def test_expired_tensors_give_their_memory_to_the_next_call():
    with start("--memory", "64MiB") as server:
        c = server.client
        c.run(store={str(number): ts.full(8000, 0, "uint8") for number in range(3000)}, ttl=0.3)
        wait_until(lambda: not c.list())
        c.put("large", ts.full(60 * MIB, 0, "uint8"))
