"""A check of strict serialisability, while sixteen clients race on every path, lose replies and cancel calls.

Each account has a table, and a log to which every write appends its own number. The final logs thus give
the order of each account's writes, and each read names the last write that it saw. Those facts and real time
make a dependency graph. It must have no cycle, and a sequential model run in its order must match each reply.

Two accounts also have a large table of vectors, which their writes patch, lengthen and shorten. Slow
downloads and long searches read those while others commit, and must equal the version that their log names.
"""

import contextlib
import graphlib
import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest

import tensorsift as ts
from tensorsift._replies import inline_array
from tensorsift._shared.status import from_rpc
from tensorsift.v1 import service_pb2
from tests.service.faults.states import request_of
from tests.support.arrays import assert_same
from tests.support.metrics import scrape, total
from tests.support.paths import PATHS, RawPipeline, connect

CLIENTS, ACCOUNTS, SHAPE = 16, 6, (48, 16)
#: The accounts with vectors, and their shape. All rows are zero at first, and writes touch only `WRITTEN`.
LARGE, VECTORS = range(2), (150_000, 32)
WRITTEN = np.arange(7, VECTORS[0] - 100, 1500)
QUERIES, K = np.random.default_rng(0).integers(-9, 10, (300, VECTORS[1])).astype("f4"), 5


@dataclass
class Call:
    """One call of the history.

    A write adds `rows` of the `source` account, and its own number, to each of the `targets`. A read records
    its results in `seen`.
    """

    number: int
    began: float
    ended: float = math.inf
    source: int = 0
    targets: tuple = ()
    rows: tuple = ()
    #: The version of the first target that the call's etag required, as the number of its last write.
    guard: int | None = None
    #: "committed", "conflict", or "unknown" if the client gave up.
    outcome: str = "unknown"
    #: By account: the number of its last write, and its table.
    seen: dict = field(default_factory=dict)
    #: What it read of that one account's vectors: "download" or "search", and the arrays.
    vectors: tuple = ()


def vector_update(number):
    """The rows that a write sets, their values, the length that it cuts to, and the rows that it adds."""
    rng = np.random.default_rng(number)
    rows = rng.integers(-9, 10, (12, VECTORS[1])).astype("f4")
    return rng.choice(WRITTEN, 4, replace=False), rows[:4], VECTORS[0] - int(rng.integers(8)), rows[4:]


def nonzero_rows(vectors):
    """A short form of the vectors: their length, the numbers of the rows that are not zero, and those."""
    (at,) = vectors.any(axis=1).nonzero()
    return np.array(len(vectors)), at, vectors[at]


class Caller:
    """One client, all of whose calls take one path. A pipeline is reopened when the server recycles it."""

    def __init__(self, server, path):
        self.server, self.path, self.client = server, path, connect(server, path)
        self._stream = None

    def start(self, request):
        """Functions that await the call's response, and that cancel it."""
        if self.path == "unary":
            future = self.server.stub.Run.future(request)
            return lambda: _unary_result(future), future.cancel
        if not self._stream or self._stream.is_draining:
            self._close_stream()
            self._stream = RawPipeline(self.server, self.path)
        stream, tag = self._stream, self._stream.start(request)
        return lambda: stream.result(tag), lambda: stream.cancel(tag)

    def run(self, request):
        return self.start(request)[0]()

    def close(self):
        self.client.close()
        self._close_stream()

    def _close_stream(self):
        if self._stream:
            self._stream.close()


def _unary_result(future):
    if failure := future.exception():
        raise from_rpc(failure)
    return future.result()


def download(caller, call, account):
    c, server = caller.client, caller.server
    if caller.path == "local":  # Into shared memory.
        last, table, vectors = c.run(
            c[f"log/{account}"][-1, 0], c[f"table/{account}"], c[f"vectors/{account}"]
        )
        call.seen, call.vectors = {account: (int(last), table)}, ("download", nonzero_rows(vectors))
        call.ended = time.monotonic()
        return
    header = request_of(c[f"log/{account}"][-1, 0], c[f"table/{account}"], c[f"vectors/{account}"])
    replies, data = server.stub.RunStream(iter([service_pb2.RunStreamRequest(header=header)])), [[], [], []]
    outputs = next(replies).header.outputs
    for reply in replies:
        data[reply.chunk.tensor].append(reply.chunk.data)
        time.sleep(0.01)
    last, table, vectors = (
        np.frombuffer(b"".join(parts), dtype).reshape(output.shape)
        for parts, dtype, output in zip(data, ("i8", "i8", "f4"), outputs, strict=True)
    )
    call.seen, call.vectors = {account: (int(last), table)}, ("download", nonzero_rows(vectors))
    call.ended = time.monotonic()


