"""The Python SDK of tensorsift, a gRPC service that stores tensors and selects elements from them.

`connect` and `local` return a `Client`. Op functions such as `topk` and `gather` build lazy `Value`s, and
`Client.run` computes those on the server and returns NumPy arrays. `aio` has the asyncio client.

The public API is the names in `__all__`, and the generated messages in `tensorsift.v1`.
"""

from tensorsift import aio
from tensorsift._client import Client, connect
from tensorsift._errors import (
    AlreadyApplied,
    Conflict,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from tensorsift._local import local
from tensorsift._ops import (
    cast,
    concat,
    cond_take,
    embedding_bag,
    full,
    gather,
    gather_elements,
    gather_nd,
    isclose,
    nonzero,
    reshape,
    scatter,
    scatter_elements,
    scatter_nd,
    score,
    topk,
    transpose,
    where,
    where_grad,
)
from tensorsift._reports import DeviceInfo, Explanation, ServerInfo
from tensorsift._values import Handle, Value

__version__ = "0.1.0"
__all__ = [
    "AlreadyApplied",
    "Client",
    "Conflict",
    "DataLoss",
    "DeadlineExceeded",
    "DeviceInfo",
    "Error",
    "Explanation",
    "FailedPrecondition",
    "Handle",
    "InvalidArgument",
    "NotFound",
    "PermissionDenied",
    "ResourceExhausted",
    "ServerInfo",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "Value",
    "aio",
    "cast",
    "concat",
    "cond_take",
    "connect",
    "embedding_bag",
    "full",
    "gather",
    "gather_elements",
    "gather_nd",
    "isclose",
    "local",
    "nonzero",
    "reshape",
    "scatter",
    "scatter_elements",
    "scatter_nd",
    "score",
    "topk",
    "transpose",
    "where",
    "where_grad",
]
