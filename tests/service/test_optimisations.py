"""Each of the server's optimisations is used where it should be, as its counter shows."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorsift as ts
import tensorsift_server
from tensorsift.v1 import service_pb2
from tests.support.arrays import assert_same
from tests.support.metrics import growth
from tests.support.paths import connect
from tests.support.servers import Server, wait_until

ROWS = np.random.default_rng(0).standard_normal((200_000, 32), np.float32)  # Larger than one message.
TABLE, SMALL = ts.Value("table"), ts.Value("small")
QUERY = ROWS[0]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = (
        "--device",
        "cpu",
        "--metrics-listen",
        "127.0.0.1:0",
        "--data-dir",
        tmp_path_factory.mktemp("data"),
    )
    with Server(*flags) as started:
        wait_until(started.is_serving, 600)  # Nothing runs inline until every kernel is compiled.
        started.client.run(store={"table": ROWS, "small": ROWS[:100]})
        started.client.run(ts.topk(ts.score(TABLE, QUERY), 1))
        wait_until(
            lambda: started.client.stat("table").derived
        )  # A later build would add to a count of jobs.
        yield started
        started.check_log()


def uses(server, counter, action):
    return growth(server, action)("tensorsift_optimisations_total", name=counter)


def run(*outputs, **options):
    return lambda server: server.client.run(*outputs, **options)


def run_twice(output):
    """With a request id, so that the second call is decoded in full."""
    return lambda server: [server.client.run(output, store={"twice": output}) for _ in range(2)]


def append(name, rows, added):
    def action(server):
        table = server.client.put(name, ROWS[:rows])
        for _ in range(2):
            server.client.put(name, ts.concat([table, ROWS[:added]]))

    return action


def repeat_a_request(server):
    for _ in range(2):
        server.client.run(ts.gather(SMALL, [7, 3, 4]))


def locally(output):
    def action(server):
        with connect(server, "local") as client:
            client.run(output)

    return action


def run_an_unused_node(server):
    server.stub.Run(
        service_pb2.RunRequest(nodes=[{"op": {"abs": {"x": {"stored": "small"}}}, "outputs": ["y"]}])
    )


def search_at_once(server):
    async def together():
        async with ts.aio.connect(server.address) as client:
            await asyncio.gather(*(client.run(ts.topk(ts.score(TABLE, row), 3)) for row in ROWS[:64]))

    asyncio.run(together())


def read_beside_searches(server):
    search = ts.topk(ts.score(TABLE, ROWS[:100]), 3)
    with ThreadPoolExecutor(4) as threads:
        searches = [threads.submit(server.client.run, search) for _ in range(12)]
        while not all(future.done() for future in searches):
            server.client.run(SMALL[0])


def update_beside(output):
    def action(server):
        with ThreadPoolExecutor(2) as threads:
            reads = [threads.submit(server.client.run, output) for _ in range(2)]
            while not all(future.done() for future in reads):
                server.client.put("table", ts.scatter(TABLE, [1], ROWS[1]))

    return action


def shorten(server):
    server.client.put("long", server.client.put("long", ROWS)[:50_000])


def write_at_once(server):
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda n: server.client.put(f"group/{n}", [n]), range(64)))


IDS = np.arange(50_000) * 7


def indexed(server, ids=IDS):
    keys = server.client.put("ids", ids)
    server.client.run(ts.index_of(keys, [7]))
    wait_until(lambda: server.client.stat("ids").derived)
    return keys


def change_a_key(server):
    server.client.put("ids", ts.scatter(indexed(server), [0], [-5]))


def find_a_repeated_key_whose_row_has_changed(server):
    keys = server.client.put("ids", ts.scatter(indexed(server, IDS // 14), [0], [-5]))
    server.client.run(ts.index_of(keys, [0]))


def upsert(server):
    name = f"table {len(server.client.list_tables())}"
    table = server.client.create_table(name, {"id": [1], "text": ["x" * 10_000]}, key="id")
    for _ in range(2):  # The second waits for the first's compaction.
        table.upsert({"id": [1], "text": [""]})


CASES = {
    "allocator.remapped": append("large", 100_000, 20_000),
    "allocator.reused": run_twice(abs(SMALL)),
    "allocator.shrunk": shorten,
    "commit.append_in_place": append("spare", 1000, 100),
    "commit.before_images": update_beside(TABLE),
    "commit.in_place": run(store={"small": ts.scatter(SMALL, [1], 1)}),
    "commit.truncated": shorten,
    "derived.built": indexed,
    "gather.strided": run(ts.gather(ts.transpose(SMALL), [3, 1, 2], axis=1)),
    "isin.compared": run(ts.isin(SMALL, [1, 2])),
    "isin.ranged": run(ts.isin(IDS, IDS[:100])),
    "job.express": run(abs(TABLE[:10_000])[0]),
    "job.inline": run(SMALL[0]),
    "job.paused": update_beside(ts.topk(ts.score(TABLE, ROWS[:500]), 3)),
    "job.spare_core": read_beside_searches,
    "journal.receipt_filtered": run(store={"new": [1]}),
    "journal.shared_sync": write_at_once,
    "key_index.inconclusive": find_a_repeated_key_whose_row_has_changed,
    "key_index.updated": change_a_key,
    "key_index.used": lambda server: server.client.run(ts.index_of(indexed(server), [14])),
    "keys.scanned": run(ts.index_of(IDS, [7])),
    "overlay.copied": run(abs(ts.scatter(SMALL, [1], 1)[:])),
    "overlay.read": run(ts.scatter(SMALL, [1], 1)[1]),
    "plan.cached": run_twice(SMALL[1]),
    "plan.compiled": repeat_a_request,
    "plan.dropped_node": run_an_unused_node,
    "plan.laid_out": lambda server: (server.client.put("small", ROWS[:100]), repeat_a_request(server)),
    "plan.rebound": append("short", 10, 1),
    "program.cached": run_twice(SMALL[2]),
    "reply.streamed": run(TABLE),
    "reply.shared_output": locally(TABLE),
    "request.prepared": run_twice(SMALL[3]),
    "request.shared_input": locally(ts.topk(ROWS, 1)),
    "scan.merged": search_at_once,
    "scan.rescored_rows": update_beside(ts.topk(ts.score(TABLE, ROWS[:500]), 3)),
    "scan.signed_zeros": run(ts.topk(ts.score(SMALL, QUERY) * 0, 3)),
    "score.gathered": run(ts.score(ts.gather(TABLE, [[5, 1, 2]]), QUERY[None])),
    "search.boosted": run(ts.topk(ts.score(SMALL, QUERY) * 2, 3)),
    "search.excluded_by_list": run(ts.topk(ts.score(SMALL, QUERY), 3, exclude=[0])),
    "step.assumed_small": run(ts.arange(ts.size(SMALL))),
    "step.fused": run(ts.nonzero(SMALL > 0)),
    "step.lent_output": locally(abs(TABLE)),
    "step.overwrite": run(ts.where(SMALL > 0, ts.cumsum(SMALL), 0)),
    "step.patch": run(store={"small": ts.scatter(SMALL, [0], 1)}),
    "step.regions": run(ts.gather(TABLE, np.r_[5000:6000, 0:1000])),
    "step.search": run(ts.topk(ts.score(SMALL, QUERY), 3)),
    "step.view": run(ts.transpose(SMALL)),
    "table.compacted": upsert,
    "write.unplanned": upsert,
}


@pytest.mark.parametrize("counter", CASES)
def test_an_optimisation_is_used(server, counter):
    wait_until(lambda: uses(server, counter, lambda: CASES[counter](server)))  # Some need calls to overlap.


def test_every_counter_in_the_source_has_a_case():
    """The cluster's counters have tests of their own. So do shadows, and a few of the others."""
    source = "".join(path.read_text() for path in Path(tensorsift_server.__file__).parent.rglob("*.py"))
    names = set(re.findall(r'"([\w.]+)"', "".join(re.findall(r"counters\.count\(.*", source))))
    assert {name for name in names if not name.startswith("cluster.")} == {
        *CASES,
        "derived.evicted",
        "job.idle",
        "latch.passed_commit",
        *(f"shadow.{name}" for name in ("encoded_rows", "gave_up", "backed_off", "used")),
    }