def search(caller, call, account):
    c = caller.client
    best, at = ts.topk(ts.score(c[f"vectors/{account}"], QUERIES), K)
    *found, last, table = c.run(
        best, at, c[f"vectors/{account}"][at], c[f"log/{account}"][-1, 0], c[f"table/{account}"]
    )
    call.seen, call.vectors, call.ended = {account: (int(last), table)}, ("search", found), time.monotonic()


def expected_search(vectors):
    """Of the rows that no write touches, which are all zero, only the first K can win."""
    rows = np.unique(np.r_[:K, WRITTEN, VECTORS[0] - 8 : len(vectors)])
    scores = QUERIES @ vectors[rows].T
    order = np.argsort(-scores, kind="stable")[:, :K]
    return np.take_along_axis(scores, order, 1), rows[order], vectors[rows[order]]


def read(caller, call, accounts):
    c = caller.client
    outputs = [value for account in accounts for value in (c[f"log/{account}"][-1, 0], c[f"table/{account}"])]
    reply = caller.run(request_of(*outputs))
    arrays = [inline_array(tensor) for tensor in reply.outputs]
    call.seen = {account: (int(arrays[2 * at]), arrays[2 * at + 1]) for at, account in enumerate(accounts)}
    call.ended = time.monotonic()
    return reply.etags


def write(caller, call, etags, rng):
    c, rows, store = caller.client, np.array(call.rows), {}
    entry = ts.reshape(ts.concat([[call.number], c[f"log/{call.source}"][-1, :1]]), (1, 2))
    for target in call.targets:
        table = ts.scatter(
            c[f"table/{target}"], rows, ts.gather(c[f"table/{call.source}"], rows), reduce="add"
        )
        store[f"table/{target}"] = ts.scatter(
            table, rows, np.full((len(rows), SHAPE[1]), call.number), reduce="add"
        )
        store[f"log/{target}"] = ts.concat([c[f"log/{target}"], entry])
        if target in LARGE:
            at, values, length, added = vector_update(call.number)
            store[f"vectors/{target}"] = ts.concat(
                [ts.scatter(c[f"vectors/{target}"], at, values)[:length], added]
            )
    request, draw = request_of(store=store, etags=etags), rng.random()
    if draw < 0.4:
        _, cancel = caller.start(request)
        time.sleep(rng.exponential(0.01))
        if draw < 0.25:  # Otherwise the call runs on, and its reply is ignored as if lost.
            cancel()
        if draw < 0.1:
            return
    try:
        caller.run(request)
        call.outcome = "committed"
    except ts.Conflict:
        call.outcome = "conflict"
    call.ended = time.monotonic()


def run_client(server, seed, numbers, count):
    with contextlib.closing(Caller(server, PATHS[seed % len(PATHS)])) as caller:
        return make_calls(caller, seed, numbers, count)


def make_calls(caller, seed, numbers, count):
    rng, calls = np.random.default_rng(seed), []
    for _ in range(count):
        accounts, kind, etags, guard = rng.permutation(ACCOUNTS).tolist(), rng.random(), {}, None
        if rng.random() < 0.15:
            calls.append(Call(next(numbers), time.monotonic()))
            (download if rng.random() < 0.5 else search)(caller, calls[-1], accounts[0] % len(LARGE))
        if kind < 0.5:
            calls.append(Call(next(numbers), time.monotonic()))
            name = f"log/{accounts[0]}"
            etags, guard = (
                {name: read(caller, calls[-1], accounts[: rng.integers(1, 4)])[name]},
                calls[-1].seen[accounts[0]][0],
            )
        if kind > 0.3:
            targets, rows = (
                tuple(accounts[: rng.integers(1, 3)]),
                tuple(rng.choice(SHAPE[0], 3, replace=False)),
            )
            source = int(rng.integers(ACCOUNTS))
            calls.append(Call(next(numbers), time.monotonic(), math.inf, source, targets, rows, guard))
            write(caller, calls[-1], etags, rng)
    return calls


