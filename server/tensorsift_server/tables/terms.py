"""The typed values of `where` and `boost`, and the operations on them.

A value that differs between rows is a lazy `Value`. Any other is computed here, with NumPy.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import tensorsift as ts
from tensorsift._columns import cells_of
from tensorsift._shared.columns import LISTS, NANOSECONDS, Cells, ColumnType, Kind, joined
from tensorsift._shared.dtypes import Array
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_server.tables import fit
from tensorsift_server.tables.layout import Column, Part, Schema, compared_values, hashes_of
from tensorsift_server.tables.times import NANOSECONDS_IN, Moment, parse_moment

#: A bool for each row, or one for all.
Mask: TypeAlias = ts.Value | bool
Relation: TypeAlias = Callable[[Any, Any], Any]

BOOL, FLOAT = ColumnType(Kind.NUMBER, np.dtype(bool)), ColumnType(Kind.NUMBER, np.dtype(np.float64))
_INTEGER, _STRING = ColumnType(Kind.NUMBER), ColumnType(Kind.STRING)
_MOMENT = ColumnType(Kind.TIMESTAMP, NANOSECONDS)
FEW_STRINGS = 5  # Comparing with each of these is faster than a look-up.
_MIRRORED = {
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.gt: operator.lt,
    operator.ge: operator.le,
}


class TermError(Exception):
    """The operands do not suit an operation. The parser adds the position."""


class Term(NamedTuple):
    """The value of an expression."""

    type: ColumnType
    #: For a column, its compared part. For a constant: a number, a string, nanoseconds, or a list's `Cells`.
    value: Any
    #: False where it is null. The value is then undefined.
    valid: Mask = True
    #: For a column of lists.
    spans: ts.Value | None = None

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.value, ts.Value)


NULL = Term(ColumnType(Kind.UNKNOWN), 0, False)


def constant(value: Any) -> Term:
    if value is None:
        return NULL
    if isinstance(value, Cells):
        return Term(ColumnType(Kind.LIST), value)
    if isinstance(value, Moment):
        return Term(_MOMENT, value.nanoseconds)
    if type(value) is int and abs(value) >= 2**1023:
        raise TermError("the number is too large")
    return Term({bool: BOOL, int: _INTEGER, float: FLOAT, str: _STRING}[type(value)], value)


def constant_list(items: list[Term]) -> Term:
    if not all(
        item.is_constant and isinstance(item.valid, bool) and item.type.kind not in LISTS for item in items
    ):
        raise TermError("a list may hold only numbers, strings and params")
    if any(item.type == _MOMENT and abs(item.value) >= 2**63 for item in items):
        raise TermError("a timestamp in this list is out of range; pass the list as one param")
    values = [
        None if not item.valid else np.datetime64(item.value, "ns") if item.type == _MOMENT else item.value
        for item in items
    ]
    return constant(cells_of("the list", values))


def of_column(schema: Schema, column: Column) -> Term:
    if column.type.kind is Kind.UNKNOWN:
        return NULL
    if column.type.shape:
        raise TermError(f"the column holds {column.type}, and an expression takes one value for each row")
    parts = {part: ts.Value(schema.tensor(column, part)) for part in column.parts}
    return Term(
        column.type, parts[column.compared_part], parts.get(Part.VALID, True), parts.get(Part.ITEM_SPANS)
    )


# Masks


def both(x: Mask, y: Mask) -> Mask:
    return (
        (y if x else False) if isinstance(x, bool) else (x if y else False) if isinstance(y, bool) else x & y
    )


def either(x: Mask, y: Mask) -> Mask:
    return (True if x else y) if isinstance(x, bool) else (True if y else x) if isinstance(y, bool) else x | y


def negated(x: Mask) -> Mask:
    return not x if isinstance(x, bool) else ~x


def known_to_be(term: Term, truth: bool) -> Mask:
    """Where a condition has this truth. Where it is null, it has neither."""
    if term.type not in (BOOL, NULL.type):
        raise TermError(
            f"a condition is needed here, and this is {_described(term)}; compare it with something"
        )
    return term is not NULL and both(term.value if truth else negated(term.value), term.valid)


# Arithmetic


def as_float(term: Term) -> Term:
    """A number or a bool as float64, or a timestamp as seconds since 1970."""
    if term.type.kind not in (Kind.NUMBER, Kind.TIMESTAMP, Kind.UNKNOWN):
        raise TermError(f"a number is needed here, and this is {_described(term)}")
    value = (
        np.float64(term.value)
        if term.is_constant
        else term.value
        if term.type == FLOAT
        else ts.cast(term.value, np.float64)
    )
    if term.type.kind is Kind.TIMESTAMP:
        unit = NANOSECONDS_IN[term.type.dtype]
        value = value * (unit // 10**9) if unit >= 10**9 else value / (10**9 // unit)
    return Term(FLOAT, value, term.valid)


def computed(lazy: Callable[..., Any], eager: Callable[..., Any], *operands: Term) -> Term:
    """A function of floats, which is null wherever any operand is."""
    floats = list(map(as_float, operands))
    function = eager if all(term.is_constant for term in floats) else lazy
    with np.errstate(all="ignore"):
        value = function(*(term.value for term in floats))
    return Term(FLOAT, value, functools.reduce(both, (term.valid for term in floats)))


def chosen(condition: Mask, x: Term, y: Term) -> Term:
    """`x` where the condition holds, and `y` elsewhere, as floats."""
    x, y = as_float(x), as_float(y)
    if isinstance(condition, bool):
        return x if condition else y
    valid = (
        True
        if x.valid is True and y.valid is True
        else either(both(condition, x.valid), both(~condition, y.valid))
    )
    return Term(FLOAT, ts.where(condition, x.value, y.value), valid)


def length(term: Term) -> Term:
    if term.type.kind not in LISTS and term is not NULL:
        raise TermError(f"len takes a list, and this is {_described(term)}")
    if term.spans is not None:
        return Term(_INTEGER, term.spans[:, 1] - term.spans[:, 0], term.valid)
    return term if term is NULL else constant(term.value.count)


# Comparisons


def compared(relation: Relation, x: Term, y: Term) -> Term:
    if x is NULL or y is NULL:
        return NULL
    if x.is_constant and not y.is_constant:
        x, y, relation = y, x, _MIRRORED.get(relation, relation)
    x, y = _as_moment(x, y), _as_moment(y, x)
    if (kind := x.type.kind) is not y.type.kind or kind in LISTS:
        advice = "; to look in a list, use `in`" if {kind, y.type.kind} & LISTS else ""
        raise TermError(f"{_described(x)} cannot be compared with {_described(y)}{advice}")
    if kind is Kind.STRING and relation in _MIRRORED:
        raise TermError("strings have no order here; use ==, != or `in`")
    holds: Mask
    if x.is_constant:
        holds = bool(relation(_plain(x.value), _plain(y.value)))
    elif kind is Kind.STRING:
        other = hashes_of(joined([y.value]))[0] if y.is_constant else y.value
        is_equal = _equal_to_any(x.value, [other])
        holds = is_equal if relation is operator.eq else negated(is_equal)
    elif kind is Kind.TIMESTAMP:
        holds = _compared_times(relation, x, y)
    else:
        holds = _compared_numbers(relation, x, y)
    return Term(BOOL, holds, both(x.valid, y.valid))


def _plain(value: Any) -> Any:
    """Python compares its own integers and floats exactly."""
    return value.item() if isinstance(value, np.generic) else value


def _as_moment(term: Term, other: Term) -> Term:
    if other.type.kind is not Kind.TIMESTAMP or term.type != _STRING or not term.is_constant:
        return term
    try:
        return constant(parse_moment(term.value))
    except ValueError as error:
        raise TermError(str(error)) from None


def _equal_to_any(hashes: ts.Value, others: Iterable[Any]) -> Mask:
    low, high = hashes[:, 0], hashes[:, 1]
    found: Mask = False
    for other in others:
        found = either(found, (low == other[..., 0]) & (high == other[..., 1]))
    return found


def _compared_times(relation: Relation, x: Term, y: Term) -> Any:
    if not y.is_constant:
        if x.type.dtype == y.type.dtype:
            return relation(x.value, y.value)
        if NANOSECONDS_IN[x.type.dtype] > NANOSECONDS_IN[y.type.dtype]:
            x, y, relation = y, x, _MIRRORED.get(relation, relation)
        # In the finer unit the other may overflow. It is then beyond every value, as floats show.
        factor = NANOSECONDS_IN[y.type.dtype] // NANOSECONDS_IN[x.type.dtype]
        fits = abs(y.value) <= NO_INDEX // factor
        return ts.where(fits, relation(x.value, y.value * factor), relation(np.int64(0), y.value))
    ticks, rest = divmod(y.value, NANOSECONDS_IN[x.type.dtype])
    if not rest:
        return relation(x.value, ticks)
    if relation not in _MIRRORED:
        return relation is operator.ne
    return x.value <= ticks if relation in (operator.lt, operator.le) else x.value > ticks


def _compared_numbers(relation: Relation, x: Term, y: Term) -> Any:
    if y.is_constant or x.type == y.type:
        return relation(x.value, y.value)
    dtypes = x.type.dtype, y.type.dtype
    if not all(dtype.kind in "biu" for dtype in dtypes):
        return relation(as_float(x).value, as_float(y).value)
    if np.dtype(np.uint64) not in dtypes:
        return relation(ts.cast(x.value, np.int64), ts.cast(y.value, np.int64))
    if x.type.dtype == np.uint64:
        x, y, relation = y, x, _MIRRORED.get(relation, relation)
    return ts.where(
        x.value < 0, bool(relation(-1, 0)), relation(ts.cast(ts.maximum(x.value, 0), np.uint64), y.value)
    )


# Lists


def contained(item: Term, container: Term) -> Term:
    """`item in container`, which is null if it finds nothing and a constant list has a null."""
    if item is NULL or container is NULL:
        return NULL
    if container.type.kind not in LISTS or item.type.kind in LISTS:
        advice = "; for two lists, use overlaps(column, list)" if container.type.kind in LISTS else ""
        raise TermError(
            f"`in` looks for a value in a list, not for {_described(item)} in {_described(container)}{advice}"
        )
    if not item.is_constant:
        if not container.is_constant:
            raise TermError("`in` cannot look for one column in another")
        found = among(item.value, item.type, container.value, "the column")
    else:
        alone = constant_list([item._replace(valid=True)])
        if not container.is_constant:
            return overlapping(container, alone)._replace(valid=both(item.valid, container.valid))
        wanted, possible = fit.comparable(container.value, alone.value.type, "the value")
        same = wanted[possible] == compared_values(alone.value)
        found = bool((same.all(1) if same.ndim > 1 else same).any())
    return Term(BOOL, found, both(item.valid, found if container.value.has_nulls else True))


def overlapping(lists: Term, wanted: Term) -> Term:
    """Whether each row's list has any of a constant list's items."""
    lists, wanted = (wanted, lists) if lists.is_constant else (lists, wanted)
    if lists is NULL or wanted is NULL:
        return NULL
    if lists.spans is None or not isinstance(wanted.value, Cells):
        raise TermError("overlaps takes a column of lists, and a list")
    kind = {Kind.LIST: Kind.UNKNOWN, Kind.INTEGER_LIST: Kind.NUMBER, Kind.STRING_LIST: Kind.STRING}[
        lists.type.kind
    ]
    matches = among(lists.value, ColumnType(kind, lists.type.dtype), wanted.value, "each list")
    if isinstance(matches, bool):
        return Term(BOOL, False, lists.valid)
    before = ts.cumsum(ts.concat([[False], matches]))  # How many items match, before each position.
    at_bounds = ts.gather(before, lists.spans)
    return Term(BOOL, at_bounds[:, 1] > at_bounds[:, 0], lists.valid)


def among(values: ts.Value, own: ColumnType, wanted: Cells, what: str) -> Mask:
    """Whether each of these stored scalars, or hashes, equals any that is wanted."""
    candidates, possible = fit.comparable(wanted, own, what)
    kept: Array = candidates[possible]
    if own.kind is not Kind.STRING:
        return bool(len(kept)) and ts.isin(values, kept)
    if len(kept) <= FEW_STRINGS:
        return _equal_to_any(values, kept)
    return ts.index_of(kept, values) != NO_INDEX


def _described(term: Term) -> str:
    if term.type.kind in LISTS:
        return "a list"
    return "a bool" if term.type == BOOL else f"a {term.type.kind}"
