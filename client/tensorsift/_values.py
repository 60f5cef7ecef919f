"""Lazy values: the nodes of a program that has not been sent yet."""

from __future__ import annotations

import datetime
import operator
import sys
from typing import Any, NoReturn, Protocol, SupportsIndex, TypeAlias

import numpy as np

from tensorsift._arrays import to_array
from tensorsift._dtypes import CODE_OF, DTYPE_OF, Array, code_of
from tensorsift._errors import InvalidArgument
from tensorsift.v1 import ops_pb2, tensor_pb2


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


#: Anything that an op takes as a tensor.
Operand: TypeAlias = "Value | SupportsDLPack | np.generic | float | list[Any] | tuple[Any, ...] | range"

#: The fields of a message, hashable so that a program's encoding can be cached.
Fields: TypeAlias = tuple[tuple[str, Any], ...]


class Message(Fields):
    """The fields of a nested message. A plain tuple is a repeated field."""


class Node:
    """An op, with its other fields and its operands: one for each name in `roles`, which may repeat."""

    __slots__ = ("fields", "op", "operands", "results", "roles")

    def __init__(self, op: str, roles: tuple[str, ...], operands: Any, fields: Fields, results: int) -> None:
        self.op = op
        self.roles = roles
        self.operands = [as_source(operand) for operand in operands]
        self.fields = fields
        self.results = results


class Input:
    """An array that travels with the call. It is read when the call is made, and is not copied before."""

    __slots__ = ("array", "code", "key", "literal")

    def __init__(self, operand: Any) -> None:
        self.array: Array
        self.array, self.literal = (operand, False) if type(operand) is np.ndarray else to_array(operand)
        self.code = CODE_OF.get(self.array.dtype) or code_of(self.array.dtype)
        #: The same array is sent once, however many ops read it.
        self.key = id(self.array)


#: A stored tensor's name, an input, or a result of a node.
Source: TypeAlias = str | Input | tuple[Node, int]


def as_source(operand: Any) -> Source:
    return operand._source if isinstance(operand, Value) else Input(operand)


def build(op: str, operands: dict[str, Any], **fields: Any) -> Value:
    """The result of an op that has one."""
    return Value((Node(op, tuple(operands), operands.values(), tuple(fields.items()), 1), 0))


def build_pair(op: str, operands: dict[str, Any], **fields: Any) -> tuple[Value, Value]:
    node = Node(op, tuple(operands), operands.values(), tuple(fields.items()), 2)
    return Value((node, 0)), Value((node, 1))


def integer(what: str, number: Any, bits: int = 64) -> int:
    try:
        whole = operator.index(number)
    except TypeError:
        raise InvalidArgument("BAD_ARGUMENT", f"{what} is {number!r}; use an integer") from None
    if not -(1 << bits - 1) <= whole < 1 << bits - 1:
        raise InvalidArgument("BAD_ARGUMENT", f"{what} is {whole}; use an integer that fits {bits} bits")
    return whole


def checked_name(name: Any) -> str:
    """The server has the rules for names. This refuses only what cannot be sent."""
    if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
        raise InvalidArgument("BAD_NAME", f"the name {name!r} is not text; use a string of Unicode")
    return name


class Value:
    """A tensor that the server will compute or read when a client runs it.

    Comparisons, `&`, `|`, `~`, `abs` and basic slicing build more values. Nothing is downloaded implicitly.

    >>> x = c.put("x", np.array([3, -8, 5, 1]))
    >>> c.run((abs(x) > 2) & (x != 5), x[::-2])
    (array([ True,  True, False, False]), array([ 1, -8]))
    """

    __slots__ = ("_source",)
    __array_ufunc__ = None  # Makes `array & value` come here.
    __hash__ = object.__hash__

    def __init__(self, source: Source) -> None:
        self._source = source

    def __repr__(self) -> str:
        source = self._source
        return f"<Value of {source[0].op if isinstance(source, tuple) else repr(source)}>"

    def _not_here(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a value is lazy: fetch it with client.run(value), and combine masks with & | ~")

    __bool__ = __iter__ = __array__ = _not_here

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

    def __and__(self, other: Operand) -> Value:
        return build("logical_and", {"x": self, "y": other})

    def __or__(self, other: Operand) -> Value:
        return build("logical_or", {"x": self, "y": other})

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Value:
        return build("logical_not", {"x": self})

    def __abs__(self) -> Value:
        return build("abs", {"x": self})

    def __getitem__(self, key: Any) -> Value:
        items = key if isinstance(key, tuple) else (key,)
        return build("slice", {"x": self}, subscripts=tuple(Message([_subscript(item)]) for item in items))


def _subscript(item: Any) -> tuple[str, Any]:
    if item is None:
        return "new_axis", True
    if item is ...:
        return "ellipsis", True
    if isinstance(item, slice):
        ends = {"start": item.start, "stop": item.stop, "step": item.step}
        return "range", Message((name, _clamped(name, end)) for name, end in ends.items() if end is not None)
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return "index", integer("the index", item)
    raise InvalidArgument(
        "BAD_SUBSCRIPT",
        f"a subscript is an integer, a slice, None or ..., not {type(item).__name__}; "
        "use gather for indices and cond_take for a mask",
    )


def _clamped(name: str, end: SupportsIndex) -> int:
    """Python lets a slice's ends be any size."""
    return max(-sys.maxsize, min(end, sys.maxsize)) if isinstance(end, int) else integer(name, end)


class Handle(Value):
    """The operand `client[name]`, with what was true of the tensor when the handle was made."""

    __slots__ = ("device", "dtype", "etag", "expires", "name", "shape")

    def __init__(self, info: tensor_pb2.TensorInfo) -> None:
        super().__init__(info.name)
        self.name: str = info.name
        self.shape: tuple[int, ...] = tuple(info.shape)
        self.dtype: np.dtype[Any] = DTYPE_OF[info.dtype]
        self.etag: str = info.etag
        self.device: str = info.device
        self.expires: datetime.datetime | None = None
        if info.HasField("expire_time"):
            self.expires = info.expire_time.ToDatetime(datetime.UTC)

    def __repr__(self) -> str:
        return f"<Handle {self.name!r}: {self.dtype}{list(self.shape)} on {self.device}>"
