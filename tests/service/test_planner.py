"""What the planner decides, seen through `explain` and through the memory that a call needs."""

import numpy as np
import pytest

import tensorsift as ts
from tensorsift.v1 import service_pb2
from tests.support.arrays import DTYPES, assert_same
from tests.support.in_process import InProcess
from tests.support.programs import Builder, PatchBuilder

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
    temporary = ts.cumsum(stored)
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


def test_explain_says_when_a_patch_is_copied(c):
    t, rows = c.put("t", np.zeros((1000, 64), "f4")), np.ones((900, 64), "f4")
    few = ts.scatter(t, [0, 7], 1)

    def fate(value, *outputs):
        return str(c.explain(*outputs, store={"t": value})).splitlines()[-2].partition("], ")[2]

    assert fate(few) == fate(few[:-1]) == fate(t[:10], few[3]) == "patched in place"
    assert fate(t[1:]) == "stored"
    assert fate(ts.scatter(t, np.arange(900), rows)) == "copied by node 0 (scatter)"
    assert fate(ts.scatter(ts.concat([t, t], 1), [0], 1)) == "copied by node 0 (concat)"
    assert fate(ts.concat([t, rows[:400]])) == "patched in a copy, since its buffer is full"
    unsure = ts.scatter(t, ts.nonzero(t[:, 0])[0], 1)
    assert fate(unsure) == "patched in place, unless node 3 (scatter) copies it"
    assert "copies the patched x" in line(c, "abs", abs(few), store={"t": few})
    assert "copies the patched x" in line(c, "gather", ts.gather(few, np.arange(900) ** 2 % 999))
    assert "copies" not in str(c.explain(ts.gather(few, [5, 0, 7]), few[:3], store={"t": few}))


def chain(value, steps):
    for step in range(steps):
        value = ts.concat([ts.scatter(value, [step, 5], 1, reduce="add"), np.ones((8, 256), "f4")])
    return value


@pytest.mark.parametrize(
    "update",
    [
        lambda t: ts.scatter(t, np.arange(0, 60_000, 30), 1, reduce="add"),
        lambda t: ts.scatter(t, np.arange(1000), np.ones((1000, 256), "f4")),
        lambda t: ts.scatter_elements(t, np.zeros((20_000, 1), int), 1, axis=1),
        lambda t: ts.concat([t, ts.full((5000, 256), 1, "float32")]),
        lambda t: chain(t, 100),
        lambda t: ts.scatter(t, [5], 1),
        lambda t: t[:-1],
    ],
)
def test_the_memory_bound_of_an_update_is_near_the_truth(update):
    server = InProcess()
    new = update(server.put("t", ts.full((1 << 16, 256), 1, "float32")))
    peak, bound = server.peak_and_bound([ts.gather(new, [5, -1, 3])], {"t": new})
    assert peak <= bound <= 3 * peak + MIB


def test_a_chain_of_patches_moves_each_row_a_few_times(monkeypatch):
    server, moved = InProcess(), []
    backend, table = server.pool.host.backend, server.put("t", ts.full((1 << 16, 256), 1, "float32"))
    put_rows = backend.put_rows
    monkeypatch.setattr(
        backend, "put_rows", lambda *given: moved.append(given[-1].shape[0]) or put_rows(*given)
    )
    server.put("t", chain(table, 500))
    assert 500 * 10 < sum(moved) < 500 * 10 * 20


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


@pytest.mark.parametrize("dtype", DTYPES[1::3], ids=str)
@pytest.mark.parametrize("kind", [Builder, PatchBuilder], ids=["any ops", "patches"])
def test_the_memory_bound_holds_for_random_programs(rng, kind, dtype):
    server = InProcess()
    for _ in range(25):
        outputs, writes = kind(rng, server, dtype).program(12)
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
    added = ts.concat([ts.scatter(t, np.arange(0, 9000, 7), 1, reduce="add"), t[:99]])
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
        ([ts.gather_nd(ts.transpose(t), at[:9000, :2]), ts.gather(t[:, 1:], at[:9], fill=0)], {}),
        ([added[::2, :40], ts.gather(added, at[:9]), ts.embedding_bag(added, at[0], [0])], {"t": added}),
        ([abs(added)[0], ts.transpose(added)[:30]], {"t": added[:-9]}),
        ([], {"t": ts.scatter(t, ts.nonzero(t[:, 0] > 0.9)[0], 1)}),
        ([], {"t": ts.scatter_elements(added, at[:, :1], 1, 1)[:1000]}),
    ]:
        peak, bound = server.peak_and_bound(outputs, store)
        assert 0 < peak <= bound
