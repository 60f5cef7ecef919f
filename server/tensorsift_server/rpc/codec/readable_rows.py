"""Rewrites a reply of rows with readable lists and strings in place of its bytes."""

import math
from typing import Any

import numpy as np

from tensorsift._shared.columns import TERMINATOR, TIME_DTYPES
from tensorsift._shared.dtypes import DTYPE_OF
from tensorsift.v1 import table_pb2 as pb
from tensorsift_server.execute.readable import extend_readable
from tensorsift_server.rpc.codec.encode import READABLE

TIMESTAMP_BYTES = 32  # In ISO 8601, with nanoseconds.


def readable_size(response: Any) -> int:
    """A bound on the reply's size once it is readable. Each string counts as its text and one number."""
    numbers = math.prod(response.scores.shape) if hasattr(response, "scores") else 0
    text = 0
    for column in response.columns:
        elements = math.prod(column.tensor.shape) if column.HasField("tensor") else 0
        if column.kind == pb.COLUMN_KIND_TIMESTAMP:
            text += TIMESTAMP_BYTES * elements
        else:
            numbers += elements + (own := column.text).count(TERMINATOR) + len(column.lengths)
            text += len(own)
        text += READABLE.name_bytes + len(column.nulls)
    return text + READABLE.number_bytes * numbers


def serialise_readable(response: Any) -> bytes:
    if hasattr(response, "scores"):
        _list_numbers(response.scores)
    for column in response.columns:
        if column.kind == pb.COLUMN_KIND_TIMESTAMP:
            times = np.frombuffer(column.tensor.data, TIME_DTYPES[column.time_unit])
            strings = np.datetime_as_string(times, timezone="UTC")
            column.strings.extend(np.where(list(column.nulls) or False, "", strings).tolist())
            column.ClearField("tensor")
        elif column.HasField("tensor"):
            _list_numbers(column.tensor)
        else:
            column.strings.extend(own.decode(errors="replace") for own in column.text.split(TERMINATOR)[:-1])
            column.ClearField("text")
    return response.SerializeToString()  # type: ignore[no-any-return]


def _list_numbers(tensor: Any) -> None:
    extend_readable(tensor, np.frombuffer(tensor.data, DTYPE_OF[tensor.dtype]))
    tensor.ClearField("data")
