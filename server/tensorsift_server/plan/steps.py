"""What a plan is made of."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorsift_kernels.view import DType
from tensorsift_server.ir.types import Type
from tensorsift_server.plan.program import Node, Program


class Source(NamedTuple):
    """All that a plan depends on in an input, a constant or a stored tensor."""

    type: Type
    literal: bool = False
    #: The value of an integer scalar that is some op's k or axis.
    const_value: int | None = None


class Conversion(NamedTuple):
    """A literal, given the dtype that one use of it calls for."""

    source: int
    slot: int
    dtype: DType
    node: Node
    field: str
    #: Whether only other literals chose that dtype.
    is_guess: bool


@dataclass(slots=True)
class Step:
    """A node, and what has been decided about it."""

    node: Node
    #: The node's operands, with converted literals in place of the originals.
    operands: list[int | None]
    #: What `infer` was given for each operand, and what it gave.
    given: list[Any]
    types: tuple[Type, ...]
    #: Positions of the operands that the op gets as Python numbers.
    numbers: list[int]
    #: Whether `given` holds no symbol, so that `types` needs no second look before the launch.
    exact: bool
    wanted: tuple[bool, ...] = ()
    #: The step that computes this one's result for itself.
    fused_into: "Step | None" = field(default=None, repr=False)
    #: Whether it leaves its scan of a stored table to the executor, which may merge it with others.
    shares_scan: bool = False
    try_view: bool = False
    try_patch: bool = False
    #: Positions of the operands that it may overwrite, if their layout turns out to allow it.
    overwritable: list[int] = field(default_factory=list)
    #: Slots that nothing reads after it.
    frees: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Plan:
    program: Program
    #: The type of each slot.
    types: list[Any]
    #: The slots that start in host memory: inputs, constants and conversions.
    on_host: set[int]
    conversions: list[Conversion]
    #: Only those that something depends on.
    steps: list[Step]
    dropped: list[Step] = field(default_factory=list)
    #: The slots whose memory each slot may share.
    roots: dict[int, frozenset[int]] = field(default_factory=dict)
    #: Names whose writes are expected to be patches, or to change no element.
    patched: list[str] = field(default_factory=list)
    #: Roughly the bytes that running it moves.
    traffic: int = 0
    #: The part of that which shared scans move. They are jobs of their own.
    scan_traffic: int = 0
    #: The size of the largest result that is known already, virtual or not, and its node.
    largest: tuple[int, Node | None] = (0, None)
