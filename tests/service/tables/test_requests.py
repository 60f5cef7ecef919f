"""What each request of a table returns, through both SDK clients."""

import asyncio
import datetime
import pickle
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import tensorsift as ts
from tests.support.arrays import DTYPES, any_bits, assert_same
from tests.support.paths import PATHS, connect
from tests.support.servers import wait_until
from tests.support.tables import EVERY_TYPE, every_row, plain

DOCS = {
    "id": [10, 20, 30, 40],
    "vec": np.float32([[1, 0], [3, 4], [0, 2], [-1, 0]]),
    "author": ["ann", "bob", "ann", None],
    "stars": [1.0, np.nan, None, 4.0],
}


@pytest.fixture
def docs(c):
    return c.create_table("docs", DOCS, key="id")


def test_tables_are_listed_found_and_dropped(c, docs):
    for name in "docs 2", "a/b", "docs.":
        c.create_table(name, {"id": [1]}, key="id")
    assert c.list_tables() == ["a/b", "docs", "docs 2", "docs."]
    assert c.list_tables("docs ") == ["docs 2"]
    assert c.list_tables("docs/") == []
    assert (
        repr(c.table("docs"))
        == "<Table 'docs': id int64 (key), vec float32[2], author string, stars float64>"
    )
    assert pickle.loads(pickle.dumps(docs)).count() == 4
    c.drop_table("docs")
    assert c.list("docs/") == []
    for call in docs.count, lambda: c.table("docs"), lambda: c.drop_table("docs"), lambda: docs.delete(1):
        with pytest.raises(ts.NotFound, match="no table is named 'docs'"):
            call()


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_every_dtype_keeps_its_bits(c, rng, shape):
    columns = {str(dtype): any_bits(rng, dtype, (6, *shape)) for dtype in DTYPES}
    columns["bool"] = rng.random((6, *shape)) < 0.5
    table = c.create_table(
        "t", {"key": np.arange(3, dtype="u1")} | {n: v[:3] for n, v in columns.items()}, key="key"
    )
    table.upsert({"key": [3, 1, 4]} | {name: values[3:] for name, values in columns.items()})
    found = table.get([4, 0, 1, 3, 0])
    for name, values in columns.items():
        assert_same(found[name], values[[5, 0, 4, 3, 0]])


def test_nulls_are_masked_only_where_there_are_some(c):
    grid = np.ma.masked_array(np.ones((2, 2, 2)), [[[True] * 2] * 2, [[False] * 2] * 2])
    table = c.create_table("t", {"id": [1, 2], "n": np.ma.masked_equal([7, 8], 7), "grid": grid}, key="id")
    assert plain(table.get([1, 2])) == {"id": [1, 2], "n": [None, 8], "grid": grid.tolist()}
    assert type(table.get(2)["n"]) is np.ndarray
    table.upsert({"id": [1], "n": [9]})
    assert table.count("n is None") == 0


def test_a_column_takes_its_type_from_its_first_value(c):
    table = c.create_table("t", dict.fromkeys(EVERY_TYPE, ()), key="id")
    assert (table.count("count > 1 or 'x' in tags"), table.delete("a"), table.search([1, 2])["id"]) == (
        0,
        0,
        [],
    )
    table.upsert({name: [None] for name in EVERY_TYPE} | {"id": ["first"], "vec": [[1.0, 1.0]], "tags": [[]]})
    table.upsert(EVERY_TYPE)
    assert plain(table.get(EVERY_TYPE["id"], EVERY_TYPE)) == EVERY_TYPE
    first = plain(table.get("first", ["doc title", "tags", "refs", "seen"]))
    assert first == {"id": ["first"], "doc title": [None], "tags": [[]], "refs": [None], "seen": [None]}


def test_values_are_converted_to_their_columns_types(c):
    zone = datetime.timezone(datetime.timedelta(hours=2))
    first = {"id": [uuid.UUID(int=1)], "n": np.int8([1]), "vec": np.float16([[1, 2]]), "refs": [{1, 2}]}
    table = c.create_table("t", first | {"at": [datetime.datetime(2024, 1, 1, 2, tzinfo=zone)]}, key="id")
    table.upsert(
        [{"id": "b", "n": 5.0, "vec": [3, 4], "refs": np.int8([7]), "at": "2024-06-01T12:00:00-01:00"}]
    )
    assert str(table.columns["at"]) == "timestamp[us, +02:00]"
    assert every_row(table) == {
        "id": [str(uuid.UUID(int=1)), "b"],
        "n": [1, 5],
        "vec": [[1, 2], [3, 4]],
        "refs": [[1, 2], [7]],
        "at": [datetime.datetime(2024, 1, 1), datetime.datetime(2024, 6, 1, 13)],
    }