@pytest.mark.parametrize("index_dtype", ["int64", "int32"])
def test_only_the_heavy_stages_of_a_search_leave_the_event_loop(server, index_dtype):
    search = ts.topk(
        ts.score(TABLE, QUERY), 3, mask=(TABLE[:, 0] > 0) & (TABLE[:, 1] > 0), index_dtype=index_dtype
    )
    assert uses(server, "job.inline", lambda: server.client.run(search)) == 1


@pytest.mark.parametrize(
    ("rows", "express"), [(10, 0), (5000, 1), (200_000, 0)], ids=["tiny", "short", "long"]
)
def test_ragged_runs_are_scheduled_by_their_real_length(server, rows, express):
    """The call starts on the event loop, and moves once it has counted the rows."""
    total = ts.sum(ts.gather_ragged(TABLE, [0, 0], [rows, 1])[0] * 0 + 1)
    counted = growth(server, lambda: assert_same(server.client.run(total), np.float32(32 * (rows + 1))))
    jobs = [counted("tensorsift_optimisations_total", name=f"job.{kind}") for kind in ("inline", "express")]
    assert jobs == [1, express]


def test_a_small_read_of_a_large_tables_text_is_compiled(server):
    table = server.client.create_table("texts", {"id": IDS, "text": ["x" * 400] * len(IDS)}, key="id")
    wait_until(lambda: uses(server, "plan.compiled", lambda: table.get([7, 14])))


