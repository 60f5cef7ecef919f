"""Bad input names its column and its row or position, and changes nothing. No program breaks a table."""

import contextlib
import datetime
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsift as ts

ROWS = {
    "id": [1, 2],
    "vec": np.float32([[1, 2], [3, 4]]),
    "n": np.int8([5, 6]),
    "title": ["a", "b"],
    "tags": [["x"], []],
    "day": [datetime.date(2024, 1, 1)] * 2,
}
SCHEMA = "t/.tensorsift-table"


@pytest.fixture
def table(c):
    return c.create_table("t", ROWS, key="id")


@contextlib.contextmanager
def refused(c, message, error=ts.InvalidArgument):
    before = {handle.name: handle.etag for handle in c.list()}
    with pytest.raises(error, match=re.escape(message)):
        yield
    assert {handle.name: handle.etag for handle in c.list()} == before


UPSERTS = [
    ({"nn": [1, 2]}, "table 't' has no column 'nn'; it has 'id', 'vec', 'n'"),
    ({"id": None}, "the rows lack the key, column 'id'"),
    ({"id": [2, 3], "title": None}, "column 'title', row 1: the key 3 is new, so its row needs every column"),
    ({"id": [1, None]}, "column 'id', row 1: a key cannot be null"),
    ({"id": ["1", "2"]}, "column 'id', row 0: '1' is string, and the column holds int64"),
    ({"vec": np.ones((2, 3))}, "column 'vec', row 0: it has shape [3], and the column holds float32[2]"),
    ({"vec": [[1, 2], [3]]}, "column 'vec', row 1: it has shape [1], and the column holds float32[2]"),
    ({"vec": [[1.0, 2.0], [3.0]]}, "column 'vec', row 1: the value is of shape [1], but the first is [2]"),
    ({"vec": [[1.0, 2.0], None]}, "column 'vec', row 1: a vector cannot be null"),
    ({"vec": [[1.0, 2.0], [3.0, None]]}, "column 'vec', row 1: the item at [1] is missing"),
    ({"vec": [[1, 2], [3, np.nan]]}, "column 'vec', row 1: the vector of key 2 has a NaN or an infinity"),
    ({"vec": [[1, 2], [3, 1e39]]}, "column 'vec', row 1: 1e+39 does not fit float32"),
    ({"n": [1, 128]}, "column 'n', row 1: 128 does not fit int8"),
    ({"n": [None, 2.5]}, "column 'n', row 1: 2.5 does not fit int8"),
    ({"n": [1, "2"]}, "column 'n', row 1: '2' is str; other rows hold int"),
    ({"n": [1]}, "column 'n' has 1 rows, but 'id' has 2"),
    ({"n": 1}, "column 'n': it is 1; use a list or an array"),
    ({"title": "ab"}, "column 'title': it is 'ab'; use a list or an array"),
    ({"title": [b"a", b"b"]}, "column 'title', row 0: b'a' is bytes; use numbers, strings"),
    ({"title": ["a", "\ud800"]}, "column 'title', row 1: it has a lone surrogate"),
    ({"title": [{}, {}]}, "column 'title', row 0: {} is dict"),
    ({"title": ["a", "x" * (13 << 20)]}, "row 1 has 13,631,"),
    (
        {"tags": [[], ["y", None]]},
        "column 'tags', row 1: it has None, and a list of strings may hold only strings",
    ),
    (
        {"tags": [None, [1]]},
        "column 'tags', row 1: a list is list of int64, and the column holds list of strings",
    ),
    ({"day": ["2024-01-01", "1/2/2024"]}, "column 'day', row 1: '1/2/2024' is not a timestamp"),
    (
        {"day": [None, datetime.datetime(2024, 1, 1, 9)]},
        "column 'day', row 1: 2024-01-01T09:00:00.000000 does not fit date",
    ),
]
SEARCHES = [
    ({"query": [1, 2, 3]}, "the query has shape [3], and column 'vec' holds float32[2]"),
    ({"query": [[1, 2], [np.inf, 0]]}, "query[1, 0] is inf"),
    ({"query": np.ones((70_000, 2))}, "there are 70,000 queries"),
    ({"k": -1}, "k is -1"),
    ({"column": "n"}, "column 'n' holds int8; a search needs"),
    ({"columns": ["titel"]}, "has no column 'titel'"),
    ({"group_by": "tags"}, "column 'tags' holds list of strings; group by"),
    ({"exclude": ["1"]}, "exclude[0] is '1', and the key, column 'id', holds int64"),
    ({"metric": "euclid"}, "metric is 'euclid'"),
    (
        {"boost": "1 + title"},
        "boost, at position 0, '1 + title': a number is needed here, and this is a string",
    ),
    ({"where": "n > 1 and yr < 2"}, "where, at position 10, 'yr < 2': no column or param is named 'yr'"),
    ({"where": "title == 'é' and\n n = 1"}, "where, at position 20, '= 1': invalid syntax"),
    ({"where": ""}, "where, at position 0: invalid syntax"),
    ({"where": "n"}, "a condition is needed here, and this is a number"),
    ({"where": "n == None"}, "use `is None`"),
    ({"where": "n == n", "params": {"n": 1}}, "'n' is both a column and a param"),
    ({"where": "title < 'b'"}, "strings have no order here"),
    ({"where": "n == '5'"}, "a number cannot be compared with a string"),
    ({"where": "tags == 'x'"}, "to look in a list, use `in`"),
    ({"where": "'a' in title"}, "`in` looks for a value in a list, not for a string in a string"),
    ({"where": "n in xs", "params": {"xs": ["5"]}}, "params['xs'][0] is '5', and the column holds int8"),
    ({"where": "vec > 0"}, "the column holds float32[2]"),
    ({"where": "day > 'May'"}, "'May' is not a timestamp"),
    ({"where": "n > 1 and print(n)"}, "at position 10, 'print(n)': this is not supported"),
    ({"where": "title.upper() == 'A'"}, "this is not supported"),
    ({"where": "n > " + "1 + " * 64 + "1"}, "where is nested more than 64 levels deep"),
    ({"where": "-" * 4000 + "n"}, "where is nested more than 64 levels deep"),
    ({"where": "n > 1" + " " * 4092}, "where has 4,097 bytes, and the limit is 4,096"),
    ({"where": "n in xs", "params": {"xs": np.arange(3 << 20)}}, "and the limit is 16,777,216"),
]
CREATES = [
    ("", {"id": [1]}, "'' cannot name a table"),
    ("x" * 513, {"id": [1]}, "cannot name a table; use 1 to 512 bytes"),
    ("u", {"key": [1]}, "has no column 'id'; it has 'key'"),
    ("u", {"id": [1.5]}, "the key, column 'id', holds float64"),
    ("u", {"id": [1], "a\nb": [1]}, "'a\\nb' cannot name a column"),
    ("u", {"id": [1], "a/.tensorsift-table": [1]}, "cannot name a column"),
    ("u", {"id": [1], "v": np.ones((1, 0))}, "column 'v' has rows of shape [0], which have no elements"),
    ("u", {"id": [1]} | {str(n): [1] for n in range(256)}, "there are 257 columns"),
    ("u", [{"id": 1, "n": 2}, {"id": 2}], "column 'n', row 1: other rows have it"),
    ("u", np.ones(2), "use a dict of columns"),
]


