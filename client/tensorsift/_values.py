"""Lazy values: the nodes of a program that has not been sent yet."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, Protocol, SupportsIndex, TypeAlias

import numpy as np

from tensorsift._arguments import bad_argument, check_integer
from tensorsift._arrays import to_array
from tensorsift._errors import InvalidArgument, Misuse
from tensorsift._shared.dtypes import CODE_OF, DTYPE_OF, Array, code_of
from tensorsift.v1 import ops_pb2, tensor_pb2

_MAX_RANK = 32


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class SupportsArray(Protocol):
    def __array__(self) -> Any: ...


#: Anything that an op takes as a tensor.
Operand: TypeAlias = "Value | SupportsDLPack | SupportsArray | float | list[Any] | tuple[Any, ...] | range"

#: The fields of a message, hashable so that a program's encoding can be cached.
Fields: TypeAlias = tuple[tuple[str, Any], ...]


class Message(Fields):
    """The fields of a nested message. The type tells it from a plain tuple, which is a repeated field."""


class Node:
    """One op of a program.

    `roles` names the field of the op's message that each operand goes in, and repeats a name for a repeated
    field. `fields` has the message's other fields, and `results` is the number of outputs.
    """

    __slots__ = ("fields", "op", "operands", "results", "roles")

    def __init__(self, op: str, roles: tuple[str, ...], operands: Any, fields: Fields, results: int) -> None:
        self.op = op
        self.roles = roles
        self.operands = list(map(as_source, operands))
        self.fields = fields
        self.results = results


class Input:
    """An array that is sent with the call. A NumPy array is not copied or read until the call is made."""

    __slots__ = ("array", "code", "literal")

    def __init__(self, operand: Any) -> None:
        self.array: Array
        if type(operand) is np.ndarray and (code := CODE_OF.get(operand.dtype)):
            self.array, self.literal, self.code = operand, False, code
        else:
            self.array, self.literal = to_array(operand)
            self.code = code_of(self.array.dtype)

    def to_bytes(self) -> bytes:
        """Its elements, little-endian and in row-major order."""
        return (self.array if self.array.dtype.isnative else self.array.byteswap()).tobytes()


#: Where a value comes from: a stored tensor's name, an input, or a node and the index of one of its results.
Source: TypeAlias = str | Input | tuple[Node, int]


def as_source(operand: Any) -> Source:
    return operand._source if isinstance(operand, Value) else Input(operand)


def build(op: str, operands: dict[str, Any], **fields: Any) -> Value:
    """Create a node with one result, and return that result."""
    return Value((Node(op, tuple(operands), operands.values(), tuple(fields.items()), 1), 0))


def build_pair(op: str, operands: dict[str, Any], **fields: Any) -> tuple[Value, Value]:
    """Create a node with two results, and return both."""
    node = Node(op, tuple(operands), operands.values(), tuple(fields.items()), 2)
    return Value((node, 0)), Value((node, 1))


class Selection(NamedTuple):
    """The result of `topk` or `cond_take`: the selected elements and their indices.

    Both fields are lazy values. `Client.run` returns a `Selection` whose fields are arrays.
    """

    values: Value
    indices: Value

    def __repr__(self) -> str:
        return tuple.__repr__(self)


def check_integers(label: str, argument: Any, bits: int = 64) -> tuple[int, ...]:
    is_list = (
        isinstance(argument, Iterable)
        and getattr(argument, "ndim", None) != 0
        and not isinstance(argument, Value)
    )
    return tuple(
        check_integer(f"an item of {label}", number, bits) for number in (argument if is_list else [argument])
    )


_Operator: TypeAlias = "Callable[[Value, Operand], Value]"


def _operator(function: int) -> tuple[_Operator, _Operator]:
    """A binary operator's method, and its reflected one."""
    return (
        lambda x, y: build("binary", {"x": x, "y": y}, function=function),
        lambda y, x: build("binary", {"x": x, "y": y}, function=function),
    )


