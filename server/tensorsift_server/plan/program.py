"""A parsed program: its structure is validated and its names are resolved, whatever its tensors' types.

Every value has a numbered slot. The call's inputs come first.
"""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorsift import Error, InvalidArgument
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2, service_pb2
from tensorsift_server.errors import at_node, prefixed, quoted
from tensorsift_server.ir.op import Op, Role
from tensorsift_server.ir.types import Type, max_elements
from tensorsift_server.ops import OPS
from tensorsift_server.plan.validate import check_count, check_name, read_tensor, reject_unknown

MAX_NODES = 4096
MAX_OPERANDS = 16 * MAX_NODES
LONG_VALUES = 512  # With more slots and operands than this, planning takes over a few milliseconds.
_LISTED_BYTES = 24  # The parsed request's memory for each number of a readable list.
MAX_TTL_SECONDS = 100 * 365 * 24 * 3600
LATEST_TIME = 253_402_214_400  # The last day that a protobuf Timestamp can hold.


class Node(NamedTuple):
    """One op of a program, with its operands and outputs resolved to slots."""

    position: int
    op: Op
    message: Any
    #: For each operand: its field, its role, and its slot, or None if it is absent.
    fields: tuple[str, ...]
    roles: tuple[Role, ...]
    operands: tuple[int | None, ...]
    outputs: tuple[int, ...]

    def __str__(self) -> str:
        return f"node {self.position} ({self.op.label(self.message) or self.op.name})"

    def locate(self, error: Error) -> Error:
        """A copy of `error` that carries and names this node."""
        return at_node(error, self.position, self)


class Constant(NamedTuple):
    """A tensor that is given inline in the program."""

    type: Type
    data: bytes | Array
    literal: bool


class Expiry(NamedTuple):
    """When a write's tensor is to be deleted: `ttl` seconds after its commit, at a Unix time, or never."""

    ttl: float = 0
    at: float | None = None

    def unix_time(self) -> float | None:
        return time.time() + self.ttl if self.ttl else self.at


class Write(NamedTuple):
    """Stores the value of a slot under a name."""

    name: str
    slot: int
    #: None if the request does not say.
    expiry: Expiry | None
    create_only: bool
    sharded: bool


class ReadWriteSet(NamedTuple):
    """The stored names that a call reads and writes. Locking and authorisation both use it."""

    read: frozenset[str]
    written: frozenset[str]


