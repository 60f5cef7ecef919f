"""What the planner decides, seen through `explain` and through the memory that a call needs."""

import asyncio

import numpy as np
import pytest

import tensorsift as ts
from tensorsift._calls import _program
from tensorsift.v1 import service_pb2
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.execute.executor import LocalExecutor
from tensorsift_server.execute.reply import IN_PROCESS
from tensorsift_server.execute.request import Request
from tensorsift_server.rpc.codec import decode
from tensorsift_server.store.journal import MemoryJournal
from tensorsift_server.store.store import Store
from tensorsift_server.telemetry.trace import TRACE
from tests.support.arrays import DTYPES, assert_same
from tests.support.programs import Builder

MIB = 1 << 20
X = np.arange(12.0).reshape(3, 4)
MASK = X % 2 == 0


def line(c, op, *outputs, **options):
    return next(text for text in str(c.explain(*outputs, **options)).splitlines() if f"({op}):" in text)


def test_explain_gives_types_and_runs_nothing(c):
    table = c.put("t", X)
    values, at = ts.cond_take(table, MASK, index_dtype="int32")
    plan = c.explain(
        values, at, ts.gather(table, [99]), ts.topk(table, np.array(2))[0], store={"new": at}, delete=["t"]
    )
    assert plan.outputs == [("f8", (None,)), ("i4", (None,)), ("f8", (1, 4)), ("f8", (3, 2))]
    assert plan.device == table.device
    assert [handle.etag for handle in c.list()] == [table.etag]
    with pytest.raises(ts.InvalidArgument, match="k is 5"):
        c.explain(ts.topk(table, 5))


def test_explain_does_not_send_a_large_input(serve):
    plan = serve("--memory", "16MiB").client.explain(ts.nonzero(np.zeros((64, MIB), bool)))
    assert plan.outputs == [("i8", (2, None))]
    assert plan.memory_bytes > 64 * MIB


def test_an_unused_node_is_dropped(c, server):
    c.put("t", X)
    bad = {"gather": {"x": {"stored": "t"}, "indices": {"tensor": {"ints": [99]}}}}
    program = service_pb2.RunRequest(nodes=[{"op": bad, "outputs": ["y"]}])
    assert "dropped" in server.stub.Explain(service_pb2.ExplainRequest(run=program)).text
    assert not server.stub.Run(program).outputs


def test_where_overwrites_only_what_nothing_else_reads(c):
    stored, y = c.put("t", X), -X
    temporary = abs(stored)
    chosen = ts.where(MASK, temporary, y)
    assert "in place in x" in line(c, "where", chosen)
    assert "in place in y" in line(c, "where", chosen, temporary)
    assert "in place in y" in line(c, "where", chosen, temporary[::-1])
    assert "in place in y" in line(c, "where", ts.where(MASK, stored, y))
    assert "in place" not in line(c, "where", ts.where(MASK, stored[:], y[:1]))
    assert "in place" not in line(c, "where", ts.where(MASK, temporary, temporary[::-1]))


def test_fusion_needs_a_single_reader(c):
    table = c.put("t", X)
    scores, mask = ts.score(table, X), table > 3
    assert "fused" in line(c, "score", ts.topk(scores, 1))
    assert "fused" not in line(c, "score", ts.topk(scores, 1), scores)
    assert "fused" not in line(c, "score", ts.topk(scores, 1, axis=0))
    assert "fused" in line(c, "compare", ts.cond_take(table, mask))
    assert "fused" in line(c, "compare", ts.nonzero(mask))
    assert "fused" not in line(c, "compare", ts.nonzero(table > X))


def test_views_and_patches_are_named(c):
    table = c.put("t", X)
    assert "view" in line(c, "gather", ts.gather(table, [2, 0]))
    assert "view" not in line(c, "gather", ts.gather(table, [2, 0, 1]))
    assert "view" in line(c, "reshape", ts.reshape(table, -1))
    assert "view" not in line(c, "reshape", ts.reshape(ts.transpose(table), -1))
    assert "patch" in line(c, "scatter", store={"t": ts.scatter(table, [0], 1)})
    assert "patch" not in line(c, "scatter", store={"other": ts.scatter(table, [0], 1)})


def test_large_virtual_replies_are_never_made_dense(serve):
    c = serve("--memory", "64MiB").client
    x = np.arange(12 * MIB, dtype="i4").reshape(2, -1, 256)
    table = c.put("t", x)
    runs = np.concatenate([np.arange(15_000, 24_000), np.arange(100, 9000), np.arange(-70, 0)])
    for value, expected in [
        (ts.transpose(table), x.T),
        (table[:, ::-1, 1:], x[:, ::-1, 1:]),
        (ts.gather(table, np.arange(0, x.shape[1], 2), 1), x[:, ::2]),
        (ts.gather(table, runs, 1), x[:, runs]),
        (
            ts.gather_nd(table, np.stack([np.ones_like(runs), runs], 1).astype("i4")[:17_900]),
            x[1, runs[:17_900]],
        ),
        (ts.full((3000, 4000), 7, "int32"), np.full((3000, 4000), 7, "i4")),
    ]:
        assert "view" in str(c.explain(value))
        assert_same(c.run(value), expected)