class Value:
    """A lazy tensor, which the server computes or reads when it is passed to `Client.run` or `Client.put`.

    Comparisons, `+ - * /`, `& | ^ ~ << >>`, `abs`, `.T`, `.reshape` and subscripts build more values. Nothing
    is downloaded implicitly: `bool(value)` and `np.asarray(value)` raise `TypeError`.

    >>> x = c.put("x", np.array([3, -8, 5, 1]))
    >>> c.run((abs(x) > 2) & (x != 5), x[::-2])
    (array([ True,  True, False, False]), array([ 1, -8]))
    >>> c.run(x[x > 2], x[[3, 0]], x.reshape(2, 2).T[0])
    (array([3, 5]), array([1, 3]), array([3, 5]))
    """

    __slots__ = ("_source",)
    __array_ufunc__ = None  # Makes NumPy defer `array & value` to this class's reflected operators.
    __pandas_priority__ = 5000  # The same for pandas, whose highest is 4000.
    __hash__ = object.__hash__

    def __init__(self, source: Source) -> None:
        self._source = source

    def __repr__(self) -> str:
        source = self._source
        return f"<Value of {source[0].op if isinstance(source, tuple) else repr(source)}>"

    def _refuse_conversion(self, *_: Any, **__: Any) -> NoReturn:
        message = "a value is lazy: fetch it with client.run(value), and combine masks with & | ~"
        raise Misuse("BAD_OPERAND", message)

    __bool__ = __iter__ = __array__ = __len__ = __int__ = __float__ = _refuse_conversion

    def _compare(self, other: Operand, relation: int) -> Value:
        if isinstance(other, int) and abs(other) > sys.float_info.max:
            other = np.inf if other > 0 else -np.inf
        return build("compare", {"x": self, "y": other}, relation=relation)

    def __lt__(self, other: Operand) -> Value:
        return self._compare(other, ops_pb2.RELATION_LESS)

    def __le__(self, other: Operand) -> Value:
        return self._compare(other, ops_pb2.RELATION_LESS_EQUAL)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(other, ops_pb2.RELATION_GREATER)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(other, ops_pb2.RELATION_GREATER_EQUAL)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare(other, ops_pb2.RELATION_EQUAL)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare(other, ops_pb2.RELATION_NOT_EQUAL)

    __add__, __radd__ = _operator(ops_pb2.BINARY_FUNCTION_ADD)
    __sub__, __rsub__ = _operator(ops_pb2.BINARY_FUNCTION_SUBTRACT)
    __mul__, __rmul__ = _operator(ops_pb2.BINARY_FUNCTION_MULTIPLY)
    __truediv__, __rtruediv__ = _operator(ops_pb2.BINARY_FUNCTION_DIVIDE)
    __and__, __rand__ = _operator(ops_pb2.BINARY_FUNCTION_AND)
    __or__, __ror__ = _operator(ops_pb2.BINARY_FUNCTION_OR)
    __xor__, __rxor__ = _operator(ops_pb2.BINARY_FUNCTION_XOR)
    __lshift__, __rlshift__ = _operator(ops_pb2.BINARY_FUNCTION_SHIFT_LEFT)
    __rshift__, __rrshift__ = _operator(ops_pb2.BINARY_FUNCTION_SHIFT_RIGHT)

    def __neg__(self) -> Value:
        return build("unary", {"x": self}, function=ops_pb2.UNARY_FUNCTION_NEGATE)

    def __invert__(self) -> Value:
        return build("unary", {"x": self}, function=ops_pb2.UNARY_FUNCTION_INVERT)

    def __abs__(self) -> Value:
        return build("abs", {"x": self})

    @property
    def T(self) -> Value:
        """This tensor with its axes reversed."""
        return build("transpose", {"x": self}, axes=())

    def reshape(self, *shape: Any) -> Value:
        """The same as `tensorsift.reshape`. The extents may be one tuple or separate arguments."""
        extents = check_integers("shape", shape[0] if len(shape) == 1 else shape)
        return build("reshape", {"x": self}, shape=extents)

    def __getitem__(self, key: Any) -> Value:
        """Index as NumPy does. At most one subscript may be a tensor, of indices or of bools.

        A slice's start and stop may be lazy integer scalars.
        """
        items = key if isinstance(key, tuple) else (key,)
        advanced = [position for position, item in enumerate(items) if not _is_basic(item)]
        if not advanced:
            bounds: list[Value] = []
            fields = (("subscripts", tuple(Message([_subscript(item, bounds)]) for item in items)),)
            return Value((Node("slice", ("x", *["bounds"] * len(bounds)), [self, *bounds], fields, 1), 0))
        before, after = items[: advanced[0]], items[advanced[0] + 1 :]
        # NumPy counts integers as advanced indices too, and moves their axes first unless all are adjacent.
        group = [position for position, item in enumerate(items) if position in advanced or _is_integer(item)]
        if len(advanced) > 1 or group[-1] - group[0] >= len(group):
            raise InvalidArgument(
                "BAD_SUBSCRIPT",
                "a subscript takes one tensor of indices or one mask, with any integers next to it; "
                "subscript twice, or use gather_nd for coordinates",
            )
        if any(item is ... for item in before):
            axis = -1 - sum(not _is_integer(item) for item in after)
        else:
            axis = sum(not _is_integer(item) for item in before)
        x = self[*before, :, *after] if before or after else self
        # How many axes a lazy mask covers is not known here, and would shift the subscripts after it.
        mask_rank = _MAX_RANK if axis >= 0 and all(item is ... for item in after) else 1
        operands = {"x": x, "indices": _as_key(items[advanced[0]])}
        return build("gather", operands, axis=axis, max_mask_rank=mask_rank)


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, slice) or _is_integer(item)


