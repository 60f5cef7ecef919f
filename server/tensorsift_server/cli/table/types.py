"""Chooses a column's type: from the flag `--type`, or as the one that holds every batch of its values."""

import re
from typing import NamedTuple

import click
import numpy as np

from tensorsift._shared.columns import DAYS, LISTS, MICROSECONDS, NANOSECONDS, ColumnType, Kind
from tensorsift._shared.dtypes import NAMES
from tensorsift_server.tables.times import NANOSECONDS_IN

_NAMED = {
    "string": ColumnType(Kind.STRING),
    "date": ColumnType(Kind.TIMESTAMP, DAYS),
    "timestamp": ColumnType(Kind.TIMESTAMP, MICROSECONDS),
    "timestamp[us]": ColumnType(Kind.TIMESTAMP, MICROSECONDS),
    "timestamp[ns]": ColumnType(Kind.TIMESTAMP, NANOSECONDS),
    "list of strings": ColumnType(Kind.STRING_LIST),
    **{f"list of {name}": ColumnType(Kind.INTEGER_LIST, np.dtype(name)) for name in NAMES if "int" in name},
}
_NUMBERS = re.compile(rf"({'|'.join(NAMES)})(?:\[(\d{{1,9}}(?:, *\d{{1,9}})*)\])?")


class Override(NamedTuple):
    type: ColumnType
    #: Whether only the dtype was given, so that the values decide the shape.
    takes_shape: bool = False


def parse_override(text: str) -> tuple[str, Override]:
    column, _, name = text.rpartition("=")
    if column and name in _NAMED:
        return column, Override(_NAMED[name])
    if column and (found := _NUMBERS.fullmatch(name)):
        shape = tuple(map(int, found[2].split(","))) if found[2] else ()
        return column, Override(ColumnType(Kind.NUMBER, np.dtype(found[1]), shape), not shape)
    accepted = "string, date, timestamp, float32, 'float32[384]', 'list of strings' or 'list of int64'"
    raise click.BadParameter(f"{text!r} is not COLUMN=TYPE, with a type such as {accepted}")


def widened(old: ColumnType, new: ColumnType) -> ColumnType:
    """The type for values of both. If there is none it is `old`, and a later error names the row."""
    if old.kind is Kind.UNKNOWN or (old.kind is Kind.LIST and (new.kind in LISTS or new.shape)):
        return new
    if old.kind is Kind.TIMESTAMP is new.kind:
        return old._replace(
            dtype=min(old.dtype, new.dtype, key=NANOSECONDS_IN.__getitem__), zone=old.zone or new.zone
        )
    if {old.kind, new.kind} <= {Kind.NUMBER, Kind.INTEGER_LIST}:
        if old.kind is not new.kind:  # Whole numbers among vectors, or lists that happen to have one length.
            return (
                new
                if new.is_vector or (new.kind is Kind.INTEGER_LIST and old.dtype.kind in "iu" and old.shape)
                else old
            )
        if old.dtype != new.dtype:
            are_integers = old.dtype.kind in "iu" and new.dtype.kind in "iu"
            common = np.result_type(
                *(np.float32 if own.dtype.kind == "V" else own.dtype for own in (old, new))
            )
            return old._replace(dtype=np.dtype(np.uint64) if are_integers and common.kind == "f" else common)
    return old
