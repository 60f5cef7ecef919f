"""The sharding rules, by the `Sharding` that an op declares. `rule.py` defines what a rule is."""

from tensorsift_server.cluster.rules import (
    compact,
    elementwise,
    gather,
    keys,
    reduction,
    scatter,
    topk,
    views,
)
from tensorsift_server.ir.op import Sharding

RULES = {
    Sharding.ELEMENTWISE: elementwise.ELEMENTWISE,
    Sharding.CHECKED_ELEMENTWISE: elementwise.CHECKED_ELEMENTWISE,
    Sharding.FULL: elementwise.FULL,
    Sharding.SCORE: elementwise.SCORE,
    Sharding.TOPK: topk.TOPK,
    Sharding.COND_TAKE: compact.COND_TAKE,
    Sharding.NONZERO: compact.NONZERO,
    Sharding.GATHER: gather.GATHER,
    Sharding.GATHER_ND: gather.GATHER_ND,
    Sharding.GATHER_RAGGED: gather.GATHER_RAGGED,
    Sharding.EMBEDDING_BAG: gather.EMBEDDING_BAG,
    Sharding.SCATTER: scatter.SCATTER,
    Sharding.CONCAT: scatter.CONCAT,
    Sharding.SLICE: views.SLICE,
    Sharding.RESHAPE: views.RESHAPE,
    Sharding.TRANSPOSE: views.TRANSPOSE,
    Sharding.REDUCTION: reduction.REDUCTION,
    Sharding.CUMSUM: reduction.CUMSUM,
    Sharding.SIZE: reduction.SIZE,
    Sharding.INDEX_OF: keys.INDEX_OF,
    Sharding.ISIN: keys.ISIN,
}
