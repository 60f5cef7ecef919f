"""The supported dtypes, and the mapping between NumPy's dtypes and the schema's `DType` codes."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorsift._errors import InvalidArgument
from tensorsift.v1 import tensor_pb2

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)  # Importing ml_dtypes also teaches NumPy the name.
NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
CODE_OF: dict[np.dtype[Any], Any] = {
    np.dtype(name): tensor_pb2.DType.Value(f"DTYPE_{name.upper()}") for name in NAMES
}
DTYPE_OF: dict[int, np.dtype[Any]] = {code: dtype for dtype, code in CODE_OF.items()}


def code_of(dtype: DTypeLike) -> Any:
    """The `DType` code of a NumPy dtype, in either byte order, or of a PyTorch dtype."""
    try:
        native = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
        return CODE_OF[native if native.isnative else native.newbyteorder()]
    except (KeyError, TypeError, ValueError):
        raise unsupported(dtype) from None


def unsupported(dtype: object) -> InvalidArgument:
    return InvalidArgument("BAD_DTYPE", f"dtype {dtype} is not supported; use one of {', '.join(NAMES)}")