def test_anything_with_arrows_stream_interface_is_taken(c):
    columns = EVERY_TYPE | {"refs": pa.array(EVERY_TYPE["refs"], pa.large_list(pa.uint64()))}
    whole = pa.table(columns | {"doc title": pa.array(columns["doc title"]).dictionary_encode()})
    reader = pa.RecordBatchReader.from_batches(whole.schema, whole.to_batches(2))
    assert every_row(c.create_table("t", reader, key="id")) == EVERY_TYPE


@pytest.mark.parametrize(
    ("options", "ids", "scores"),
    [
        ({}, [10, 20, 30, 40], [1, 0.6, 0, -1]),
        ({"metric": "dot", "k": 2}, [20, 10], [6, 2]),
        ({"metric": "l2", "offset": 1, "k": 2}, [30, 40], [8, 9]),
        ({"metric": "l2", "boost": "stars * 3"}, [40, 10, 30, 20], [-3, -2, 8, 17]),
        ({"boost": "stars"}, [40, 10, 20, 30], [3, 2, 0.6, 0]),
        ({"boost": "2 if author == who else 0", "params": {"who": "bob"}, "k": 1}, [20], [2.6]),
        ({"boost": "1 + 1", "exclude": [10, 99, 2**63]}, [20, 30, 40], [2.6, 2, 1]),
        ({"group_by": "author"}, [10, 20, 40], [1, 0.6, -1]),
        ({"where": "author == 'ann'", "k": 2**62}, [10, 30], [1, 0]),
        ({"where": "author == 'nobody'", "group_by": "author"}, [], []),
        ({"k": 0}, [], []),
    ],
)
def test_a_search_gives_the_best_first_and_no_padding(docs, options, ids, scores):
    for hits in docs.search([2, 0], **options), *docs.search([[2, 0]] * 2, **options):
        assert list(hits) == ["id", "author", "stars", "score"]
        assert hits["id"].tolist() == ids
        assert hits["score"].tolist() == pytest.approx(scores)
    assert docs.search(np.empty((0, 2)), **options) == []


