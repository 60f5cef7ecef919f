"""Adds to an error what only the store knows: the stored tensors behind a program's mismatched shapes."""

import itertools

from tensorsift import Error
from tensorsift._shared.dtypes import DTYPE_OF
from tensorsift.v1.tensor_pb2 import TensorInfo
from tensorsift_server.errors import quoted
from tensorsift_server.plan.program import Program
from tensorsift_server.store.catalogue import Catalogue

MOST_NAMED = 8


def naming_tensors(error: Error, program: Program, catalogue: Catalogue) -> Error:
    """Columns of unequal length show as a mismatch of two nameless values, or as an index out of bounds."""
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
    named = [f"{quoted(one.name)} {DTYPE_OF[one.dtype]}{list(one.shape)}" for one in infos[:MOST_NAMED]]
    others = f" and {len(infos) - MOST_NAMED} more" if len(infos) > MOST_NAMED else ""
    return type(error)(error.reason, f"{error.message}. The program reads {', '.join(named)}{others}")