def test_a_query_keeps_its_plan_through_appends(server):
    c = server.client
    table, query = c.put("growing", ROWS[:10]), ts.topk(ts.score(c["growing"], QUERY), 3)
    c.put("found", query.indices)
    for rows in range(11, 15):
        c.put("growing", ts.concat([table, ROWS[rows - 1 : rows]]))
        assert uses(server, "plan.rebound", lambda: c.put("found", query.indices)) == 1
        assert uses(server, "plan.cached", lambda: c.put("found", query.indices)) == 1


def outcome(c, program, name):
    """What a caller sees of a program on one stored tensor, with that tensor's name left out."""
    try:
        outputs = program(c[name])
        return c.run(list(outputs)), str(c.explain(*outputs))
    except ts.InvalidArgument as error:
        return [], f"{error.reason}: {error}".replace(name, "")


@pytest.mark.parametrize(
    "program",
    [
        lambda t: ts.topk(ts.score(t, QUERY), 4),
        lambda t: ts.topk(ts.score(t[5:], QUERY), 4, mask=t[5:, 0] > 0),
        lambda t: ts.topk(ts.score(ts.transpose(t)[:, 5:], t[5:, 0]), 2),
        lambda t: [ts.where(ROWS[:6] > 0, abs(t), ROWS[:6])],
        lambda t: [ts.reshape(t, (-1, 64)), t[-2], ts.gather(t, [0, 1])],
        lambda t: [ts.gather_nd(ROWS[:2], ts.cast(t[:, 0] > 0, "int64"))],
        lambda t: [ts.concat([ts.cond_take(t, t > 0)[0], t[:, 0]])],
    ],
)
def test_a_rebound_plan_behaves_as_a_new_one(server, program):
    c = server.client
    for turn, rows in enumerate([6, 7, 5, 1, 6, 2, 0, 1000, 3, 6]):
        fresh = f"fresh/{turn}"
        c.run(store={"resized": ROWS[:rows], fresh: ROWS[:rows]})
        (got, text), (expected, expected_text) = (outcome(c, program, name) for name in ("resized", fresh))
        assert text == expected_text
        for array, expected_array in zip(got, expected, strict=True):
            assert_same(array, expected_array)