def test_bad_upserts(c, table):
    for changes, message in UPSERTS:
        with refused(c, message):
            table.upsert({name: values for name, values in (ROWS | changes).items() if values is not None})


def test_bad_searches(c, table):
    for options, message in SEARCHES:
        with refused(c, message):
            table.search(**{"query": [1, 0]} | options)


def test_bad_tables(c):
    for name, data, message in CREATES:
        with refused(c, message):
            c.create_table(name, data, key="id")
    two = c.create_table("two", {"id": [1], "a": [[1.0]], "b": [[2.0]], "late": [None]}, key="id")
    with refused(c, "table 'two' has the vectors 'a', 'b'; say which"):
        two.search([1])
    with refused(c, "column 'late' is null in the rows that are stored"):
        two.upsert({"id": [1], "late": [[1.0]]})


def test_the_widest_table_takes_every_request(c):
    rows = {"id": ["a", "b"], "vec": [[1.0], [2.0]]} | {str(n): [None, ["x"]] for n in range(254)}
    table = c.create_table("wide", {name: values[:1] for name, values in rows.items()}, key="id")
    assert (table.upsert(rows), table.delete("a"), table.search([1])["253"]) == ((1, 1), 1, [["x"]])


def test_nulls_that_would_fill_memory_are_refused_before_they_do(c):
    table = c.create_table("t", {"id": np.empty(0, int), "big": np.empty((0, 1 << 20, 8))}, key="id")
    with refused(c, "so it can never fit", ts.ResourceExhausted):
        table.upsert({"id": np.arange(50_000), "big": [None] * 50_000})


