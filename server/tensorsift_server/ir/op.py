"""`Op`, an entry of the registry: everything that the planner and the interpreter know about an op."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorsift_kernels.view import View
from tensorsift_server.ir.context import Context, Results, Scan
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.ir.values import Fused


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
    #: A literal stays float64, for the op to round.
    QUERY = enum.auto()
    #: Only its shape is read, so it may be any kind of value.
    SHAPE = enum.auto()
    #: An integer scalar, given as an int. To `infer` it is a `Symbol` until it has been computed.
    COUNT = enum.auto()
    #: An integer scalar, given as an int, that must be known when planning.
    AXIS = enum.auto()


class Sharding(enum.Enum):
    """Names an op's sharding rule: how it runs when an operand is partitioned among shards."""

    #: Each shard computes its own elements of the result, from operands that broadcast.
    ELEMENTWISE = enum.auto()
    #: As ELEMENTWISE, but an element can raise an error, so it runs in full whatever part is read.
    CHECKED_ELEMENTWISE = enum.auto()
    #: Each shard scores its own rows.
    SCORE = enum.auto()
    #: Each shard finds its own top k, and the gateway merges them.
    TOPK = enum.auto()
    #: Each shard selects elements with their flat indices or coordinates, which the gateway merges in order.
    COND_TAKE = enum.auto()
    NONZERO = enum.auto()
    #: Each index, or tuple of coordinates, goes to the shard that holds its row.
    GATHER = enum.auto()
    GATHER_ND = enum.auto()
    GATHER_RAGGED = enum.auto()
    SCATTER = enum.auto()
    #: The distinct rows are fetched, and the op runs on them.
    EMBEDDING_BAG = enum.auto()
    #: New rows are partitioned among the shards.
    CONCAT = enum.auto()
    #: Each shard takes the same view of its own part.
    SLICE = enum.auto()
    RESHAPE = enum.auto()
    TRANSPOSE = enum.auto()
    #: A result that is stored sharded is made on the shards.
    FULL = enum.auto()
    #: Each shard reduces its own part, and over the sharded axis, the gateway reduces their results.
    REDUCTION = enum.auto()
    CUMSUM = enum.auto()
    SIZE = enum.auto()
    #: Each shard searches its own keys, and the gateway merges what they find.
    INDEX_OF = enum.auto()
    ISIN = enum.auto()


class Search(NamedTuple):
    """Runs a fused pair of ops as one scan of a table, in place of the reader's `run`."""

    #: `(op, context, results, *operands) -> Scan`, with the scan's outputs allocated but not filled.
    prepare: Callable[..., Scan]
    #: `(op, context, results, scan) -> View`, or a tuple of them, once the scan has run.
    finish: Callable[..., Any]
    #: What can speed the scan of a stored table.
    structure: type[DerivedStructure]


class Fusion(NamedTuple):
    """Lets an op do the work of the op that produces one operand, and get what that op's `defer` gives."""

    operand: str
    #: `(op, producer's message, producer's operand types, *operand types) -> bool`. Plans outlive changes of
    #: extents, so of a shape it may use only the rank, and whether it is empty.
    applies: Callable[..., bool]
    search: Search | None = None


class Derivation(NamedTuple):
    """Lets an op use a derived structure of one operand, when that is a stored tensor."""

    operand: str
    structure: type[DerivedStructure]
    #: `(op, *operand types) -> bool`. Of a shape it may use only the rank.
    applies: Callable[..., bool]
    #: `(op, context, results, structure, *operands) -> View`, or None to leave the work to the op's `run`.
    run: Callable[..., Any]
    #: As `Op.traffic`.
    traffic: Callable[..., int]


def _fused(op: Any, cx: Context, out: Any, *operands: Any) -> Any:
    return Fused(out.dtype, out.shape, op, list(operands))


def _nothing(*_: object) -> int:
    return 0


