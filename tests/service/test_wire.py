"""The service as a caller with only the .proto files sees it, malformed requests included."""

import queue

import grpc
import numpy as np
import pytest
from google.protobuf import json_format
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import tensorsift as ts
from tensorsift._shared import wire
from tensorsift.v1 import ops_pb2
from tensorsift.v1 import service_pb2 as pb
from tests.support.servers import error_of, wait_until

STORED = {"stored": "t"}
UNKNOWN = b"\xf8\x07\x01"  # Field 127, a varint.


def request(**fields):
    return json_format.ParseDict(fields, pb.RunRequest())


def upload(**tensor):
    return request(inputs=[{"name": "x", "tensor": tensor}], writes=[{"name": "t", "value": {"value": "x"}}])


def node(outputs=("y",), **op):
    return request(nodes=[{"op": op, "outputs": list(outputs)}], deletes=["t"])


def with_unknown(message, *path):
    part = message
    for step in path:
        part = part[step] if isinstance(step, int) else getattr(part, step)
    part.MergeFromString(UNKNOWN)
    return message


MALFORMED = [
    (upload(dtype=2, shape=[2], data="AAAA"), ts.InvalidArgument, "WRONG_BYTE_COUNT"),
    (upload(dtype=2, shape=[2]), ts.InvalidArgument, "WRONG_BYTE_COUNT"),
    (upload(shape=[2], ints=[1]), ts.InvalidArgument, "WRONG_ELEMENT_COUNT"),
    (upload(ints=[1], floats=[1]), ts.InvalidArgument, "BAD_TENSOR"),
    (upload(dtype=6, ints=[128]), ts.InvalidArgument, "LITERAL_DOES_NOT_FIT"),
    (upload(data="AA=="), ts.InvalidArgument, "BAD_DTYPE"),
    (upload(dtype=99, data="AA=="), ts.Unimplemented, "UNKNOWN_ENUM_VALUE"),
    (upload(dtype=2, shape=[2**32, 2**32]), ts.InvalidArgument, "SHAPE_OVERFLOW"),
    (upload(dtype=2, shape=[0, 2**62]), ts.InvalidArgument, "SHAPE_OVERFLOW"),
    (upload(dtype=6, shape=[-1, -1], data="AA=="), ts.InvalidArgument, "BAD_SHAPE"),
    (upload(dtype=6, shape=[1] * 33, data="AA=="), ts.InvalidArgument, "RANK_TOO_LARGE"),
    (node(), ts.InvalidArgument, "MISSING_FIELD"),
    (node(abs={}), ts.InvalidArgument, "MISSING_FIELD"),
    (node(("a", "b"), topk={"x": STORED}), ts.InvalidArgument, "MISSING_FIELD"),
    (node(compare={"x": STORED, "y": STORED}), ts.InvalidArgument, "MISSING_FIELD"),
    (node(topk={"x": STORED, "k": 1}), ts.InvalidArgument, "WRONG_OUTPUT_COUNT"),
    (node(("a", "a"), topk={"x": STORED, "k": 1}), ts.InvalidArgument, "DUPLICATE_NAME"),
    (node(abs={"x": {"value": "y"}}), ts.InvalidArgument, "DANGLING_NAME"),
    (node(abs={"x": {"value": ""}}), ts.InvalidArgument, "DANGLING_NAME"),
    (node(abs={"x": {"stored": "absent"}}), ts.NotFound, "NO_SUCH_TENSOR"),
    (node(abs={"x": {"stored": "a\nb"}}), ts.InvalidArgument, "BAD_NAME"),
    (node(abs={"x": {"stored": "é" * 513}}), ts.InvalidArgument, "BAD_NAME"),
    (node(compare={"x": STORED, "y": STORED, "relation": 77}), ts.Unimplemented, "UNKNOWN_ENUM_VALUE"),
    (with_unknown(node(), "nodes", 0, "op"), ts.Unimplemented, "UNKNOWN_OP"),
    (with_unknown(node(abs={"x": STORED}), "nodes", 0, "op", "abs", "x"), ts.Unimplemented, "UNKNOWN_FIELD"),
    (with_unknown(upload(ints=[1])), ts.Unimplemented, "UNKNOWN_FIELD"),
    (with_unknown(upload(ints=[1]), "writes", 0), ts.Unimplemented, "UNKNOWN_FIELD"),
    (with_unknown(upload(ints=[1]), "inputs", 0), ts.Unimplemented, "UNKNOWN_FIELD"),
    (with_unknown(upload(ints=[1]), "inputs", 0, "tensor"), ts.Unimplemented, "UNKNOWN_FIELD"),
    (request(nodes=[{}] * 4097), ts.InvalidArgument, "PROGRAM_TOO_LARGE"),
    (request(deletes=["t", "t"]), ts.InvalidArgument, "DUPLICATE_NAME"),
    (request(deletes=["t", "absent"]), ts.NotFound, "NO_SUCH_TENSOR"),
    (request(deletes=["t"], request_id="x" * 129), ts.InvalidArgument, "BAD_REQUEST_ID"),
    (request(deletes=["t"], device="tpu"), ts.InvalidArgument, "BAD_DEVICE"),
    (request(deletes=["t"], device="cuda:7"), ts.FailedPrecondition, "NO_SUCH_DEVICE"),
    (request(writes=[{"name": "t", "value": STORED, "ttl": "-1s"}]), ts.InvalidArgument, "BAD_TTL"),
    (request(inputs=[{"tensor": {"dtype": 2}, "streamed": True}]), ts.InvalidArgument, "BAD_STREAM"),
]