def order_of(calls, logs):
    """The calls in a serial order that fits what they saw. Raises `CycleError` if there is none."""
    graph = graphlib.TopologicalSorter()
    following = [dict(itertools.pairwise(log[:, 0].tolist())) for log in logs]
    source_version = {number: version for log in logs for number, version in log.tolist()}
    for account, log in enumerate(logs):
        assert len(set(log[:, 0].tolist())) == len(log), "a write was applied twice"
        for earlier, later in following[account].items():
            graph.add(later, earlier)

    def reads(call, account, version):
        graph.add(call.number, version)
        if (later := following[account].get(version, call.number)) != call.number:
            graph.add(later, call.number)

    for call in calls:
        for account, (version, _) in call.seen.items():
            reads(call, account, version)
        if call.number in source_version:
            reads(call, call.source, source_version[call.number])
        if call.outcome == "conflict":
            assert call.guard in following[call.targets[0]], "a current etag was called stale"
            graph.add(call.number, following[call.targets[0]][call.guard])
        graph.add(call.number, ("time", call.began))
        graph.add(("time", call.ended), call.number)
    for earlier, later in itertools.pairwise(
        sorted({moment for call in calls for moment in (call.began, call.ended)})
    ):
        graph.add(("time", later), ("time", earlier))
    by_number = {call.number: call for call in calls}
    return [by_number[node] for node in graph.static_order() if node in by_number]


def check(calls, logs, final_tables):
    tables, model_logs = np.ones((ACCOUNTS, *SHAPE), np.int64), [[[0, 0]] for _ in logs]
    vectors, lengths = np.zeros((len(LARGE), VECTORS[0] + 8, VECTORS[1]), "f4"), [VECTORS[0]] * len(LARGE)
    committed = {number for log in logs for number in log[:, 0].tolist()}
    for call in order_of(calls, logs):
        for account, (version, table) in call.seen.items():
            assert version == model_logs[account][-1][0], call
            assert np.array_equal(table, tables[account]), call
            if call.vectors:
                expect = nonzero_rows if call.vectors[0] == "download" else expected_search
                for got, want in zip(
                    call.vectors[1], expect(vectors[account, : lengths[account]]), strict=True
                ):
                    assert_same(got + 0, want + 0)  # Adding zero makes both zeros positive.
        assert call.outcome == "unknown" or (call.number in committed) == (call.outcome == "committed"), call
        if call.number in committed:
            assert call.guard in (None, model_logs[call.targets[0]][-1][0]), call
            added, version = (
                tables[call.source, list(call.rows)] + call.number,
                model_logs[call.source][-1][0],
            )
            for target in call.targets:
                tables[target, list(call.rows)] += added
                model_logs[target].append([call.number, version])
                if target in LARGE:
                    at, values, length, more = vector_update(call.number)
                    vectors[target, at], vectors[target, length : length + len(more)] = values, more
                    lengths[target] = length + len(more)
    assert model_logs == [log.tolist() for log in logs]
    assert np.array_equal(tables, final_tables)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("durable", [True, False], ids=["on-disk", "in-memory"])
def test_one_order_explains_every_call(start, tmp_path, full, durable):
    folder, numbers = tmp_path / "data" if durable else None, itertools.count(1)
    server = start(folder, "--metrics-listen", "127.0.0.1:0")
    server.client.run(store={f"vectors/{account}": ts.full(VECTORS, 0, "float32") for account in LARGE})
    for account in range(ACCOUNTS):
        server.client.run(store={f"log/{account}": [[0, 0]], f"table/{account}": np.ones(SHAPE, np.int64)})
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [
            threads.submit(run_client, server, seed, numbers, 300 if full else 20) for seed in range(CLIENTS)
        ]
        calls = [call for client in clients for call in client.result()]
    for counter in (
        "commit.before_images",
        "job.paused",
        "scan.rescored_rows",
        "plan.compiled",
        "reply.shared_output",
    ):
        assert total(scrape(server), "tensorsift_optimisations_total", name=counter), counter
    if durable:
        server.close()
        server = start(folder)
    c = server.client
    logs, tables = c.run(
        *([c[f"{kind}/{account}"] for account in range(ACCOUNTS)] for kind in ("log", "table"))
    )
    check(calls, logs, tables)
    outcomes = [call.outcome for call in calls if call.targets]
    counts = {outcome: outcomes.count(outcome) for outcome in ("committed", "conflict", "unknown")}
    assert all(counts.values()), counts
    print(f"{len(calls)} calls, of which writes: {counts}")

    # Show that the check can fail: an early long read does not fit a late one's vectors.
    for kind in "download", "search":
        first, *_, last = (
            call for call in order_of(calls, logs) if 0 in call.seen and call.vectors[:1] == (kind,)
        )
        kept, first.vectors = first.vectors, last.vectors
        with pytest.raises(AssertionError):
            check(calls, logs, tables)
        first.vectors = kept

    # And the first read, if moved after every write, is stale.
    stale = min((call for call in calls if call.seen), key=lambda call: call.ended)
    stale.began, stale.ended = time.monotonic(), time.monotonic() + 1
    with pytest.raises(graphlib.CycleError):
        check(calls, logs, tables)
