"""The Connect project's own client, with its default settings."""

import functools

import numpy as np
import pytest
from connectrpc.client import ConnectClientSync
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from google.rpc.error_details_pb2 import ErrorInfo

from tests.support.http import MESSAGES, METHODS


def call(client, called, method, **fields):
    """What a generated stub would do."""
    request, response = MESSAGES[f"{method}Request"], MESSAGES[f"{method}Response"]
    info = MethodInfo(
        name=method,
        service_name=METHODS[method].containing_service.full_name,
        input=request,
        output=response,
        idempotency_level=IdempotencyLevel.UNKNOWN,
        stream_type=StreamType.UNARY,
    )
    called.add(method)
    return client.execute_unary(request=request(**fields), method=info, timeout_ms=60_000)


@pytest.mark.parametrize("codec", [google_protobuf_binary_codec, google_protobuf_json_codec])
def test_every_unary_method(server, c, codec):
    with ConnectClientSync(server.url, codec=codec()) as client:
        rpc = functools.partial(call, client, called := set())
        x = np.arange(300_000)
        sent = {"dtype": "DTYPE_INT64", "shape": x.shape, "data": x.tobytes()}
        run = {"writes": [{"name": "x", "value": {"tensor": sent}}], "outputs": [{"tensor": sent}]}
        assert rpc("Run", **run).outputs[0].data == x.tobytes()
        assert rpc("Explain", run={"outputs": [{"stored": "x"}]}).outputs[0].shape == [300_000]
        assert rpc("Apply", op={"topk": {"x": {"stored": "x"}, "k": 1}}, readable=True).outputs[1].ints == [
            299_999
        ]
        assert rpc("GetTensor", name="x").tensor == rpc("ListTensors").tensors[0]
        assert rpc("GetServerInfo").version == c.info().version

        def rows(keys, floats):
            return [
                {"name": "id", "strings": keys},
                {"name": "v", "tensor": {"shape": [2, 1], "floats": floats}},
            ]

        assert rpc("CreateTable", table="t", key="id", columns=rows(["a", "b"], [1, -1])).table.rows == 2
        assert rpc("UpsertRows", table="t", columns=rows(["b", "c"], [2, -3])).inserted == 1
        assert rpc("DeleteRows", table="t", keys={"strings": ["a"]}).deleted == 1
        assert rpc("CountRows", table="t").count == rpc("ListRows", table="t").total == 2
        assert rpc("GetRows", table="t", keys={"strings": ["c"]}).columns[0].text == b"c\xff"
        assert rpc("SearchRows", table="t", query={"floats": [1]}, readable=True).columns[0].strings == [
            "b",
            "c",
        ]
        assert rpc("ListTables").tables == [rpc("GetTable", table="t").table.name]
        rpc("DropTable", table="t")
        with pytest.raises(ConnectError) as caught:
            rpc("GetTable", table="t")
    (detail,) = caught.value.details
    assert (caught.value.code, detail.type_name) == (Code.NOT_FOUND, "google.rpc.ErrorInfo")
    assert ErrorInfo.FromString(detail.message_bytes).reason == "NO_SUCH_TABLE"
    assert called == METHODS.keys()