@pytest.mark.parametrize(("message", "kind", "reason"), MALFORMED, ids=[case[2] for case in MALFORMED])
def test_a_malformed_request_changes_nothing(c, server, message, kind, reason):
    before = c.put("t", [1, 2, 3])
    error = error_of(server.stub.Run, message)
    assert (type(error), error.reason) == (kind, reason)
    assert [(handle.name, handle.etag) for handle in c.list()] == [("t", before.etag)]


@pytest.mark.parametrize("method", pb.DESCRIPTOR.services_by_name["TensorService"].methods_by_name)
def test_every_method_refuses_garbage_and_unknown_fields(server, method):
    call = server.channel.unary_unary(f"/{wire.SERVICE}/{method}")
    assert error_of(call, b"\xff\xff").reason == "BAD_MESSAGE"
    assert error_of(call, UNKNOWN).reason == "UNKNOWN_FIELD"


def test_a_long_name_is_quoted_briefly(server):
    error = error_of(server.stub.GetTensor, pb.GetTensorRequest(name="😀" * 100_000))
    assert error.reason == "BAD_NAME"
    assert len(str(error)) < 200


def test_apply_with_literals_and_a_readable_reply(c, server):
    c.put("scores", np.float16([0.5, 3, 2]))
    masked = {"x": {"stored": "scores"}, "k": 2, "mask": {"tensor": {"shape": [3], "ints": [1, 0, 1]}}}
    reply = server.stub.Apply(
        json_format.ParseDict({"op": {"topk": masked}, "readable": True}, pb.ApplyRequest())
    )
    assert json_format.MessageToDict(reply)["outputs"] == [
        {"dtype": "DTYPE_FLOAT16", "shape": ["2"], "floats": [2, 0.5]},
        {"dtype": "DTYPE_INT64", "shape": ["2"], "ints": ["2", "0"]},
    ]
    assert reply.device == c.stat("scores").device


def test_a_dropped_output_and_the_etags_read(c, server):
    table = c.put("t", [4, 9])
    program = request(
        nodes=[{"op": {"topk": {"x": STORED, "k": 1}}, "outputs": ["", "at"]}], outputs=[{"value": "at"}]
    )
    reply = server.stub.Run(program)
    assert reply.outputs[0].data == np.int64([1]).tobytes()
    assert dict(reply.etags) == {"t": table.etag}


def test_an_op_cannot_change_a_cached_constant(server):
    ones = {"tensor": {"dtype": 9, "shape": [1], "ints": [1]}}
    scatter = {
        "x": ones,
        "indices": {"tensor": {"ints": [0]}},
        "updates": {"tensor": {"ints": [1]}},
        "reduce": 1,
    }
    add = json_format.ParseDict({"op": {"scatter": scatter}, "readable": True}, pb.ApplyRequest())
    assert [server.stub.Apply(add).outputs[0].ints for _ in range(3)] == [[2]] * 3


def test_a_reply_too_large_for_one_message_is_refused_before_the_commit(c, server):
    c.put("t", ts.full(wire.MAX_MESSAGE_BYTES, 1, "uint8"))
    assert error_of(server.stub.Run, request(outputs=[STORED], deletes=["t"])).reason == "REPLY_TOO_LARGE"
    assert c.run(c["t"], delete=["t"]).sum() == wire.MAX_MESSAGE_BYTES
    assert c.list() == []


def test_listing_is_paginated(c, server):
    names = sorted(["a", "b/1", "b/2", "b/é", "b0"])
    c.run(store=dict.fromkeys(names, 0))
    first = server.stub.ListTensors(pb.ListTensorsRequest(prefix="b/", page_size=2))
    last = server.stub.ListTensors(pb.ListTensorsRequest(prefix="b/", page_token=first.next_page_token))
    assert [tensor.name for tensor in [*first.tensors, *last.tensors]] == names[1:4]
    assert (len(first.tensors), last.next_page_token) == (2, "")


def test_health_and_reflection(server):
    wait_until(server.is_serving, 280)
    found = ProtoReflectionDescriptorDatabase(server.channel)
    assert wire.SERVICE in found.get_services()
    assert found.FindFileContainingSymbol("tensorsift.v1.TopK").name == "tensorsift/v1/ops.proto"