def _as_key(item: Any) -> Any:
    """The operand for a subscript of indices or a mask. As a literal, a list of bools would become int64."""
    if isinstance(item, Value):
        return item
    if isinstance(item, str | float):
        raise bad_argument(
            "a subscript", item, "an integer, a slice, None, ..., indices or a mask", "BAD_SUBSCRIPT"
        )
    array, is_literal = to_array(item)
    return array.astype(np.int64) if is_literal and not array.size else array


def _subscript(item: Any, bounds: list[Value]) -> tuple[str, Any]:
    """The field of a `Subscript` for one item. A slice's lazy bounds are added to `bounds`."""
    if item is None:
        return "new_axis", True
    if item is ...:
        return "ellipsis", True
    if isinstance(item, slice):
        ends = {"start": item.start, "stop": item.stop, "step": item.step}
        fields = []
        for name, end in ends.items():
            if isinstance(end, Value) and name != "step":
                fields.append((f"{name}_from", len(bounds)))
                bounds.append(end)
            elif end is not None:
                fields.append((name, _clamp(name, end)))
        return "range", Message(fields)
    return "index", check_integer("the index", item)


def _clamp(name: str, end: SupportsIndex) -> int:
    """Clamp a slice's start, stop or step to 64 bits. Python allows them any size."""
    return max(-sys.maxsize, min(end, sys.maxsize)) if isinstance(end, int) else check_integer(name, end)


class Handle(Value):
    """A reference to a stored tensor, with the tensor's metadata as of the call that returned the handle.

    As an operand it is the same as `client[name]`, so it reads the name's current value.

    Attributes:
        name, shape, dtype: The tensor's name, shape and NumPy dtype.
        etag: A version tag, which changes with every write.
        device: Where the tensor is kept: "cpu", "cuda:N" or "shards".
        expires: When the tensor will be deleted, in UTC, or None for never.
        derived: From `stat` and `list`: the bytes of each index that the server keeps of it, by kind.
    """

    __slots__ = ("derived", "device", "dtype", "etag", "expires", "name", "shape")

    def __init__(self, info: tensor_pb2.TensorInfo) -> None:
        super().__init__(info.name)
        self.name: str = info.name
        self.shape: tuple[int, ...] = tuple(info.shape)
        self.dtype: np.dtype[Any] = DTYPE_OF[info.dtype]
        self.etag: str = info.etag
        self.device: str = info.device
        self.derived: dict[str, int] = {own.kind: own.memory_bytes for own in info.derived if own.ready}
        self.expires: datetime.datetime | None = None
        if info.HasField("expire_time"):
            self.expires = info.expire_time.ToDatetime(datetime.UTC)

    def __repr__(self) -> str:
        return f"<Handle {self.name!r}: {self.dtype}{list(self.shape)} on {self.device}>"
