"""Adds the names and shapes of stored tensors to an error about mismatched shapes."""

import itertools

from tensorsift import Error
from tensorsift._shared.dtypes import DTYPE_OF
from tensorsift.v1.tensor_pb2 import TensorInfo
from tensorsift_server.errors import quoted
from tensorsift_server.plan.program import Program
from tensorsift_server.store.catalogue import Catalogue

MAX_NAMED = 8


def with_stored_shapes(error: Error, program: Program, catalogue: Catalogue) -> Error:
    """`error`, naming the stored tensors that the program reads if their shapes may be its cause.

    Columns of unequal length otherwise show only as a mismatch of unnamed values, or an index out of bounds.
    """
    if error.reason not in ("SHAPE_MISMATCH", "INDEX_OUT_OF_BOUNDS"):
        return error
    by_length: dict[tuple[int, ...], list[TensorInfo]] = {}
    for entry in filter(None, map(catalogue.find, program.stored)):
        info = entry.info()
        by_length.setdefault(tuple(info.shape[:1]), []).append(info)
    if len(by_length) < (1 if error.reason == "SHAPE_MISMATCH" else 2):
        return error
    # One of each length comes first, so that the odd one out is named however many there are.
    infos = [info for turn in itertools.zip_longest(*by_length.values()) for info in turn if info]
    named = [f"{quoted(info.name)} {DTYPE_OF[info.dtype]}{list(info.shape)}" for info in infos[:MAX_NAMED]]
    others = f" and {len(infos) - MAX_NAMED} more" if len(infos) > MAX_NAMED else ""
    return type(error)(error.reason, f"{error.message}. The program reads {', '.join(named)}{others}")