def test_every_op_of_the_schema_is_served(c):
    assert sorted(c.info().ops) == sorted(ops_pb2.Op.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize("position", [0, 1, 300])
@pytest.mark.parametrize("size", [1, 127, 128, 70_000])
def test_the_chunk_codec_agrees_with_protobuf(position, size):
    raw = pb.RunStreamRequest(chunk={"tensor": position, "data": b"x" * size}).SerializeToString()
    assert wire.encode_chunk(position, b"x" * (size - 1), b"x") == raw
    assert wire.decode_part(pb.RunStreamRequest, raw) == (position, b"x" * size)


HEADER = pb.RunStreamRequest(header=upload(dtype=7, shape=[2]))
HEADER.header.inputs[0].streamed = True


def chunk(data, tensor=0):
    return pb.RunStreamRequest(chunk={"tensor": tensor, "data": data})


def test_chunks_may_split_an_element(c, server):
    (reply,) = server.stub.RunStream(iter([HEADER, chunk(b"\1"), chunk(b""), chunk(b"\0\2\0")]))
    assert c.get("t").tolist() == [1, 2]
    assert reply.header.writes[0].etag == c.stat("t").etag


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([], "BAD_MESSAGE"),
        ([chunk(b"1234")], "BAD_STREAM"),
        ([HEADER, HEADER], "BAD_STREAM"),
        ([HEADER, chunk(b"1234", tensor=1)], "BAD_STREAM"),
        ([HEADER, chunk(b"12")], "WRONG_BYTE_COUNT"),
        ([HEADER, chunk(b"1234"), chunk(b"5")], "WRONG_BYTE_COUNT"),
        ([HEADER, with_unknown(chunk(b"1234"), "chunk")], "UNKNOWN_FIELD"),
    ],
)
def test_a_bad_stream_changes_nothing(c, server, messages, reason):
    before = c.put("t", [1, 2, 3])
    assert error_of(lambda: list(server.stub.RunStream(iter(messages)))).reason == reason
    assert c.stat("t").etag == before.etag


def test_a_cancelled_upload_changes_nothing(c, server):
    before, idle = c.put("t", [1, 2, 3]), server.used_bytes()
    header = pb.RunStreamRequest.FromString(HEADER.SerializeToString())
    header.header.inputs[0].tensor.shape[0] = 1 << 24
    messages = queue.Queue()
    for message in (header, chunk(b"12")):
        messages.put(message)
    call = server.stub.RunStream(iter(messages.get, None))
    wait_until(lambda: server.used_bytes() > idle + (1 << 24))
    call.cancel()
    messages.put(None)
    wait_until(lambda: server.used_bytes() <= idle)
    assert call.code() == grpc.StatusCode.CANCELLED
    assert (c.stat("t").etag, c.get("t").tolist()) == (before.etag, [1, 2, 3])


def test_a_repeated_request_writes_once(c, server):
    c.put("t", [0])
    one = {"tensor": {"ints": [1]}}
    scatter = {"x": STORED, "indices": {"tensor": {"ints": [0]}}, "updates": one, "reduce": "REDUCE_ADD"}
    add = request(
        nodes=[{"op": {"scatter": scatter}, "outputs": ["y"]}],
        writes=[{"name": "t", "value": {"value": "y"}}],
        request_id="one",
    )
    replies = [call.result() for call in [server.stub.Run.future(add) for _ in range(8)]]
    assert {reply.writes[0].etag for reply in replies} == {c.stat("t").etag}
    assert error_of(server.stub.Run, request(deletes=["t"], request_id="one")).reason == "REQUEST_ID_REUSED"
    add.request_id = "two"
    add.outputs.add(value="y")
    server.stub.Run(add)
    assert type(error_of(server.stub.Run, add)) is ts.AlreadyApplied
    assert c.get("t").tolist() == [2]


def test_requests_with_the_same_layout_each_use_their_own_data(c, server):
    """The server caches a request's layout, and skips decoding a later one that differs only in its data."""

    def top(k, *numbers, ahead=b""):
        x = {"name": "x", "tensor": {"dtype": "DTYPE_UINT8", "shape": [3], "data": bytes(numbers)}}
        nodes = [{"op": {"topk": {"x": {"value": "x"}, "k": k}}, "outputs": ["v" * 100, ""]}]
        padding = pb.RunRequest(outputs=[{"value": "v" * 100}]).SerializeToString()
        encoded = ahead + pb.Input(**x).SerializeToString()
        encoded = wire.field_head(pb.RunRequest.INPUTS_FIELD_NUMBER, len(encoded)) + encoded
        return list(run(padding + pb.RunRequest(nodes=nodes).SerializeToString() + encoded).outputs[0].data)

    run = server.channel.unary_unary(f"/{wire.SERVICE}/Run", None, pb.RunResponse.FromString)
    assert [top(2, 1, 2, 3), top(2, 9, 7, 8), top(1, 9, 7, 8), top(1, 4, 6, 5)] == [[3, 2], [9, 8], [9], [6]]
    overridden = pb.Input(tensor={"data": b"\xff\xff\xff"}).SerializeToString()
    assert [top(1, 1, 2, 3, ahead=overridden), top(1, 6, 5, 4, ahead=overridden)] == [[3], [6]]
    for numbers in ([1.0, 2.0], [4.0, 3.0]):
        inputs = [{"name": "x", "tensor": {"shape": [2], "floats": numbers}}]
        reply = server.stub.Run(pb.RunRequest(inputs=inputs, outputs=[{"value": "x"}], readable=True))
        assert list(reply.outputs[0].floats) == numbers
