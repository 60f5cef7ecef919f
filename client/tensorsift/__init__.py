"""The Python SDK of tensorsift, a gRPC service that stores tensors and selects elements from them.

`connect` and `local` return a `Client`. Op functions such as `topk` and `gather` build lazy `Value`s, and
`Client.run` computes those on the server and returns NumPy arrays. `Client.create_table` makes a `Table`,
whose rows are known by key. `aio` has the asyncio client.
`tensorsift.torch` has PyTorch modules, and must be imported by that name.

The public API is the names in `__all__`, and the generated messages in `tensorsift.v1`.
"""

from tensorsift import aio
from tensorsift._arithmetic import all, any, cumsum, exp, log, max, maximum, min, minimum, sqrt, sum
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
    arange,
    cast,
    concat,
    cond_take,
    embedding_bag,
    full,
    gather,
    gather_elements,
    gather_nd,
    gather_ragged,
    index_of,
    isclose,
    isin,
    nonzero,
    reshape,
    scatter,
    scatter_elements,
    scatter_nd,
    score,
    size,
    topk,
    transpose,
    where,
    where_grad,
)
from tensorsift._reports import DeviceInfo, Explanation, ServerInfo
from tensorsift._shared.columns import ColumnType
from tensorsift._tables import Table
from tensorsift._values import Handle, Value

__version__ = "0.1.0"
__all__ = [
    "AlreadyApplied",
    "Client",
    "ColumnType",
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
    "Table",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "Value",
    "aio",
    "all",
    "any",
    "arange",
    "cast",
    "concat",
    "cond_take",
    "connect",
    "cumsum",
    "embedding_bag",
    "exp",
    "full",
    "gather",
    "gather_elements",
    "gather_nd",
    "gather_ragged",
    "index_of",
    "isclose",
    "isin",
    "local",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "nonzero",
    "reshape",
    "scatter",
    "scatter_elements",
    "scatter_nd",
    "score",
    "size",
    "sqrt",
    "sum",
    "topk",
    "transpose",
    "where",
    "where_grad",
]
