"""Encodes lazy values as a `RunRequest`."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorsift._shared import wire
from tensorsift._values import Fields, Input, Message, Node, Source
from tensorsift.v1 import service_pb2

INLINE_BYTES = 1 << 20  # Beyond this, chunks are faster than one message, and take less memory.

#: An operand: a stored tensor's name, or the number of an input (from -1 down) or a result (from 0 up).
_Reference = str | int


class Program:
    """The nodes and inputs that some outputs and writes depend on.

    Protobuf merges concatenated messages. So a request is the program's structure (nodes, outputs and
    writes), whose encoding is cached, followed by the inputs and fields that change from call to call.
    """

    def __init__(self, outputs: Sequence[Source], writes: Sequence[tuple[Fields, Source]]) -> None:
        self.inputs: list[Input] = []
        self._input_numbers: dict[int, int] = {}
        self._first_results: dict[Node, int] = {}
        nodes = tuple(self._topological_order([*outputs, *(source for _, source in writes)]))
        self.structure: bytes = _encode(
            nodes,
            tuple(map(self._reference, outputs)),
            tuple((fields, self._reference(source)) for fields, source in writes),
        )
        self.input_bytes = sum([source.array.nbytes for source in self.inputs])

    def request(self, fields: dict[str, Any]) -> bytes:
        """Serialise the `RunRequest`, with these other fields.

        Inputs are inline while they fit in a total of `INLINE_BYTES`. The rest are marked as streamed.
        """
        parts, inline_bytes_left = [self.structure], INLINE_BYTES
        self._streamed = []
        for position, source in enumerate(self.inputs):
            array = source.array
            streamed = array.nbytes > inline_bytes_left
            parts.append(
                _input_head(position, source.literal, source.code, array.shape, array.nbytes, streamed)
            )
            if streamed:
                self._streamed.append(position)
            else:
                parts.append((array if array.dtype.isnative else array.byteswap()).tobytes())
                inline_bytes_left -= array.nbytes
        if fields:
            parts.append(service_pb2.RunRequest(**fields).SerializeToString())
        return b"".join(parts)

    def chunks(self) -> Iterator[bytes]:
        """The chunk messages of the inputs that `request` marked as streamed."""
        for position in self._streamed:
            for data in wire.pieces(self.inputs[position].array):
                yield wire.encode_chunk(position, data)

    def _topological_order(self, roots: Iterable[Source]) -> Iterator[tuple[Any, ...]]:
        """Yield each node after those that it reads, without recursion: a chain can be thousands long."""
        done, results = self._first_results, 0
        stack = [root[0] for root in roots if isinstance(root, tuple)][::-1]
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif unvisited := [
                source[0] for source in node.operands if isinstance(source, tuple) and source[0] not in done
            ]:
                stack += reversed(unvisited)
            else:
                operands = tuple(map(self._reference, node.operands))
                yield node.op, node.roles, operands, node.fields, node.results
                done[stack.pop()] = results
                results += node.results

    def _reference(self, source: Source) -> _Reference:
        if isinstance(source, tuple):
            return self._first_results[source[0]] + source[1]
        if isinstance(source, str):
            return source
        if (key := id(source.array)) not in self._input_numbers:  # Sent once, however many ops read it.
            self._input_numbers[key] = ~len(self.inputs)
            self.inputs.append(source)
        return self._input_numbers[key]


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
            if role in ("values", "bounds"):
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
