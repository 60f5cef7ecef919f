"""Stored tensors: commits, preconditions, expiry, and updates in place."""

import datetime
import time

import numpy as np
import pytest

import tensorsift as ts
from tensorsift.v1 import service_pb2 as pb
from tests.support.arrays import assert_same
from tests.support.servers import wait_until

MIB = 1 << 20


def test_names_are_text(c):
    names = sorted(["h.0/attn:bias", "../up", "naïve 名前", "{x} %s", "x" * 1024])
    for number, name in enumerate(names):
        c.put(name, number)
    assert [(handle.name, c.run(handle)) for handle in c.list()] == list(zip(names, range(5), strict=True))


def test_a_handle_reads_the_current_version_and_keeps_its_own_metadata(c):
    first = c.put("t", np.zeros((2, 3), "f2"))
    second = c.put("t", [7])
    assert (first.shape, first.dtype, c.run(first).tolist()) == ((2, 3), np.float16, [7])
    assert first.etag != second.etag == c.stat("t").etag


def test_failed_preconditions_are_conflicts(c):
    stale, current = c.put("t", 1), c.put("t", 2)
    for refused in (
        lambda: c.put("t", 3, etag=stale.etag),
        lambda: c.put("t", 3, overwrite=False),
        lambda: c.put("absent", 3, etag=current.etag),
        lambda: c.run(store={"other": 3}, etags={"t": stale.etag}),
        lambda: c.run(current, etags={"t": stale.etag}),
    ):
        with pytest.raises(ts.Conflict):
            refused()
    assert [handle.name for handle in c.list()] == ["t"]
    assert c.run(c.put("t", 4, etag=current.etag)) == 4


def test_a_call_reads_one_snapshot(c):
    a, b = c.put("a", [1]), c.put("b", [2])
    assert c.run(a, store={"a": b, "b": a}).tolist() == [1]
    assert c.run(a, b) == ([2], [1])
    assert c.run(a, store={"a": ts.scatter(a, [0], 9)}).tolist() == [2]


def test_names_never_share_memory(c):
    value = ts.cast(np.arange(4), "int32")
    c.run(store={"a": value, "b": value})
    c.put("c", c["a"])
    c.put("a", ts.scatter(c["a"], [0], 9))
    assert [c.get(name)[0] for name in "abc"] == [9, 0, 0]


@pytest.mark.parametrize(
    ("write", "keeps"),
    [
        (lambda c, t: c.put("t", [2]), False),
        (lambda c, t: c.put("t", np.zeros(MIB)), False),
        (lambda c, t: c.put("t", c["other"]), False),
        (lambda c, t: c.run(t, store={"t": [2], "other": t}), False),
        (lambda c, t: c.run(store={"t": [2]}, etags={"other": c.stat("other").etag}), False),
        (lambda c, t: c.put("t", t, ttl=0), False),
        (lambda c, t: c.put("t", [2], etag=t.etag), True),
        (lambda c, t: c.put("t", t), True),
        (lambda c, t: c.put("t", ts.scatter(t, [0], 2)), True),
        (lambda c, t: c.run(store={"t": ts.concat([c["other"], abs(t)])}), True),
    ],
)
def test_an_update_keeps_the_expiry_and_new_data_has_none(c, write, keeps):
    c.put("other", [5], ttl=7200)
    lasting = c.put("t", [1], ttl=datetime.timedelta(hours=1))
    assert abs(lasting.expires.timestamp() - time.time() - 3600) < 60
    write(c, lasting)
    assert c.stat("t").expires == (lasting.expires if keeps else None)


def test_run_takes_the_options_of_put(c):
    c.run(store={"a": 1, "b": 2}, ttl=3600, overwrite=False)
    assert [abs(handle.expires.timestamp() - time.time() - 3600) < 60 for handle in c.list()] == [True, True]
    with pytest.raises(ts.Conflict, match="'b'"):
        c.run(store={"new": 3, "b": 3}, overwrite=False)
    assert "new" not in c


@pytest.mark.parametrize("length", [4, MIB], ids=["inline", "streamed"])
def test_a_request_id_stands_for_one_write_and_its_data(c, length):
    log, rows, once = c.put("log", np.zeros(0, "i4")), np.ones(length, "i4"), f"append {length}"
    first = c.put("log", ts.concat([log, rows]), request_id=once)
    assert c.put("log", ts.concat([log, rows]), request_id=once).etag == first.etag
    for other in np.append(rows[1:], np.int32(2)), rows[1:], rows.view("u4"), rows.reshape(2, -1):
        with pytest.raises(ts.InvalidArgument) as refusal:
            c.put("log", ts.concat([log, other]), request_id=once)
        assert refusal.value.reason == "REQUEST_ID_REUSED"
    assert_same(c.get("log"), rows)
    for _ in range(2):
        c.delete("log", request_id=f"delete {length}")


