"""The JSON codec, against protobuf's own on random and damaged messages of every type."""

import codecs
import json
import math
import random
import re
import tracemalloc

import pytest
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor as Field

import tensorsift as ts
from tensorsift.v1 import service_pb2 as pb
from tensorsift_server.rpc.codec import json_decode, json_encode
from tests.support.http import MESSAGES, METHODS

SCALARS = {
    Field.TYPE_DOUBLE: [0.0, -0.0, 0.1, 5e-324, 1.7976931348623157e308, 3.0, math.nan, math.inf, -math.inf],
    Field.TYPE_INT32: [0, -(2**31), 2**31 - 1],
    Field.TYPE_UINT32: [0, 2**32 - 1],
    Field.TYPE_INT64: [0, -(2**63), 2**63 - 1, 2**53 + 1],
    Field.TYPE_UINT64: [0, 2**64 - 1],
    Field.TYPE_BOOL: [False, True],
    Field.TYPE_STRING: ["", "a", '"\\\0\n😀{[:,'],
    Field.TYPE_BYTES: [b"", b"\xff", b"\xfb\xef", bytes(range(256))],
}
JUNK = [None, True, 0, -1, 1.5, 1e30, 2**64, 10**400, "", "x", "1", "NaN", "1e999", "1s", "\ud800", [], {}]
JUNK += [
    [None],
    [[]],
    [{}],
    ["\udfff"],
    [1.5],
    {"x": 1},
    {"\ud800": {}},
    {"x": None},
    {"\ud800": "x"},
    "9" * 5000 + "s",
]


def filled(chooser, message):
    """The message, with random values in random fields."""
    if message.DESCRIPTOR.file.package == "google.protobuf":
        message.seconds, message.nanos = chooser.randrange(10**9), chooser.choice([0, 5])
        return message

    def scalar(field):
        return chooser.choice(
            list(field.enum_type.values_by_number) if field.enum_type else SCALARS[field.type]
        )

    fields = list(message.DESCRIPTOR.fields)
    for field in chooser.sample(fields, min(len(fields), 3)):
        value, inner = getattr(message, field.name), field.message_type
        if inner and inner.GetOptions().map_entry:
            if (own := inner.fields_by_name["value"]).message_type:
                filled(chooser, value["k😀"])
            else:
                value["k😀"] = scalar(own)
        elif hasattr(value, "extend"):
            for _ in range(chooser.randrange(3)):
                filled(chooser, value.add()) if inner else value.append(scalar(field))
        elif inner:
            filled(chooser, value).SetInParent()
        else:
            setattr(message, field.name, scalar(field))
    return message


def decoded(body, message_type=pb.RunRequest):
    body = body if isinstance(body, bytes) else body.encode()
    return message_type.FromString(json_decode.to_binary(body, message_type, lambda _: None))


def damage(chooser, document):
    """Replace one value, at any depth, with junk."""
    key = chooser.choice(list(document) if isinstance(document, dict) else range(len(document)))
    if document[key] and isinstance(document[key], dict | list) and chooser.random() < 0.8:
        return damage(chooser, document[key])
    document[key] = chooser.choice(JUNK)


@pytest.mark.parametrize("method", METHODS)
def test_random_messages_are_mapped_as_protobuf_maps_them(method, full):
    chooser = random.Random(method)
    for _ in range(1000 if full else 40):
        request, reply = (filled(chooser, MESSAGES[method + side]()) for side in ("Request", "Response"))
        style = dict.fromkeys(
            ["preserving_proto_field_name", "use_integers_for_enums"], chooser.random() < 0.5
        )
        assert str(decoded(json_format.MessageToJson(request, **style), type(request))) == str(request)
        written = b"".join(json_encode.chunks(reply, 50))
        assert json.dumps(json.loads(written)) == json.dumps(json_format.MessageToDict(reply))


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"GetServerInfo"}))
def test_damaged_requests_are_refused_or_read_as_protobuf_reads_them(method, full):
    chooser, message_type, refused = random.Random(method), MESSAGES[f"{method}Request"], 0
    for _ in range(5000 if full else 150):
        if document := json_format.MessageToDict(filled(chooser, message_type())):
            damage(chooser, document)
            try:
                ours = decoded(json.dumps(document), message_type)
            except (ts.InvalidArgument, ts.Unimplemented):
                refused += 1
            else:
                assert str(ours) == str(json_format.ParseDict(document, message_type())), document
    assert refused


