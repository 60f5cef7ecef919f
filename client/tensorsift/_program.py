"""Encodes lazy values as a `RunRequest`."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tensorsift._shared import wire
from tensorsift._values import Fields, Input, Message, Node, Source
from tensorsift.v1 import service_pb2

INLINE_BYTES = 1 << 20  # Beyond this, chunks are faster than one message, and take less memory.
BULK_BYTES = 64 << 10  # Over a network, a larger request would delay the small calls behind it.

#: An operand: a stored tensor's name, or the number of an input (from -1 down) or a result (from 0 up).
_Reference = str | int


class Program:
    """The nodes and inputs that some outputs and writes depend on.

    Protobuf merges concatenated messages. So a request is the program's structure (nodes, outputs and
    writes), whose encoding is cached, followed by the inputs and fields that change from call to call.
    """

    def __init__(self, outputs: Sequence[Source], writes: Sequence[tuple[Fields, Source]]) -> None:
        self.inputs: list[Input] = []
        self.input_bytes = self._results = 0
        self._input_numbers: dict[int, int] = {}
        self._first_results: dict[Node, int] = {}
        self._nodes: list[tuple[Any, ...]] = []
        #: For each input, what a prepared program fixes: all but its first extent, if its length gives that.
        self._input_types: list[Hashable] = []
        if writes or len(outputs) > 1:  # The nodes' inputs are numbered first.
            self._references(
                [root for root in (*outputs, *(source for _, source in writes)) if isinstance(root, tuple)]
            )
        returned = self._references(outputs)
        written = (
            tuple([(fields, *self._references([source])) for fields, source in writes]) if writes else ()
        )
        self.structure: bytes = _encode(tuple(self._nodes), returned, written)
        #: The same for all the calls that can share a prepared program.
        self.key: Hashable = self.structure, *self._input_types

    def request(self, fields: dict[str, Any], inline_bytes: int = INLINE_BYTES) -> bytes:
        """Serialise the `RunRequest`, with these other fields.

        Inputs are inline while they fit in a total of `inline_bytes`. The rest are marked as streamed, and
        `streamed` then has their positions.
        """
        parts = [self.structure]
        self.streamed = []
        for position, source in enumerate(self.inputs):
            array = source.array
            streamed = array.nbytes > inline_bytes
            parts.append(
                _input_head(position, source.literal, source.code, array.shape, array.nbytes, streamed)
            )
            if streamed:
                self.streamed.append(position)
            else:
                parts.append(source.to_bytes())
                inline_bytes -= array.nbytes
        if fields:
            parts.append(service_pb2.RunRequest(**fields).SerializeToString())
        return b"".join(parts)

    def input_names(self) -> tuple[str, ...]:
        """The names by which `structure` refers to the inputs."""
        return tuple([str(~position) for position in range(len(self.inputs))])

    def chunks(self) -> Iterator[bytes]:
        """The chunk messages of the inputs that `request` marked as streamed."""
        for position in self.streamed:
            for data in wire.pieces(self.inputs[position].array):
                yield wire.encode_chunk(position, data)

    def _references(self, sources: Sequence[Source]) -> tuple[_Reference, ...]:
        """Add these sources to the program, if they are new, and return how operands refer to them."""
        references: list[_Reference] = []
        for source in sources:
            if isinstance(source, str):
                references.append(source)
            elif isinstance(source, tuple):
                if source[0] not in self._first_results:
                    self._add_nodes(source[0])
                references.append(self._first_results[source[0]] + source[1])
            else:
                array = source.array
                if (number := self._input_numbers.get(id(array))) is None:  # Sent once, however many read it.
                    number = self._input_numbers[id(array)] = ~len(self.inputs)
                    self.inputs.append(source)
                    self.input_bytes += array.nbytes
                    row = array.shape[1:]
                    self._input_types.append(
                        (source.code, source.literal, array.ndim, array.shape if 0 in row else row)
                    )
                references.append(number)
        return tuple(references)

    def _add_nodes(self, last: Node) -> None:
        """Add a node after those that it reads, without recursion: a chain can be thousands long."""
        stack, done = [last], self._first_results
        while stack:
            node, depth = stack[-1], len(stack)
            for source in node.operands[::-1]:
                if isinstance(source, tuple) and source[0] not in done:
                    stack.append(source[0])
            if len(stack) == depth and stack.pop() not in done:
                self._nodes.append(
                    (node.op, node.roles, self._references(node.operands), node.fields, node.results)
                )
                done[node] = self._results
                self._results += node.results


@functools.lru_cache(maxsize=1024)
def _input_head(
    position: int, literal: bool, code: Any, shape: tuple[int, ...], nbytes: int, streamed: bool
) -> bytes:
    """The encoding of an item of `RunRequest.inputs`, up to where its data begins."""
    inline = 0 if streamed else nbytes
    tensor = wire.tensor_head(code, shape, inline)
    head = service_pb2.Input(name=str(~position), literal=literal, streamed=streamed).SerializeToString()
    head += wire.field_head(service_pb2.Input.TENSOR_FIELD_NUMBER, len(tensor) + inline) + tensor
    return wire.field_head(service_pb2.RunRequest.INPUTS_FIELD_NUMBER, len(head) + inline) + head


@functools.lru_cache(maxsize=256)
def _encode(
    nodes: tuple[tuple[Any, ...], ...],
    outputs: tuple[_Reference, ...],
    writes: tuple[tuple[Fields, _Reference], ...],
) -> bytes:
    request, next_name = service_pb2.RunRequest(), 0
    for op, roles, operands, fields, results in nodes:
        message = _to_protobuf_argument(Message(fields))
        for role, operand in zip(roles, map(_operand, operands), strict=True):
            if (op, role) in (("concat", "values"), ("slice", "bounds")):
                message.setdefault(role, []).append(operand)
            else:
                message[role] = operand
        request.nodes.add(op={op: message}, outputs=map(str, range(next_name, next_name + results)))
        next_name += results
    for output in outputs:
        request.outputs.add(**_operand(output))
    for fields, value in writes:
        request.writes.add(value=_operand(value), **_to_protobuf_argument(Message(fields)))
    return request.SerializeToString()


def _operand(reference: _Reference) -> dict[str, str]:
    return {"stored": reference} if isinstance(reference, str) else {"value": str(reference)}


def _to_protobuf_argument(field: Any) -> Any:
    """A field's value as the dicts and lists that protobuf's constructors take."""
    if isinstance(field, Message):
        return {name: _to_protobuf_argument(value) for name, value in field}
    return [_to_protobuf_argument(item) for item in field] if isinstance(field, tuple) else field
