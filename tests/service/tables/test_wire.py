"""TableService as a caller in another language sees it: JSON, streams, and damaged messages."""

import collections
import json
import random

import pytest
from google.protobuf import json_format

import tensorsift as ts
from tensorsift._columns import columns_of
from tensorsift.v1 import table_pb2 as pb
from tensorsift.v1 import table_pb2_grpc
from tests.service.faults.fuzzing import corrupt
from tests.support.paths import exchange
from tests.support.servers import error_of, wait_until
from tests.support.tables import EVERY_TYPE

COLUMNS = [
    {"name": "id", "strings": ["a", "b"]},
    {"name": "vec", "tensor": {"dtype": "DTYPE_FLOAT32", "shape": [2, 2], "floats": [1, 0, 0, 1]}},
    {"name": "year", "tensor": {"ints": [2020, 0]}, "nulls": [False, True]},
    {"name": "tags", "strings": ["red", "new"], "lengths": [0, 2]},
    {"name": "seen", "kind": "COLUMN_KIND_TIMESTAMP", "strings": ["2024-03-31T09:30:00+02:00", "2020-01-01"]},
]


@pytest.fixture
def stub(server, c):
    return table_pb2_grpc.TableServiceStub(server.channel)


def test_requests_and_replies_read_as_json(stub):
    def call(method, **fields):
        request = json_format.Parse(
            json.dumps({"table": "docs", **fields}), getattr(pb, f"{method}Request")()
        )
        return json_format.MessageToDict(getattr(stub, method)(request))

    assert call("CreateTable", key="id", columns=COLUMNS)["table"]["rows"] == "2"
    params = {"tag": {"stringValue": "red"}, "since": {"timeValue": "2019-01-01T00:00:00Z"}}
    found = call(
        "SearchRows",
        query={"floats": [0, 2]},
        where="tag in tags and seen > since",
        params=params,
        readable=True,
    )
    assert found == {
        "columns": [
            {"name": "id", "kind": "COLUMN_KIND_STRING", "strings": ["b"]},
            {
                "name": "year",
                "kind": "COLUMN_KIND_NUMBER",
                "tensor": {"dtype": "DTYPE_INT64", "shape": ["1"], "ints": ["0"]},
                "nulls": [True],
            },
            {"name": "tags", "kind": "COLUMN_KIND_STRING_LIST", "strings": ["red", "new"], "lengths": ["2"]},
            {
                "name": "seen",
                "kind": "COLUMN_KIND_TIMESTAMP",
                "strings": ["2020-01-01T00:00:00.000000Z"],
                "timeUnit": "TIME_UNIT_MICROSECOND",
            },
        ],
        "scores": {"dtype": "DTYPE_FLOAT32", "shape": ["1"], "floats": [1]},
        "counts": ["1"],
    }
    page = call("ListRows", limit=1, readable=True)
    assert (page["total"], call("UpsertRows", columns=page["columns"])) == ("2", {"updated": "1"})
    assert call("DeleteRows", keys={"strings": ["a", "z"]}) == {"deleted": "1"}


def test_tables_are_listed_a_page_at_a_time(stub, c):
    names, token = [], ""
    for name in "b", "a", "a b", "a0":
        c.create_table(name, {"id": [1]}, key="id")
    while (page := stub.ListTables(pb.ListTablesRequest(prefix="a", page_size=1, page_token=token))).tables:
        names += page.tables
        if not (token := page.next_page_token):
            break
    assert names == ["a b", "a", "a0"]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"strings": ["a"], "text": b"a\xff"}, "has more than one of"),
        ({"text": b"a"}, "does not end with the byte 255"),
        ({"text": b"a\xff\xc3\xff"}, "is not UTF-8, in string 1"),
        ({"strings": ["a"], "lengths": [2, -1]}, "its lengths must add up"),
        ({"strings": ["a"], "nulls": [True, False]}, "has 2 nulls"),
        ({"strings": ["a"], "kind": pb.COLUMN_KIND_NUMBER}, "do not suit its kind"),
        ({"tensor": {"floats": [1.5]}, "lengths": [1]}, "does not suit its kind"),
        ({"tensor": {"shape": [1 << 40, 0], "dtype": 2}}, "which have no elements"),
    ],
)
def test_a_malformed_column_is_refused(stub, column, message):
    request = pb.CreateTableRequest(table="t", key="id", columns=[{"name": "id", **column}])
    assert message in error_of(stub.CreateTable, request).message


def test_a_stream_writes_nothing_unless_it_is_whole(stub, c):
    first = pb.WriteStreamRequest(create={"table": "t", "key": "id", "columns": COLUMNS}, total_rows=4)
    more = pb.WriteStreamRequest(columns=COLUMNS)
    for messages in (
        [first],
        [first, more, more],
        [more],
        [first, first],
        [first, pb.WriteStreamRequest(columns=COLUMNS[:2])],
    ):
        assert error_of(stub.WriteStream, iter(messages)).reason == "BAD_STREAM"
    assert c.list() == []
    assert stub.WriteStream(iter([first, more])).create.table.rows == 2


def test_damaged_requests_are_answered_or_refused(serve, full):
    server, chooser = serve("--memory", "64MiB"), random.Random(0)
    c, rows = server.client, pb.UpsertRowsRequest(table="t")
    for cells in columns_of(EVERY_TYPE):
        cells.write(rows.columns.add())
    keys, params = {"strings": ["a"]}, {"xs": {"list_value": COLUMNS[2]}, "t": {"time_value": {"seconds": 5}}}
    filtered = {"table": "t", "where": "count in xs or seen > t", "params": params}
    requests = [
        rows,
        pb.CreateTableRequest(table="u", key="id", columns=rows.columns),
        pb.CreateTableRequest(table="u", key="id", columns=COLUMNS, device="cpu", sharded=True),
        pb.WriteStreamRequest(upsert=rows, total_rows=3),
        pb.GetRowsRequest(table="t", keys=keys, columns={"names": EVERY_TYPE}, readable=True),
        pb.ListRowsRequest(limit=2, offset=1, readable=True, **filtered),
        pb.DeleteRowsRequest(**filtered),
        pb.SearchRowsRequest(
            query={"shape": [1, 2], "floats": [1, 2]},
            k=2,
            exclude=keys,
            group_by="day",
            boost="price",
            **filtered,
        ),
    ]
    outcomes = collections.Counter()
    for number in range(40_000 if full else 1200):
        if number % 100 == 0:
            c.run(delete=[handle.name for handle in c.list()])
            c.create_table("t", EVERY_TYPE, key="id")
        request = chooser.choice(requests)
        method = request.DESCRIPTOR.name.removesuffix("Request")
        raw = corrupt(chooser, request.SerializeToString())
        try:
            exchange(server, "local", method, [raw])
            outcomes["OK"] += 1
            if method == "CreateTable" and "u" in c.list_tables():
                c.table("u").rows(columns=c.table("u").columns)
                c.drop_table("u")
        except (
            ts.InvalidArgument,
            ts.NotFound,
            ts.Conflict,
            ts.Unimplemented,
            ts.FailedPrecondition,
            ts.ResourceExhausted,
        ) as error:
            outcomes[error.reason] += 1
    assert outcomes["OK"] > 20
    assert len(outcomes) > 12
    server.check_log()
    assert "Warning" not in server.log()
    c.run(delete=[handle.name for handle in c.list()])
    wait_until(lambda: server.used_bytes() < 64 << 10, 10)
