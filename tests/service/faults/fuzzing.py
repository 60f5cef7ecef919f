"""A seeded generator of nearly valid requests, since the parser would reject all random bytes.

A request is a valid random program with some fields changed, or with every extent changed alike, or it is
invented from the schema. It is then wrapped for one of the RPCs, and sometimes has its bytes damaged too.
"""

import math
import random

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

import tensorsift as ts
from tensorsift._calls import _program
from tensorsift._shared.dtypes import DTYPE_OF, code_of
from tensorsift.v1 import ops_pb2
from tensorsift.v1 import service_pb2 as pb
from tensorsift_server.ir.op import Role
from tensorsift_server.ops import OPS
from tests.support.arrays import DTYPES, FLOATS, INTEGERS, awkward, moderate
from tests.support.programs import Builder

PREFIX, SECRET = "t", "secret"  # Valid programs store under the prefix. Damaged ones also name the secret.
MAX_INLINE = 5000
#: None is of middling size, so a program is either quick or too large for the budget.
EXTENTS = [0, 0, 0, 1, 1, 1, 2, 2, 3, 8, 17, 65, 2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**59, 2**62, 2**63 - 1]
INTEGER_VALUES = [
    *range(-4, 9),
    31,
    32,
    33,
    127,
    128,
    255,
    256,
    -129,
    1025,
    *EXTENTS[-7:],
    -(2**31),
    -(2**63),
]
FLOAT_VALUES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    5e-324,
    65520.0,
    1e39,
    2.0**63,
    2.0**64,
    1.7e308,
    math.inf,
    math.nan,
]
TEXT = [
    "",
    "0",
    "1",
    "2",
    "-1",
    "-2",
    "table",
    "t0",
    "t1",
    SECRET,
    "cpu",
    "cuda",
    "cuda:0",
    "cuda:-1",
    "cuda:²",
]
TEXT += [
    "t/../x",
    "t%s{0}",
    "t\0",
    "t\n",
    "té\u202e",
    "t😀",
    "\U0010ffff",
    "t" * 1024,
    "t" * 1025,
    "😀" * 5000,
]
_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: (-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: (-(2**63), 2**63),
    FieldDescriptor.CPPTYPE_UINT32: (0, 2**32),
    FieldDescriptor.CPPTYPE_UINT64: (0, 2**64),
}
_DTYPES_OF = {Role.INDICES: INTEGERS, Role.COUNT: INTEGERS, Role.AXIS: INTEGERS, Role.MASK: DTYPES[:1]}
_SIMPLE_REQUESTS = {
    "GetTensor": pb.GetTensorRequest,
    "ListTensors": pb.ListTensorsRequest,
    "GetServerInfo": pb.GetServerInfoRequest,
}


class _NoServer:
    """A client for `Builder` that stores nothing. `Fuzzer` sends the builder's tensors as a request."""

    def put(self, name, array):
        return ts.Value(name)


def _request(outputs, store):
    program, _ = _program(tuple(outputs), store, (), None, None)
    return pb.RunRequest.FromString(program.request({}))


def _copy(message):
    return type(message).FromString(message.SerializeToString())


def _is_list(message, field):
    return hasattr(getattr(message, field.name), "extend")


def _submessages(message):
    """The message, and every message nested in it."""
    found = [message]
    for part in found:
        for field, value in part.ListFields():
            if field.message_type and not field.message_type.GetOptions().map_entry:
                found += value if _is_list(part, field) else [value]
    return found


def corrupt(chooser, data):
    """`data` with a few bytes changed, added or dropped."""
    data = bytearray(data)
    for _ in range(chooser.choice([1, 1, 2, 4])):
        at, span = chooser.randrange(len(data) + 1), chooser.choice([1, 1, 2, 4, 8, 40])
        match chooser.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + span]
            case 2:
                data[at:at] = chooser.choice([data[at : at + span], chooser.randbytes(span)])
            case 3:
                data[at : at + span] = chooser.choice([b"\0", b"\xff", b"\x7f", b"9"]) * span
            case _ if at < len(data):
                data[at] ^= 1 << chooser.randrange(8)
    return bytes(data)


