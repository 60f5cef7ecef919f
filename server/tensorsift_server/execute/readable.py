"""Writes numbers to the readable lists of a `Tensor`."""

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import tensor_pb2

_AT_ONCE = 16 << 10  # Numbers converted at a time. Each becomes a Python object.


def extend_readable(tensor: tensor_pb2.Tensor, array: Array) -> None:
    flat = array.reshape(-1)
    for start in range(0, len(flat), _AT_ONCE):
        numbers = flat[start : start + _AT_ONCE]
        if numbers.dtype == bool:
            tensor.bools.extend((numbers.view(np.uint8) != 0).tolist())
        elif numbers.dtype.kind in "iu":
            (tensor.uints if numbers.dtype == np.uint64 else tensor.ints).extend(numbers.tolist())
        else:
            with np.errstate(invalid="ignore"):  # A signalling NaN.
                tensor.floats.extend(numbers.astype(np.float64).tolist())
