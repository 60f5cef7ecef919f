"""Lazy expressions, and the subprograms that compute them on one shard or on the gateway.

An expression is computed only when something is selected from it or it is stored. The subprogram then holds
every node that the value depends on, so the ordinary planner fuses and patches it, and shards keep no
temporaries between messages.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tensorsift import Error
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2, service_pb2
from tensorsift_kernels.view import DType, Shape
from tensorsift_server.cluster.protocol import UploadedPart
from tensorsift_server.errors import at_node, site_of
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY
from tensorsift_server.ir.op import Op
from tensorsift_server.plan.program import Node


class Stored(NamedTuple):
    """One version of a stored tensor: a part on a shard, or an unsharded tensor on the gateway."""

    name: str
    etag: str


@dataclass(eq=False, slots=True)
class Constant:
    """An array in the gateway's memory, which becomes an input of each subprogram that reads it."""

    array: Array
    literal: bool = False

    @property
    def dtype(self) -> DType:
        return DTYPE_OF_NUMPY[self.array.dtype]

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def axis(self) -> None:
        return None


@dataclass(eq=False, slots=True)
class OpNode:
    """An op applied to expressions."""

    op: Op
    #: The op's protobuf message, for its attributes. Its operand fields are replaced by `operands`.
    message: Any
    operands: Sequence[Expr | None]
    #: The node of the caller's program that this one implements, and that errors name.
    origin: Node
    #: The order of creation, which is a topological order.
    serial: int = field(default_factory=itertools.count().__next__)

    def results(self) -> list[Expr]:
        return [Computed(self, number) for number in range(self.op.results)]


class Computed(NamedTuple):
    """One result of an `OpNode`."""

    node: OpNode
    number: int


Expr: TypeAlias = Stored | UploadedPart | Constant | Computed


@dataclass(eq=False, slots=True)
class ShardedValue:
    """A tensor that is partitioned along `axis`, as an expression for each shard's part."""

    dtype: DType
    shape: Shape
    axis: int
    #: A part for every shard, including those that have no rows.
    parts: Sequence[Expr]

    @property
    def extent(self) -> int:
        return self.shape[self.axis]


class Subprogram:
    """The encoded program, with its inputs, that computes some outputs and stores some values."""

    def __init__(self, outputs: Sequence[Expr], writes: Mapping[str, Expr]) -> None:
        self.inputs: list[Constant | UploadedPart] = []
        #: The etag of each stored tensor that the program reads.
        self.etags: dict[str, str] = {}
        self._names: dict[Expr, str] = {}
        self._nodes = _ancestors([*outputs, *writes.values()])
        request = service_pb2.RunRequest()
        for position, node in enumerate(self._nodes):
            names = [f"{position}.{number}" for number in range(node.op.results)]
            self._encode_node(getattr(request.nodes.add(outputs=names).op, node.op.name), node)
            self._names.update(zip(node.results(), names, strict=True))
        for expr in outputs:
            self._encode_operand(request.outputs.add(), expr)
        for name, expr in writes.items():
            self._encode_operand(request.writes.add(name=name).value, expr)
        self.encoded = request.SerializeToString()

    def relocate(self, error: Error, suffix: str = "") -> Error:
        """Attribute `error` to the caller's node instead of this program's. `suffix` follows its label."""
        if not (site := site_of(error)):
            return error
        origin = self._nodes[site.position].origin
        return at_node(error, origin.position, f"{origin}{suffix}")

    def _encode_node(self, message: Any, node: OpNode) -> None:
        message.CopyFrom(node.message)
        operands = iter(node.operands)
        for name in node.op.roles:
            target = getattr(message, name)
            if not isinstance(target, ops_pb2.Operand):  # A repeated field takes the remaining operands.
                del target[:]
                for expr in filter(None, operands):
                    self._encode_operand(target.add(), expr)
            elif (operand := next(operands)) is not None:
                self._encode_operand(target, operand)

    def _encode_operand(self, operand: ops_pb2.Operand, expr: Expr) -> None:
        if isinstance(expr, Stored):
            operand.stored, self.etags[expr.name] = expr
            return
        if expr not in self._names:
            assert not isinstance(expr, Computed)
            self._names[expr] = str(len(self.inputs))
            self.inputs.append(expr)
        operand.value = self._names[expr]


def _ancestors(exprs: Iterable[Expr]) -> list[OpNode]:
    """The nodes that `exprs` depend on, in topological order. Iterative: a chain can have thousands."""
    found: set[OpNode] = set()
    stack: list[Expr | None] = list(exprs)
    while stack:
        if isinstance(expr := stack.pop(), Computed) and expr.node not in found:
            found.add(expr.node)
            stack += expr.node.operands
    return sorted(found, key=lambda node: node.serial)