def test_bad_keys(c, table):
    with refused(c, "table 't' has no row with the key 7, keys[1], and lacks 1 more", ts.NotFound):
        table.get([1, 7, 2**63])
    with refused(c, "keys[1] is null"):
        table.delete([1, None])
    with refused(c, "either keys or where="):
        table.delete()
    with refused(c, "invalid syntax"):
        table.delete(where="")
    assert table.delete([1.5, 2**63]) == 0


def test_a_prefix_that_is_in_use_is_a_conflict(c, table):
    c.put("u/v/x", 1)
    for name, message in ("t", "already named 't'"), ("t/a", "inside table 't'"), ("u", "'u/v/x' is in use"):
        with refused(c, message, ts.Conflict):
            c.create_table(name, ROWS, key="id")


def test_a_table_and_a_tensor_never_both_win_a_prefix(serve, tmp_path):
    c = serve("--data-dir", tmp_path).client

    def attempt(call, *arguments, **options):
        with contextlib.suppress(ts.Conflict, ts.FailedPrecondition):
            return call(*arguments, **options) is not None

    with ThreadPoolExecutor(3) as threads:
        for name in map(str, range(30)):
            tables = [
                threads.submit(attempt, c.create_table, own, {"id": [1]}, key="id")
                for own in (name, f"{name}/a")
            ]
            tensor = threads.submit(attempt, c.put, f"{name}/a/x", 1)
            assert sum(bool(future.result()) for future in (*tables, tensor)) == 1


def test_a_new_table_never_replaces_one_that_is_being_restored(serve, tmp_path):
    c = serve("--data-dir", tmp_path).client
    c.create_table("saved", {"id": [1]}, key="id")
    parts = {own.name.removeprefix("saved"): own for own in c.list()}
    with ThreadPoolExecutor(1) as threads:
        for name in map(str, range(30)):
            restore = threads.submit(c.run, store={name + part: own for part, own in parts.items()})
            with contextlib.suppress(ts.Conflict):
                c.create_table(name, {"id": [2]}, key="id")
            restore.result()
            assert c.table(name).rows()["id"] == [1]


def test_a_program_may_update_a_column_of_numbers(c, table):
    ids, n = table["id"], table["n"]
    c.put(n.name, ts.scatter(n, ts.index_of(ids, [2]), 10, reduce="add"))
    c.put(n.name, n * 2)
    assert table.get([1, 2])["n"].tolist() == [10, 32]
    with refused(c, "column 'title' holds string, which is no tensor"):
        table["title"]


def test_any_other_write_to_part_of_a_table_is_refused(c, table):
    n, whole = table["n"], {own.name: own for own in c.list()}
    schema = json.loads(c.get(SCHEMA).tobytes())

    def with_schema(document):
        return {"store": whole | {SCHEMA: np.frombuffer(json.dumps(document).encode(), "u1")}}

    for options, message in [
        *(
            ({"store": {name: own[:]}}, "belongs to table 't'")
            for name, own in whole.items()
            if "/values/" not in name and name != SCHEMA
        ),
        ({"store": {"t/values/id": table["id"] + 1}}, "belongs to table 't'"),
        ({"store": {n.name: n[:1]}}, "keeping its type"),
        ({"store": {n.name: ts.cast(n, "int64")}}, "keeping its type"),
        ({"store": {n.name: np.int8([1, 2])}}, "from its own value"),
        ({"store": {n.name: n + 1}, "ttl": 60}, "belongs to table 't'"),
        ({"store": {"t/notes": 1}}, "'t/notes' belongs to table 't'"),
        ({"delete": [n.name]}, "belongs to table 't'"),
        ({"delete": [SCHEMA]}, "the call must also write or delete"),
        ({"store": whole, "ttl": 60}, "its tensors cannot expire"),
        ({"store": whole | {"t/notes": 1}}, "its schema has no place for 't/notes'"),
        ({"store": whole | {n.name: n[:1]}}, "'t/values/n' is int8[1], and the schema needs int8[2]"),
        ({"store": whole | {"t/text": c["t/text"][1:]}}, "must be a multiple of 64"),
        ({"store": {"u/.tensorsift-table": c[SCHEMA]}}, "the call must also write 'u/hashes/title'"),
        ({"store": {"u/.tensorsift-table": 1.5}}, "is not a table's schema"),
        *(
            (with_schema(bad), "is not a table's schema")
            for bad in ([], {"format": 1}, schema | {"key": "vec"}, schema | {"columns": [7]})
        ),
        (with_schema(schema | {"format": 2}), "has format '2', and this release reads 1"),
    ]:
        with refused(c, message, ts.FailedPrecondition):
            c.run(**options)
    c.run(delete=list(whole))
    assert c.list_tables() == []