def tensor(fields):
    return f'{{"outputs": [{{"tensor": {{{fields}}}}}]}}'


def test_numbers_keep_their_exact_values():
    (output,) = decoded(
        tensor('"floats": [-0, 1, "2.5"], "ints": [9007199254740993, "-1", 2.0, 1e3, -0]')
    ).outputs
    assert str(list(output.tensor.floats)) == "[-0.0, 1.0, 2.5]"
    assert output.tensor.ints == [2**53 + 1, -1, 2, 1000, 0]
    assert [decoded(tensor(f'"data": "{text}"')).outputs[0].tensor.data for text in ("+/8=", "-_8")] == [
        b"\xfb\xff"
    ] * 2


@pytest.mark.parametrize(
    ("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (b"", "utf-16-be")]
)
def test_a_file_as_windows_saves_it(mark, encoding):
    assert decoded(mark + '{\r\n"deletes": ["é"]\r\n}\r\n'.encode(encoding)).deletes == ["é"]


@pytest.mark.parametrize(
    ("body", "reason", "words"),
    [
        ("", "BAD_MESSAGE", "not valid JSON"),
        ('{"deletes": ["a"],}', "BAD_MESSAGE", "line 1 column"),
        ('{"deletes": ["é"]}'.encode("cp1252"), "BAD_MESSAGE", "utf-8"),
        ("[]", "BAD_MESSAGE", "the request is a list; use an object"),
        ('{"deletes": [], "deletes": ["a"]}', "BAD_MESSAGE", "'deletes' twice"),
        ('{"requestId": "a", "request_id": "b"}', "BAD_MESSAGE", "both spellings of request_id"),
        ('{"deletes": "abc"}', "BAD_MESSAGE", "deletes"),
        ('{"outputs": [{"stored": "a", "value": "b"}]}', "BAD_MESSAGE", "oneof"),
        ('{"nodes": [{"op": {"sort": {}}}]}', "UNKNOWN_OP", "nodes[0].op has the field 'sort'"),
        ('{"output": []}', "UNKNOWN_FIELD", "RunRequest has nodes, inputs, outputs"),
        (tensor('"dtype": "float32"'), "UNKNOWN_ENUM_VALUE", "DTYPE_FLOAT32"),
        (tensor('"floats": [[1]]'), "BAD_MESSAGE", "outputs[0].tensor.floats[0] is a list"),
        (tensor('"floats": [1, true]'), "BAD_MESSAGE", "floats[1] is true"),
        (tensor('"floats": [NaN]'), "BAD_MESSAGE", 'as a string, "NaN"'),
        (tensor('"floats": [1e999]'), "BAD_MESSAGE", "too large for a float"),
        (tensor('"ints": [1.5]'), "BAD_MESSAGE", "use an integer"),
        (tensor('"ints": [9007199254740993.0]'), "BAD_MESSAGE", "may have been rounded"),
        (tensor('"shape": [9007199254740993.0]'), "BAD_MESSAGE", "may have been rounded"),
        (tensor('"uints": [-1]'), "BAD_MESSAGE", "from 0 to"),
        (tensor('"data": "A*AA"'), "BAD_MESSAGE", "base64"),
    ],
)
def test_a_refusal_names_the_cause(body, reason, words):
    with pytest.raises(ts.Error, match=re.escape(words)) as caught:
        decoded(body)
    assert caught.value.reason == reason


def test_brackets_in_text_do_not_count_as_fields():
    text = '\\"[{:' * 200_000
    assert decoded(json.dumps({"deletes": [text]})).deletes == [text]


@pytest.mark.parametrize(
    "body",
    [
        tensor('"floats": [' + "0," * 50_000 + "0]"),
        tensor('"ints": [' + '"300",' * 50_000 + "0]"),
        tensor('"data": "' + "A" * 400_000 + '"'),
        '{"device": "😀' + "x" * 400_000 + '"}',
        '{"outputs": [' + '{"tensor": {"ints": []}},' * 5000 + "{}]}",
        '{"outputs": [' + "{}," * 15_000 + "{}]}",
    ],
    ids=["zeros", "strings", "bytes", "wide text", "tensors", "objects"],
)
def test_the_charge_covers_pythons_memory(body):
    charges, body = [], body.encode()
    tracemalloc.start()
    try:
        json_decode.to_binary(body, pb.RunRequest, charges.append)
        assert tracemalloc.get_traced_memory()[1] < sum(charges)
    finally:
        tracemalloc.stop()
