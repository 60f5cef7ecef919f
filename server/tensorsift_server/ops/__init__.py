"""The registry of ops. Each op has a module here, and `ir/op.py` describes an entry."""

from tensorsift_server.ops.arange import ARANGE
from tensorsift_server.ops.arithmetic import ABS, BINARY, LOGICAL_AND, LOGICAL_NOT, LOGICAL_OR, UNARY
from tensorsift_server.ops.cast import CAST
from tensorsift_server.ops.compare import COMPARE, ISCLOSE
from tensorsift_server.ops.concat import CONCAT
from tensorsift_server.ops.cond_take import COND_TAKE
from tensorsift_server.ops.cumsum import CUMSUM
from tensorsift_server.ops.embedding_bag import EMBEDDING_BAG
from tensorsift_server.ops.full import FULL
from tensorsift_server.ops.gather import GATHER
from tensorsift_server.ops.gather_elements import GATHER_ELEMENTS
from tensorsift_server.ops.gather_nd import GATHER_ND
from tensorsift_server.ops.gather_ragged import GATHER_RAGGED
from tensorsift_server.ops.index_of import INDEX_OF
from tensorsift_server.ops.isin import ISIN
from tensorsift_server.ops.nonzero import NONZERO
from tensorsift_server.ops.reduction import REDUCTION
from tensorsift_server.ops.reshape import RESHAPE
from tensorsift_server.ops.scatter import SCATTER
from tensorsift_server.ops.scatter_elements import SCATTER_ELEMENTS
from tensorsift_server.ops.scatter_nd import SCATTER_ND
from tensorsift_server.ops.score import SCORE
from tensorsift_server.ops.size import SIZE
from tensorsift_server.ops.slice import SLICE
from tensorsift_server.ops.topk import TOPK
from tensorsift_server.ops.transpose import TRANSPOSE
from tensorsift_server.ops.where import WHERE
from tensorsift_server.ops.where_grad import WHERE_GRAD

OPS = {
    op.name: op
    for op in (
        *(COND_TAKE, NONZERO, WHERE, WHERE_GRAD, GATHER, GATHER_ND, GATHER_ELEMENTS, TOPK),
        *(SCATTER, SCATTER_ND, SCATTER_ELEMENTS, EMBEDDING_BAG, SCORE),
        *(GATHER_RAGGED, INDEX_OF, ISIN, REDUCTION, CUMSUM),
        *(COMPARE, ISCLOSE, LOGICAL_AND, LOGICAL_OR, LOGICAL_NOT, BINARY, UNARY, ABS, CAST),
        *(RESHAPE, TRANSPOSE, SLICE, CONCAT, FULL, ARANGE, SIZE),
    )
}
