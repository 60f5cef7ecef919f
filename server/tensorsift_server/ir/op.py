"""An entry of the registry: everything that the planner and the executor know about an op."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorsift_kernels.view import View
from tensorsift_server.ir.context import Context


class Role(enum.Enum):
    """What an operand is for. It decides a literal's dtype, and the form in which `run` gets the operand.

    Unless a role says otherwise, that is a `View` with any strides, or None if the operand is absent.
    """

    #: A literal takes the dtype of the op's other data.
    DATA = enum.auto()
    #: As DATA, but a literal scalar beside a tensor stays a Python number.
    COMPARAND = enum.auto()
    INDICES = enum.auto()
    MASK = enum.auto()
    #: A literal is float32, or float64 beside such data.
    QUERY = enum.auto()
    #: Only its shape is read, so it may be any kind of value.
    SHAPE = enum.auto()
    #: An integer scalar, given as an int. To `infer` it is a `Symbol` until it has been computed.
    COUNT = enum.auto()
    #: An integer scalar, given as an int, that must be known when planning.
    AXIS = enum.auto()


class Sharding(enum.Enum):
    """An op's sharded form: how it runs when an operand's rows are spread over shards."""

    #: Each shard computes its own elements of the result, from operands that broadcast.
    ELEMENTWISE = enum.auto()
    #: As MAP, but an element can fail it, so it runs on every shard whatever is read of it.
    CHECKED_ELEMENTWISE = enum.auto()
    #: Each shard scores its own rows.
    SCORE = enum.auto()
    #: Each shard finds its best, and the best of those are kept.
    TOPK = enum.auto()
    #: Each shard picks elements with their flat indices, or their coordinates, and those are merged in order.
    COND_TAKE = enum.auto()
    NONZERO = enum.auto()
    #: Each index, or tuple of coordinates, goes to the shard that holds its row.
    GATHER = enum.auto()
    GATHER_ND = enum.auto()
    SCATTER = enum.auto()
    #: The distinct rows are fetched, and the op runs on them.
    EMBEDDING_BAG = enum.auto()
    #: New rows are dealt to the shards.
    CONCAT = enum.auto()
    #: Each shard views its part in another way.
    SLICE = enum.auto()
    RESHAPE = enum.auto()
    TRANSPOSE = enum.auto()
    #: A result that is stored sharded is made on the shards.
    FULL = enum.auto()


class Fusion(NamedTuple):
    """Lets an op absorb the producer of one operand, which `run` then gets as an `Fused`."""

    operand: str
    #: `(op, producer's message, producer's operand types, *operand types) -> bool`
    applies: Callable[..., bool]
    #: `(op) -> bool`: whether the two together can end by leaving a scan in `context.scans`.
    is_scan: Callable[..., bool] = lambda _: False


def _nothing(*_: object) -> int:
    return 0


@dataclass(frozen=True, eq=False)
class Op:
    """Each function takes the op's message first, and its operands last, in the order of `roles`."""

    #: Its field in the `Op` message.
    name: str
    #: The operand fields of its message. A repeated one gives as many operands as it has.
    roles: dict[str, Role]
    #: `(op, *operands) -> Type`, or a tuple of them. It does all the validation that needs no data.
    infer: Callable[..., Any]
    #: `(op, context, *operands) -> View`, or a tuple of them.
    run: Callable[..., Any]
    results: int = 1
    optional: tuple[str, ...] = ()
    #: `(op, result's type, first operand, *others) -> View | Regions | None`, moving no data.
    #: It is tried when the other operands are on the host, and gets them as arrays.
    as_view: Callable[..., Any] | None = None
    always_view: bool = False
    #: `(op, context, first operand, *others) -> Patch | None`. It is tried when the first operand is a
    #: stored tensor or a patch of one, and the result is on its way back to that name.
    as_patch: Callable[..., Any] | None = None
    #: Operands that `context.output()` may reuse, in order of preference.
    may_overwrite: tuple[str, ...] = ()
    fusion: Fusion | None = None
    #: Without one, a sharded operand is refused.
    sharding: Sharding | None = None
    #: `(op) -> DType`, if the message itself says what dtype its data literals take.
    literal_dtype: Callable[..., Any] = _nothing

    # Estimates in bytes, each `(op, result types, *operand types) -> int`.

    #: What it reads and writes given dense operands, if that is not simply their size and its results'.
    traffic: Callable[..., int] | None = None
    #: The size of the updates that `as_patch` takes.
    patch_bytes: Callable[..., int] = _nothing
    #: A bound on its kernels' scratch.
    scratch: Callable[..., int] = _nothing


def view_op(name: str, roles: dict[str, Role], infer: Any, as_view: Any, **traits: Any) -> Op:
    """The entry of an op whose `as_view` always succeeds."""

    def run(op: object, cx: Context, x: View) -> View:
        return cx.copy(as_view(op, cx.types[0], x))

    return Op(name, roles, infer, run, as_view=as_view, always_view=True, **traits)
