"""Validation that involves no op: unknown fields, names, and inline tensors."""

import math
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorsift import InvalidArgument, Unimplemented
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import tensor_pb2
from tensorsift_server.errors import quoted
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY, NUMPY_DTYPE, dtype_of
from tensorsift_server.ir.literals import fit_into
from tensorsift_server.ir.types import Type, check_shape, describe

MAX_NAME_BYTES = 1024
MAX_ITEMS = 16384  # In any list of a request: inputs, outputs, writes, deletes, etags.
_READABLE = {"floats": np.float64, "ints": np.int64, "uints": np.uint64, "bools": np.bool_}


def check_count(what: str, items: Sized, limit: int = MAX_ITEMS) -> None:
    if len(items) > limit:
        raise InvalidArgument("PROGRAM_TOO_LARGE", f"the call has {len(items)} {what}; use at most {limit}")


def check_name(name: str) -> str:
    if not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise InvalidArgument(
            "BAD_NAME", f"{quoted(name)} is not a name; use 1 to {MAX_NAME_BYTES} bytes of printable Unicode"
        )
    return name


def reject_unknown_fields(message: Any) -> None:
    """Refuse unknown fields in `message` itself. Ignoring a newer caller's could give a wrong answer."""
    if unknown := UnknownFieldSet(message):
        name, number = message.DESCRIPTOR.name, unknown[0].field_number
        reason = "UNKNOWN_OP" if name == "Op" else "UNKNOWN_FIELD"
        raise Unimplemented(reason, f"field {number} of {name} is not known to this server; upgrade it")


def reject_unknown(message: Any) -> None:
    """Refuse unknown fields and enum values, in `message` and every message inside it."""
    reject_unknown_fields(message)
    for field, value in message.ListFields():
        if field.enum_type and value not in field.enum_type.values_by_number:
            raise Unimplemented(
                "UNKNOWN_ENUM_VALUE",
                f"{field.name} is {value}, which is not known to this server; upgrade it",
            )
        if field.message_type:
            parts = [value] if hasattr(value, "ListFields") else value
            parts = list(parts.values()) if isinstance(parts, Mapping) else parts
            check_count(field.name, parts)
            for part in parts:
                reject_unknown(part)


def declared_type(tensor: tensor_pb2.Tensor) -> Type:
    declared = Type(dtype_of(tensor.dtype), tuple(tensor.shape[:]))
    check_shape(declared)
    return declared


def read_tensor(tensor: tensor_pb2.Tensor) -> tuple[Type, bytes | Array]:
    """An inline tensor's type and little-endian bytes. A literal gets the dtype of the list it came in."""
    data = tensor.data
    forms = [form for form in _READABLE if getattr(tensor, form)]
    if len(forms) + bool(data) > 1:
        listed = " and ".join(forms + ["data"] * bool(data))
        raise InvalidArgument("BAD_TENSOR", f"the tensor has {listed}; use only one of them")
    if not forms and (data or tensor.dtype):
        declared = declared_type(tensor)
        if len(data) != (wanted := math.prod(tensor.shape) * declared.dtype.size):
            raise InvalidArgument(
                "WRONG_BYTE_COUNT",
                f"the tensor has {len(data)} bytes, but {describe(declared)} takes {wanted}",
            )
        return declared, data
    form = forms[0] if forms else "floats"
    listed_values, natural = getattr(tensor, form), np.dtype(_READABLE[form])
    dtype = dtype_of(tensor.dtype) if tensor.dtype else DTYPE_OF_NUMPY[natural]
    check_shape(declared := Type(dtype, tuple(tensor.shape[:])))
    if len(listed_values) != (wanted := math.prod(tensor.shape)):
        raise InvalidArgument(
            "WRONG_ELEMENT_COUNT",
            f"the tensor has {len(listed_values)} {form}, but shape {list(tensor.shape)} takes {wanted}",
        )
    numbers = np.fromiter(listed_values, natural, wanted)
    if NUMPY_DTYPE[dtype] != natural:
        fit_into(numbers, numbers := np.empty(wanted, NUMPY_DTYPE[dtype]))
    return declared, numbers.view(np.uint8)