class Program:
    """The nodes, outputs, writes and deletes of a call. Calls with the same bytes share one."""

    def __init__(self, encoded: bytes, input_names: Sequence[str]) -> None:
        """`encoded` is a `RunRequest` with only its nodes, outputs, writes and deletes."""
        request = service_pb2.RunRequest.FromString(encoded)
        check_count("nodes", request.nodes, MAX_NODES)
        check_count("deletes", request.deletes)
        self.encoded = encoded
        self.slots = self._operand_count = 0
        self.constants: dict[int, Constant] = {}
        self.stored: dict[str, int] = {}
        self._named: dict[str, int] = {}
        for name in input_names:
            self._define(name)
        self.nodes = [self._node(position, node) for position, node in enumerate(request.nodes)]
        request.ClearField("nodes")
        reject_unknown(request)
        self.outputs = [self._slot(operand, f"outputs[{at}]") for at, operand in enumerate(request.outputs)]
        self.writes = [self._write(write) for write in request.writes]
        self.deletes = [check_name(name) for name in request.deletes]
        self._read_write_set = ReadWriteSet(frozenset(self.stored), _distinct(self.writes, self.deletes))
        #: The names whose new value is computed from their old one.
        self.updated = self._updated_names()
        #: The slots that give some op its k, axis or bound. A plan depends on those that are sources.
        self.const_slots = {
            slot
            for node in self.nodes
            for role, slot in zip(node.roles, node.operands, strict=True)
            if slot is not None and role in (Role.COUNT, Role.AXIS)
        }
        self.is_long = self.slots + self._operand_count > LONG_VALUES
        #: An estimate of its memory, and of the memory of one plan of it.
        self.nbytes = 4096 + 3 * len(encoded) + 512 * (self.slots + self._operand_count)
        for declared, data, _ in self.constants.values():
            self.nbytes += len(data) + (
                0 if isinstance(data, bytes) else _LISTED_BYTES * max_elements(declared)
            )
        self.nbytes += sum(map(len, input_names))

    def read_write_set(self, guarded: Iterable[str]) -> ReadWriteSet:
        """The names that it reads and writes. The `guarded` names, whose etags are checked, count as read."""
        read, written = self._read_write_set
        return ReadWriteSet(read.union(guarded), written) if guarded else self._read_write_set

    def _updated_names(self) -> frozenset[str]:
        candidates = [write for write in self.writes if write.name in self.stored]
        #: For each slot, a bit for each candidate whose stored value it depends on.
        sources: dict[int | None, int] = {self.stored[w.name]: 1 << bit for bit, w in enumerate(candidates)}
        for node in self.nodes if candidates else ():
            bits = functools.reduce(operator.or_, (sources.get(slot, 0) for slot in node.operands))
            sources.update(dict.fromkeys(node.outputs, bits))
        return frozenset(w.name for bit, w in enumerate(candidates) if sources.get(w.slot, 0) >> bit & 1)

    @functools.cached_property
    def main_op(self) -> str:
        """Its label in metrics and logs: its most significant op. The registry lists ops in that order."""
        present = {node.op.name for node in self.nodes}
        for name in ("score", "topk", *OPS):
            if name in present:
                return name
        return "put" if self.writes else "delete" if self.deletes else "get"

    def _new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _define(self, name: str) -> int:
        if name in self._named:
            raise InvalidArgument("DUPLICATE_NAME", f"two values are named {quoted(name)}; rename one")
        if name:
            self._named[name] = self.slots
        return self._new_slot()

    def _slot(self, operand: ops_pb2.Operand, field: str) -> int:
        self._operand_count += 1
        if self._operand_count > MAX_OPERANDS:
            raise InvalidArgument("PROGRAM_TOO_LARGE", f"the call has more than {MAX_OPERANDS} operands")
        source = operand.WhichOneof("source")
        if source == "value":
            if operand.value not in self._named:
                raise InvalidArgument(
                    "DANGLING_NAME",
                    f"{field} is {quoted(operand.value)}; name an input or the output of an earlier node",
                )
            return self._named[operand.value]
        if source == "stored":
            if operand.stored not in self.stored:
                self.stored[check_name(operand.stored)] = self._new_slot()
            return self.stored[operand.stored]
        if source is None:
            raise InvalidArgument("MISSING_FIELD", f"{field} is not set; give it a tensor, stored or value")
        try:
            self.constants[self.slots] = Constant(*read_tensor(operand.tensor), not operand.tensor.dtype)
        except Error as error:
            raise prefixed(error, field) from None
        return self._new_slot()

    def _node(self, position: int, node: ops_pb2.Node) -> Node:
        name = node.op.WhichOneof("kind")
        try:
            reject_unknown(node)
            if name is None:
                raise InvalidArgument("MISSING_FIELD", f"there is no op; use one of {', '.join(OPS)}")
            op, message = OPS[name], getattr(node.op, name)
            if len(node.outputs) != op.results:
                raise InvalidArgument(
                    "WRONG_OUTPUT_COUNT",
                    f'it names {len(node.outputs)} outputs; name {op.results}, with "" for any to drop',
                )
            fields, roles, slots = zip(*self._operands(op, message), strict=True)
            return Node(position, op, message, fields, roles, slots, tuple(map(self._define, node.outputs)))
        except Error as error:
            raise at_node(
                error, position, f"node {position} ({name})" if name else f"node {position}"
            ) from None

    def _operands(self, op: Op, message: Any) -> Iterable[tuple[str, Role, int | None]]:
        for field, role in op.roles.items():
            given = getattr(message, field)
            if isinstance(given, ops_pb2.Operand):
                is_absent = field in op.optional and not message.HasField(field)
                yield field, role, None if is_absent else self._slot(given, field)
            elif not given and field not in op.optional:
                raise InvalidArgument("MISSING_FIELD", f"{field} is empty; give it at least one operand")
            else:
                for at, operand in enumerate(given):
                    yield f"{field}[{at}]", role, self._slot(operand, f"{field}[{at}]")

    def _write(self, write: service_pb2.Write) -> Write:
        name = check_name(write.name)
        slot = self._slot(write.value, f"the value of {quoted(name)}")
        return Write(name, slot, _expiry(write), write.create_only, write.sharded)


def _expiry(write: service_pb2.Write) -> Expiry | None:
    if write.HasField("expire_time"):
        at = write.expire_time.seconds + write.expire_time.nanos / 1e9
        if write.HasField("ttl") or not 0 <= at <= LATEST_TIME:
            raise InvalidArgument(
                "BAD_TTL", f"give {quoted(write.name)} either a ttl, or an expire_time from 1970 to 9999"
            )
        return Expiry(at=at)
    if not write.HasField("ttl"):
        return None
    if not 0 <= (ttl := write.ttl.seconds + write.ttl.nanos / 1e9) <= MAX_TTL_SECONDS:
        raise InvalidArgument("BAD_TTL", f"the ttl of {quoted(write.name)} is {ttl} s; use 0 s to 100 years")
    return Expiry(ttl)


def _distinct(writes: list[Write], deletes: list[str]) -> frozenset[str]:
    names: set[str] = set()
    for name in [write.name for write in writes] + deletes:
        if name in names:
            raise InvalidArgument("DUPLICATE_NAME", f"{quoted(name)} is written or deleted twice in one call")
        names.add(name)
    return frozenset(names)