def always(*_: object) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Op:
    """An op's rules. Each function takes the op's message first and its operands last, in `roles` order."""

    #: The name of its field in the `Op` message.
    name: str
    #: The operand fields of its message. A repeated one gives as many operands as it has.
    roles: dict[str, Role]
    #: `(op, *operands) -> Type`, or a tuple of them. It does all the validation that needs no data.
    infer: Callable[..., Any]
    #: `(op, context, results, *operands) -> View`, or a tuple of them.
    run: Callable[..., Any]
    results: int = 1
    #: Operands that may be absent, or if repeated, empty.
    optional: tuple[str, ...] = ()
    #: `(op, result's type, first operand, *others) -> View | Regions | None`, moving no data.
    #: It is tried when the other operands are on the host, and gets them as arrays.
    as_view: Callable[..., Any] | None = None
    always_view: bool = False
    #: `(op, *operands) -> bool`: whether its view of a dense tensor is always that tensor's first elements,
    #: in order. Such an op can be part of a patch. Of a shape it may use only the rank.
    keeps_prefix: Callable[..., Any] = _nothing
    #: `(op, context, result's type, first operand, *others) -> Overlay`. It is tried when the first operand
    #: is a stored tensor or a patch of one, and the result is stored under that name or only read in part.
    as_patch: Callable[..., Any] | None = None
    #: `(op, result types, *operands) -> PatchSize | None`: a bound on what `as_patch` writes, or None if
    #: these operands rule a patch out.
    patch_size: Callable[..., Any] = _nothing
    #: `(op, result types, *operands) -> int`: a bound on the elements of the first operand that it reads, if
    #: that is what it costs. `run` may then get that operand as an `Overlay`, or as a changed buffer's view.
    reads_part: Callable[..., int] | None = None
    #: Operands that may become `Results.reusable`, in order of preference.
    may_overwrite: tuple[str, ...] = ()
    fusion: Fusion | None = None
    #: `(op, *operand types) -> bool`: whether it can be one instruction of an expression. Its operands may
    #: then be `Term`s, and its `defer` gives one. Of a shape it may use nothing.
    is_elementwise: Callable[..., Any] = _nothing
    #: `(op, context, result's type, *operands)`: what stands for its result when a reader does its work.
    defer: Callable[..., Any] = _fused
    #: `(op, position, *operand types) -> Boost | None`: what it does to the operand at that position, if a
    #: scan could do the same to its scores. Of a shape it may use only the rank.
    as_boost: Callable[..., Any] = _nothing
    derivation: Derivation | None = None
    #: `(op, context, *operands) -> int`: the rows of its first result, if their bound is too loose to
    #: schedule by. It may read any operand but the first, unless that is a count.
    count_rows: Callable[..., int] | None = None
    #: `(op) -> str`: what errors and `explain` call it, if not by its name.
    label: Callable[..., Any] = _nothing
    #: `(op, *operand types) -> bool`: whether a recording of `run` on the CPU can be replayed on other data.
    #: Its Python must read no data, and its kernels' results should change only for bad data.
    is_replayable: Callable[..., Any] = _nothing
    #: Without a rule, a sharded operand is refused.
    sharding: Sharding | None = None
    #: `(op) -> DType`, if the message itself says what dtype its data literals take.
    literal_dtype: Callable[..., Any] = _nothing

    # Estimates in bytes, each `(op, result types, *operand types) -> int`.

    #: The bytes read and written, given dense operands. The default is the size of the operands and results.
    traffic: Callable[..., int] | None = None
    #: A bound on its kernels' scratch.
    scratch: Callable[..., int] = _nothing

    @property
    def structure(self) -> type[DerivedStructure] | None:
        """The kind of derived structure that it can use."""
        user = self.derivation or (self.fusion and self.fusion.search)
        return user.structure if user else None


def view_op(name: str, roles: dict[str, Role], infer: Any, as_view: Any, **traits: Any) -> Op:
    """The entry of an op whose `as_view` always succeeds."""

    def run(op: object, cx: Context, results: Results, x: View, *numbers: int) -> View:
        return cx.copy(as_view(op, results.types[0], x, *numbers))

    return Op(name, roles, infer, run, as_view=as_view, always_view=True, is_replayable=always, **traits)