@pytest.mark.parametrize("length", [40, 2000])
def test_regions_are_made_dense_for_kernels_and_for_storing(c, length):
    x = np.arange(5000 * 256, dtype="i4").reshape(-1, 256)
    runs = np.concatenate([np.arange(length) + 2900, np.arange(length)])
    value = ts.gather(c.put("t", x), runs)
    assert "2 regions" in str(c.explain(value))
    assert_same(c.run(abs(value), store={"kept": value}), x[runs])
    assert_same(c.get("kept"), x[runs])


def test_values_are_freed_after_their_last_use(serve):
    c = serve("--memory", "64MiB").client
    value = c.put("t", np.full(4 * MIB, -1, "i4"))
    for _ in range(20):
        value = abs(value)
    assert c.explain(value[0]).memory_bytes < 40 * MIB
    assert c.run(value[0]) == 1


def test_a_batch_of_searches_never_holds_its_scores(serve, rng):
    c = serve("--memory", f"{512 + 64}MiB").client
    rows = rng.integers(-9, 9, (1024, 128)).astype("f4")
    table = c.put("t", ts.reshape(ts.full((1024, 1024, 128), rows, "float32"), (-1, 128)))
    search = ts.topk(ts.score(table, rows[:256], metric="l2"), 10, largest=False)
    assert c.explain(search).memory_bytes < 64 * MIB
    assert_same(c.run(search)[1], np.arange(256)[:, None] + 1024 * np.arange(10))


class InProcess:
    """Enough of a client for `Builder`, on an executor whose allocator the test can see."""

    def __init__(self):
        self.pool = DevicePool(["cpu"], 1 << 30)
        self.allocator = self.pool.host.memory
        self.executor = LocalExecutor(self.pool, Store(MemoryJournal(), self.allocator))

    def call(self, outputs, store):
        program, fields = _program(outputs, store, (), None, None)
        request = service_pb2.RunRequest.FromString(program.request(fields))
        call, inputs = decode.call_of(
            Request(self.allocator, TRACE.get()), request, self.executor.engine.plans
        )
        assert not decode.add_inputs(call, inputs, self.allocator)
        call.reply = IN_PROCESS
        return call

    def put(self, name, array):
        asyncio.run(self.executor.run(self.call((), {name: array})))
        return ts.Value(name)

    def peak_and_bound(self, outputs, store):
        bound = asyncio.run(self.executor.explain(self.call(outputs, store), set())).memory_bytes
        self.allocator.peak = before = self.allocator.used
        asyncio.run(self.executor.run(self.call(outputs, store)))
        return self.allocator.peak - before, bound


@pytest.mark.parametrize("dtype", DTYPES[1::3], ids=str)
def test_the_memory_bound_holds_for_random_programs(rng, dtype):
    server = InProcess()
    for _ in range(25):
        outputs, writes = Builder(rng, server, dtype).program(12)
        peak, bound = server.peak_and_bound(
            [value.lazy for value in outputs], {name: value.lazy for name, value in writes.items()}
        )
        assert peak <= bound


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_memory_bound_holds_for_large_operands(rng, dtype):
    server = InProcess()
    server.put("t", rng.random(200_000).astype(dtype))
    t = server.put("t", ts.reshape(ts.full((10, 200_000), ts.Value("t"), dtype), (-1, 100)))
    flat, at = ts.reshape(t, -1), ts.topk(t, 50)[1]
    for outputs, store in [
        (ts.topk(flat, 1_000_000), {}),
        (ts.topk(flat, 10), {}),
        (ts.topk(ts.transpose(t), 5000, mask=t[:, 0] > 0.5), {}),
        (ts.topk(t, 3000, axis=0), {}),
        (ts.topk(ts.score(t, t[:64]), 5000), {}),
        (ts.cond_take(t, t > 0, index_dtype="int32"), {}),
        ([ts.nonzero(t[:, ::-1])], {}),
        (ts.where_grad(t > 0.5, t, (100,), (20_000, 1)), {}),
        ([ts.scatter_elements(t, at, 1, 1, reduce="add")], {}),
        ([ts.embedding_bag(t, ts.reshape(at, -1), [0, 9])], {}),
        ([], {"t": ts.scatter_elements(t, at[:, :2], 1, 1, reduce="add")}),
        ([], {"t": ts.scatter(t, at[:500], 1, reduce="add")}),
        ([], {"t": ts.concat([t, t[:9000]])}),
    ]:
        peak, bound = server.peak_and_bound(outputs, store)
        assert 0 < peak <= bound
