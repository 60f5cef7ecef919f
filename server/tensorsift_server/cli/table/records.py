"""Rows as dicts of the values that JSON has."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorsift._shared.dtypes import BFLOAT16


def records_of(rows: Mapping[str, Any], strict: bool = False) -> list[dict[str, Any]]:
    """Timestamps become ISO 8601. With `strict`, NaN and infinities are strings, which any parser takes."""
    columns = [json_values(column, strict) for column in rows.values()]
    return [dict(zip(rows, values, strict=True)) for values in zip(*columns, strict=True)]


def json_values(column: Any, strict: bool) -> list[Any]:
    """The same for the rows of one column."""
    if isinstance(column, list):
        return column
    array = np.ma.getdata(column)
    if array.dtype.kind == "M":
        array = np.datetime_as_string(array, timezone="UTC")
    elif array.dtype.kind == "f" or array.dtype == BFLOAT16:
        with np.errstate(invalid="ignore"):  # For NaN.
            array = array.astype(np.float64)
            if strict and not np.isfinite(array).all():
                array = np.frompyfunc(lambda x: x if math.isfinite(x) else json.dumps(x), 1, 1)(array)
    nulls = np.ma.getmaskarray(column).any(tuple(range(1, array.ndim)))
    return [
        None if is_null else value
        for value, is_null in zip(array.tolist(), np.atleast_1d(nulls), strict=True)
    ]