def test_groups_are_exact_however_far_down_their_best_rows_are(c):
    rows = np.arange(30_000)
    table = c.create_table(
        "t", {"id": rows, "vec": -rows[:, None] * np.ones(1, "f4"), "g": rows // 9000}, key="id"
    )
    for hits in table.search([[1], [2]], 5, metric="dot", group_by="g"):
        assert hits["id"].tolist() == [0, 9000, 18_000, 27_000]


def test_a_column_called_score_needs_another_name_for_the_scores(c):
    table = c.create_table("t", {"id": [1], "vec": [[2.0]], "score": [7]}, key="id")
    with pytest.raises(ts.InvalidArgument, match="score_name is 'score'"):
        table.search([1])
    assert plain(table.search([1], score_name="s")) == {"id": [1], "score": [7], "s": [1]}


def test_no_rows_and_no_keys_change_nothing(docs):
    assert (docs.upsert([]), docs.upsert({"id": []}), docs.delete([]), docs.get([])["author"]) == (
        (0, 0),
        (0, 0),
        0,
        [],
    )
    assert docs.count() == 4


def test_rows_are_paged(docs):
    assert docs.rows(limit=2, offset=1)["id"].tolist() == [20, 30]
    assert docs.rows("id > 10", offset=2, columns=[])["id"].tolist() == [40]
    assert docs.rows(offset=9)["author"] == docs.rows("False")["author"] == []


def test_a_search_uses_the_shadow_and_a_look_up_the_key_index(c, rng):
    vectors = rng.standard_normal((20_000, 128), np.float32)
    table = c.create_table("t", {"id": np.arange(20_000).astype(str), "vec": vectors}, key="id")
    table.search(vectors[0], boost="1"), table.get("7")
    wait_until(
        lambda: {kind for own in c.list("t/") for kind in own.derived} == {"key index", "search shadow"}
    )
    table.upsert({"id": ["5", "new"], "vec": -vectors[:2]})
    table.delete(["0", "9"])
    assert [hits["id"] for hits in table.search([*-vectors[:2], vectors[-1]], 1)] == [
        ["5"],
        ["new"],
        ["19999"],
    ]
    assert sum(len(own.derived) for own in c.list("t/")) == 2


@pytest.mark.parametrize("path", PATHS[1:])
def test_a_write_of_any_size_is_one_commit(c, server, rng, path):
    count = 40_000
    rows = {"id": np.arange(count), "vec": rng.random((count, 110), np.float32), "n": np.ones(count, "i1")}
    rows["text"] = [None if key % 9 == 0 else [str(key)] * (key % 3) for key in range(count)]
    with connect(server, path) as client:
        table = client.create_table("t", rows, key="id")
        with pytest.raises(ts.InvalidArgument, match="column 'n', row 39999: 300 does not fit int8"):
            table.upsert(rows | {"n": np.r_[np.full(count - 1, 2), 300]})
        assert table.count("n == 1") == count
        assert table.upsert(rows | {"id": rows["id"] + count // 2}) == (count // 2, count // 2)
        assert table.get(rows["id"] + count // 2)["text"] == rows["text"]
        assert_same(client.run(table["vec"][count // 2 :]), rows["vec"])
        with pytest.raises(ts.InvalidArgument, match="ask for fewer rows or columns"):
            table.get(rows["id"], ["vec"])


def test_the_asyncio_client_has_the_same_methods(server, c):
    async def use(address):
        async with ts.aio.connect(address) as client:
            await client.create_table("docs", DOCS, key="id")
            docs = await client.table("docs")
            assert await docs.upsert({"id": np.arange(300_000) % 2 * 10 + 10, "stars": np.ones(300_000)}) == (
                0,
                2,
            )
            assert await docs.delete(where="id > 30") == 1
            counts = await asyncio.gather(docs.count(), docs.count("stars == 1"))
            found = [await docs.get([30]), await docs.rows(limit=1), await docs.search([3, 4], 1)]
            assert (counts, [own["id"].tolist() for own in found]) == ([3, 2], [[30], [10], [20]])
            assert await client.list_tables() == ["docs"]
            await client.drop_table("docs")

    for address in server.address, f"local:{server.socket}":
        asyncio.run(use(address))
    assert {name for name in vars(ts.Table) if name[0] != "_"} == {
        name for name in vars(ts.aio.Table) if name[0] != "_"
    }


def test_a_reader_never_sees_part_of_a_request(c):
    """Each version has one number in every column. Some add nulls, or replace the table."""

    def version(number):
        rows = {"id": np.arange(50) + number % 7, "vec": np.full((50, 2), number + 1.0), "n": [number] * 50}
        return rows | {"text": [str(number) * 300] * 50, "other": [None if number % 3 else "x"] * 50}

    table, done = c.create_table("t", version(0), key="id"), threading.Event()

    def read():
        seen = set()
        while not done.is_set():
            hits = table.search([1, 1], 100, metric="dot", where="id >= 7 and id < 50")
            (number,) = set(hits["n"].tolist())
            assert (len(hits["id"]), set(hits["text"]), set(hits["score"])) == (
                43,
                {str(number) * 300},
                {2 * number + 2},
            )
            seen.add(number)
        return seen

    with ThreadPoolExecutor(2) as threads:
        readers = [threads.submit(read) for _ in range(2)]
        try:
            for number in range(1, 60):
                if number % 5:
                    table.upsert(version(number))
                    table.delete(where="n != now", params={"now": number})
                    continue
                c.create_table("next", version(number), key="id")
                new = {"t" + own.name.removeprefix("next"): own for own in c.list("next/")}
                c.run(store=new, delete=[own.name for own in c.list() if own.name not in new])
        finally:
            done.set()
        assert all(len(reader.result()) > 5 for reader in readers)


def test_a_repeated_request_gets_its_first_reply(c, docs):
    requests = [
        lambda: docs.upsert(
            {name: values[:1] for name, values in DOCS.items()} | {"id": [50]}, request_id="a"
        ),
        lambda: docs.delete(where="id > x or id < y", params={"x": 30, "y": 20}, request_id="b"),
        lambda: c.drop_table("docs", request_id="c"),
        lambda: c.create_table("docs", {"id": [1]}, key="id", request_id="d").columns.keys(),
    ]
    for _ in range(2):
        assert [request() for request in requests] == [(1, 0), 3, None, {"id"}]
    assert docs.count() == 1
    for other in lambda: docs.delete([1], request_id="b"), lambda: c.put("x", 1, request_id="b"):
        with pytest.raises(ts.InvalidArgument, match="request id 'b' belongs to another"):
            other()