def test_columns_of_unequal_length_are_named(c):
    table, year, price = c.put("table", np.ones((5, 2))), c.put("year", range(5)), c.put("price", range(4))
    for program in (
        ts.topk(ts.score(table, [1, 1]), 2, mask=price > 0),
        (year > 0) & (price > 0),
        price[ts.topk(year, 1).indices],
    ):
        with pytest.raises(ts.InvalidArgument, match=r"'price' int64\[4\]"):
            c.run(program)


def test_what_can_never_fit_is_not_retried(serve):
    c = serve("--memory", "32MiB").client
    c.put("kept", np.zeros(20 * MIB, "u1"))
    for value in np.zeros(40 * MIB, "u1"), ts.full(40 * MIB, 0, "uint8"):
        with pytest.raises(ts.ResourceExhausted, match=r"41,943,040.*33,554,432.*never fit") as refusal:
            c.put("t", value)
        assert refusal.value.retry_after is None
    with pytest.raises(ts.ResourceExhausted, match="delete") as refusal:
        c.put("t", np.zeros(20 * MIB, "u1"))
    assert refusal.value.retry_after is None
    assert "try again" not in str(refusal.value).lower()


def test_expiry(c, server):
    idle = server.used_bytes()
    c.put("brief", np.ones(MIB), ttl=0.2)
    wait_until(lambda: not c.list())
    with pytest.raises(ts.NotFound):
        c.get("brief")
    wait_until(lambda: server.used_bytes() <= idle)
    assert c.put("brief", 1, overwrite=False).expires is None


def test_updates_and_appends_need_no_copy_of_the_table(serve):
    c = serve("--memory", "64MiB").client
    expected = np.zeros((40 * MIB // 512, 128), "f4")
    table, rows = c.put("t", expected), np.ones((100, 128), "f4")
    for step in range(50):
        at = np.arange(100) * 7 + step
        flat = ts.scatter(ts.reshape(ts.scatter(table, at, rows, reduce="add"), -1), [-1], step)
        c.put("t", ts.concat([ts.reshape(flat, (-1, 128)), rows * step]))
        expected[at] += 1
        expected[-1, -1] = step
        expected = np.concatenate([expected, rows * step])
    assert_same(c.get("t"), expected)


def test_a_small_table_grows_by_many_appends(c):
    log = c.put("log", np.empty((0, 3000), "i4"))
    for row in range(300):
        c.put("log", ts.concat([log, ts.full((1, 3000), row, "int32")]))
    assert_same(c.get("log"), np.repeat(np.arange(300, dtype="i4"), 3000).reshape(300, 3000))


def test_a_failure_in_or_after_an_update_changes_nothing(serve):
    c = serve("--memory", "128MiB").client
    x = np.arange(12 * MIB, dtype="f4").reshape(-1, 64)
    table = c.put("t", x)
    update = ts.concat([ts.scatter(table, [0, 5], 1, reduce="add"), x[:3]])
    slow = ts.topk(ts.score(table, np.ones((20_000, 64), "f4")), 1)
    for error, call in [
        (ts.InvalidArgument, lambda: c.put("t", ts.scatter(update, [1, len(x) + 3], 0))),
        (ts.InvalidArgument, lambda: c.run(ts.gather(update, [2**40]), store={"t": update})),
        (ts.ResourceExhausted, lambda: c.run(store={"t": update, "wide": ts.cast(table, "float64")})),
        (ts.ResourceExhausted, lambda: c.put("t", ts.concat([update, table, table]))),
        (ts.DeadlineExceeded, lambda: c.run(slow, store={"t": update}, timeout=0.3)),
    ]:
        with pytest.raises(error):
            call()
        c.run(table[0], store={"turn": 0}, delete=[])  # A writer waits for the failed call's locks.
        assert c.stat("t").etag == table.etag
    assert_same(c.get("t"), x)


@pytest.mark.parametrize("append", [False, True])
def test_a_download_keeps_its_snapshot_through_an_update(c, server, append):
    table = c.put("t", ts.full(128 * MIB, 1, "uint8"))
    replies = server.stub.RunStream(iter([pb.RunStreamRequest(header={"outputs": [{"stored": "t"}]})]))
    assert next(replies).header.etags["t"] == table.etag
    update = ts.scatter(table, [-1], 2)
    c.put("t", ts.concat([update, np.zeros(4 * MIB, "u1")]) if append else update)
    assert sum(reply.chunk.data.count(1) for reply in replies) == 128 * MIB
    assert c.run(table[128 * MIB - 1]) == 2