class Fuzzer:
    """An endless iterable of calls: a method's name, and the messages to send to it."""

    def __init__(self, seed):
        self.chooser, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick = self.chooser.choice

    def chance(self, probability):
        return self.chooser.random() < probability

    def __iter__(self):
        while True:
            setup, valid = self.valid_program()
            yield "Run", [setup.SerializeToString()]
            for _ in range(12):
                yield self.wrap(self.mutate(valid))
            for _ in range(3):
                extents = dict(
                    zip(self.chooser.sample([1, 2, 3, 4, 5, 6, 8], 3), self.extents(), strict=True)
                )
                yield "Run", [self.with_extents(setup, extents).SerializeToString()]
                yield self.wrap(self.with_extents(valid, extents))
            for _ in range(12):
                yield self.wrap(self.invent())
            method = self.pick(list(_SIMPLE_REQUESTS))
            yield method, self.encode([self.mutate(_SIMPLE_REQUESTS[method]())])

    def extents(self):
        """Three extents, at most one of them huge: two would nearly always overflow, and be refused early."""
        return [self.pick(EXTENTS), *self.chooser.choices(EXTENTS[:-7], k=2)]

    def valid_program(self):
        """A request that stores some tensors, and one that uses them."""
        builder = Builder(self.rng, _NoServer(), self.pick(DTYPES + FLOATS), self.chance(0.7))
        builder.ops += ["op_embedding_bag", "op_score", "op_where_grad"] * 4  # Few tensors suit them.
        outputs, writes = builder.program(self.pick([1, 2, 3, 6]))
        store = {PREFIX + name.removeprefix(PREFIX): pair.lazy for name, pair in writes.items()}
        return _request([], builder.stored), _request([pair.lazy for pair in outputs], store)

    def mutate(self, message):
        message = _copy(message)
        for _ in range(self.pick([1, 1, 1, 2, 3])):
            parts = _submessages(message)
            kind = self.pick(sorted({part.DESCRIPTOR.name for part in parts}))
            if self.chance(0.3):  # New tensor contents make indices and offsets wrong.
                tensors = [part for part in parts if part.DESCRIPTOR.name == "Tensor"]
                if tensors and self.fill(self.pick(tensors)):
                    continue
            self.mutate_field(self.pick([part for part in parts if part.DESCRIPTOR.name == kind]))
        return message

    def mutate_field(self, message):
        """Give one field another value."""
        if not message.DESCRIPTOR.fields:
            return
        field = self.pick(list(message.DESCRIPTOR.fields))
        current = getattr(message, field.name)
        if self.chance(0.1):
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            current[self.pick(TEXT)] = self.pick(TEXT)
        elif _is_list(message, field):
            if current and self.chance(0.3):
                current.extend([self.pick(current)] * self.pick([1, 1, 33]))
            elif current and self.chance(0.3):
                del current[self.chooser.randrange(len(current))]
            elif field.message_type:
                self.mutate_field(current.add())
            elif current and self.chance(0.7):
                current[self.chooser.randrange(len(current))] = self.value(field)
            else:
                current.append(self.value(field))
        elif field.message_type:
            current.SetInParent()
            self.mutate_field(current)
        else:
            setattr(message, field.name, self.value(field))
        if field.name in ("tensor", "dtype", "shape", "data") and self.chance(0.8):
            tensor = current if field.name == "tensor" else message
            if tensor is not None and getattr(tensor, "DESCRIPTOR", field).name == "Tensor":
                self.fill(tensor)

    def value(self, field):
        if field.enum_type:
            return self.pick([*field.enum_type.values_by_number] * 5 + [-1, 99])
        if field.cpp_type in _RANGES:
            low, high = _RANGES[field.cpp_type]
            return (self.pick(INTEGER_VALUES if self.chance(0.5) else [-1, 0, 0, 1, 2]) - low) % (
                high - low
            ) + low
        if field.type == field.TYPE_BYTES:
            return self.chooser.randbytes(self.pick([0, 1, 8, 9]))
        if field.type == field.TYPE_DOUBLE:
            return self.pick(FLOAT_VALUES) * self.pick([1, 1, -1])
        return self.pick(TEXT) if field.type == field.TYPE_STRING else self.chance(0.7)

    def fill(self, tensor):
        """Fill the tensor with as many elements as its shape says. Returns False if they are too many."""
        count = math.prod(tensor.shape)
        if not 0 <= count <= MAX_INLINE or tensor.dtype not in DTYPE_OF:
            return False
        array = self.pick([moderate, moderate, awkward])(self.rng, DTYPE_OF[tensor.dtype], count)
        tensor.data = bytes(array.nbytes) if self.chance(0.4) else array.tobytes()  # Zero is a valid index.
        return True

    def with_extents(self, request, extents):
        """The request with its extents replaced. Tensors too large to send become broadcasts of a scalar."""
        request = _copy(request)
        for part in _submessages(request):
            for name in ("shape", "extents"):
                if shape := getattr(part, name, None):
                    shape[:] = [extents.get(extent, extent) for extent in shape]
        for at, named in reversed(list(enumerate(request.inputs))):
            tensor = named.tensor
            is_whole = len(tensor.data) == math.prod(tensor.shape) * DTYPE_OF[tensor.dtype].itemsize
            if not (is_whole or self.fill(tensor)):
                request.nodes.insert(0, self.broadcast(tensor, named.name))
                del request.inputs[at]
        return request

    def broadcast(self, tensor, name):
        full = {
            "shape": tensor.shape,
            "dtype": tensor.dtype,
            "value": {"tensor": {"ints": [self.pick([0, 1])]}},
        }
        return ops_pb2.Node(op={"full": full}, outputs=[name])

    def invent(self):
        """A few ops whose operands draw on the same extents and dtype, so that they often agree."""
        request, names = pb.RunRequest(), []
        extents, dtype = self.extents(), self.pick(DTYPES + FLOATS * 2)
        common = [self.pick(extents) for _ in range(self.pick([1, 1, 2, 2, 2, 3, 3, 4]))]
        if self.chance(0.05):
            common += [1] * (32 - len(common))

        def shape():
            other = [self.pick([*extents, 1, 2]) for _ in range(self.pick([0, 1, 1, 2]))]
            return self.pick([common, common, common[1:], common[:1], other, other, common[:-1] + other])

        def operand(target, role, is_first):
            if names and self.chance(0.8 if is_first else 0.1):
                target.value = self.pick(names)
                return
            tensor = target.tensor
            tensor.dtype = code_of(self.pick(DTYPES if self.chance(0.05) else _DTYPES_OF.get(role, [dtype])))
            tensor.shape[:] = [] if role in (Role.COUNT, Role.AXIS) else common if is_first else shape()
            if self.chance(0.1) and math.prod(tensor.shape) < 20:
                field = tensor.DESCRIPTOR.fields_by_name[self.pick(["floats", "ints", "uints", "bools"])]
                getattr(tensor, field.name).extend(self.value(field) for _ in range(math.prod(tensor.shape)))
                tensor.dtype *= self.chance(0.3)
            elif not self.fill(tensor):
                request.nodes.append(self.broadcast(tensor, f"full{len(request.nodes)}"))
                target.value = request.nodes[-1].outputs[0]

        for _ in range(self.pick([1, 1, 2, 2, 3])):
            op, node = self.pick(list(OPS.values())), ops_pb2.Node()
            message = getattr(node.op, op.name)
            for field in message.DESCRIPTOR.fields:
                current, role = getattr(message, field.name), op.roles.get(field.name)
                if (
                    field.name in op.optional or (op.name, field.name) == ("reduction", "dtype")
                ) and self.chance(0.6):
                    continue
                if role:
                    several = _is_list(message, field)
                    for target in (
                        [current.add() for _ in range(self.pick([1, 2, 3]))] if several else [current]
                    ):
                        operand(target, role, field.number == 1)
                elif field.name == "shape" or isinstance(current, ops_pb2.Shape):
                    getattr(current, "extents", current).extend(shape() or [1])
                elif field.name == "subscripts":
                    for _ in range(self.pick([1, 2])):
                        self.mutate_field(current.add())
                elif field.name == "axes":
                    current.extend(self.rng.permutation(len(common)).tolist())
                elif field.name == "over":
                    current.axes.extend(self.rng.permutation(len(common))[: self.pick([0, 1, 2])].tolist())
                elif field.name in ("k", "dtype", "relation", "function") or self.chance(0.4):
                    setattr(message, field.name, self.value(field))
            node.outputs.extend(f"{len(request.nodes)}.{result}" for result in range(op.results))
            request.nodes.append(node)
            names = list(node.outputs)
        request.outputs.extend(ops_pb2.Operand(value=name) for name in names if self.chance(0.8))
        if self.chance(0.3):
            request.writes.add(name=self.pick(["table", "t0"]), value={"value": names[0]})
        return request

    def wrap(self, request):
        method = self.pick(["Run"] * 5 + ["RunStream"] * 2 + ["Explain"] * 2 + ["Apply"])
        if method == "Apply" and request.nodes:
            messages = [pb.ApplyRequest(op=self.inline_first_op(request), readable=self.chance(0.5))]
        elif method == "Explain":
            self.take_data(request)
            messages = [pb.ExplainRequest(run=request)]
        elif method == "RunStream":
            chunks = self.take_data(request)
            messages = [pb.RunStreamRequest(header=request), *chunks]
            if self.chance(0.2):
                at = self.chooser.randrange(len(messages))
                messages[at : at + 1] = self.pick([[], [messages[at]] * 2, [self.mutate(messages[at])]])
        else:
            request.readable |= self.chance(0.2)
            method, messages = "Run", [request]
        return method, self.encode(messages)

    def inline_first_op(self, request):
        """The first op, with its inputs written in place."""
        op, tensors = request.nodes[0].op, {named.name: named.tensor for named in request.inputs}
        for part in _submessages(op):
            if isinstance(part, ops_pb2.Operand) and part.value in tensors:
                part.tensor.CopyFrom(tensors[part.value])
        return op

    def take_data(self, request):
        """Mark some inputs as streamed, and return the chunks that would carry them."""
        chunks = []
        for at, named in enumerate(request.inputs):
            if self.chance(0.5):
                data, cut = named.tensor.data, self.pick([0, 1, 7])
                named.streamed, named.tensor.data = True, b""
                chunks += [
                    pb.RunStreamRequest(chunk={"tensor": at, "data": d}) for d in (data[:cut], data[cut:])
                ]
        return chunks

    def encode(self, messages):
        raw = [message.SerializeToString() for message in messages]
        if raw and self.chance(0.08):
            at = self.chooser.randrange(len(raw))
            raw[at] = corrupt(self.chooser, raw[at])
        return raw
