"""The data of a plan: its steps, and the choices recorded for each."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorsift_kernels.view import DType
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.types import Type
from tensorsift_server.ir.values import Boost
from tensorsift_server.plan.program import Node, Program


class Source(NamedTuple):
    """What planning needs to know of an input, a constant or a stored tensor."""

    type: Type
    literal: bool = False
    #: The value of an integer scalar that is some op's k, axis or bound.
    const_value: int | None = None


class Conversion(NamedTuple):
    """Converts the literal in slot `source` to the dtype that one operand needs, into `slot`."""

    source: int
    slot: int
    dtype: DType
    node: Node
    field: str
    #: Whether the dtype was inferred from other literals alone.
    is_guess: bool


class Method(enum.Enum):
    """How a step computes its results."""

    #: The op's `run`, which launches kernels.
    KERNEL = enum.auto()
    #: Not at all: its only reader, or the last step of its expression, does the work.
    FUSED = enum.auto()
    #: One scan of a table, which does the work of this step and of those that are fused into it.
    SEARCH = enum.auto()
    #: The op's `as_view`. If the operands' strides or values allow no view, it falls back to KERNEL.
    VIEW = enum.auto()
    #: The op's `as_patch`. If a patch would cost more than a copy, it falls back to KERNEL.
    PATCH = enum.auto()


@dataclass(slots=True)
class Step:
    """A node, with its types and the planner's choices. It never changes once its plan is made."""

    node: Node
    #: The node's operand slots, with converted literals in place of the originals.
    operands: list[int | None]
    #: The arguments of the op's `infer`, one for each operand, and its results.
    given: list[Any]
    types: tuple[Type, ...]
    #: Positions of the operands that the op gets as Python numbers.
    numbers: list[int]
    #: Whether no operand's extent depends on data. Otherwise `infer` runs again before the launch.
    exact: bool
    #: Whether anything reads each result.
    wanted: tuple[bool, ...] = ()
    method: Method = Method.KERNEL
    #: The node that does the work of a FUSED step, and the node that this step's `Fusion` takes in.
    fused_into: Node | None = None
    fused_from: Node | None = None
    #: If it is FUSED into a SEARCH: the position of its operand that is the scores, and what it does to them.
    boost: tuple[int, Boost] | None = None
    #: The stored name whose derived structure it uses, if that has one.
    derives_from: str | None = None
    #: Whether it is a VIEW of the first elements of a tensor that is being patched.
    is_prefix: bool = False
    #: Whether each of its results is one output of the program, and is used for nothing else.
    is_final: bool = False
    #: Positions of the operands that it may overwrite, if they are dense and have the result's shape.
    overwritable: list[int] = field(default_factory=list)
    #: Slots that nothing reads after this step.
    frees: list[int] = field(default_factory=list)

    @property
    def is_batched(self) -> bool:
        """Whether it is a SEARCH of a stored table. Such a scan may be shared with other calls."""
        return self.method is Method.SEARCH and self.derives_from is not None

    def defer(self, cx: Context, result: Type, operands: list[Any]) -> Any:
        """What stands for the result of a FUSED step."""
        if not self.boost:
            return self.node.op.defer(self.node.message, cx, result, *operands)
        at, boost = self.boost
        scores, other = operands[at], operands[1 - at]
        return scores._replace(operands=[*scores.operands, other], boosts=(*scores.boosts, boost))


@dataclass(slots=True)
class Plan:
    """How to run a program on sources of given types.

    The first extent of each stored tensor is a parameter: no choice depends on it, and `planner.rebind` gives
    it a new value. Only the types and the estimates change then.
    """

    program: Program
    #: The type of each slot.
    types: list[Any]
    #: The slots that start in host memory: inputs, constants and conversions.
    on_host: set[int]
    conversions: list[Conversion]
    #: The steps that run, and those that no output or write depends on.
    steps: list[Step]
    dropped: list[Step] = field(default_factory=list)
    #: For each slot, the slots whose buffers it may alias.
    roots: dict[int, frozenset[int]] = field(default_factory=dict)
    #: Names whose writes are expected to be patches, or only to shorten or reshape the tensor.
    patched: list[str] = field(default_factory=list)
    #: An estimate of the bytes that running it moves.
    traffic: int = 0
    #: The same for each *stage*: the work before, between and after the batched scans. It assumes that
    #: the results of ops that have `count_rows` are small.
    stage_traffic: list[int] = field(default_factory=list)
    #: The first step from which all that is left can overlay before-images, so that commits need not wait.
    parks_from: int = 0
    #: An estimate of the most traffic that a commit may have to wait for.
    held_traffic: int = 0
    #: The bytes of the outputs whose shapes are known.
    known_output_bytes: int = 0
    #: The size of the largest result whose shape is known, virtual or not, and its node.
    largest: tuple[int, Node | None] = (0, None)
