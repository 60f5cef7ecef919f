"""The sharded forms that the registry's entries name. `form.py` says what one holds."""

from tensorsift_server.cluster.rules import compact, elementwise, gather, scatter, topk, views
from tensorsift_server.ir.op import Sharding

FORMS = {
    Sharding.MAP: elementwise.MAP,
    Sharding.CHECKED_MAP: elementwise.CHECKED_MAP,
    Sharding.FILL: elementwise.FILL,
    Sharding.SCORE: elementwise.SCORE,
    Sharding.RANK: topk.RANK,
    Sharding.PICK: compact.PICK,
    Sharding.LOCATE: compact.LOCATE,
    Sharding.FETCH: gather.FETCH,
    Sharding.FETCH_ND: gather.FETCH_ND,
    Sharding.POOL: gather.POOL,
    Sharding.UPDATE: scatter.UPDATE,
    Sharding.JOIN: scatter.JOIN,
    Sharding.SLICE: views.SLICE,
    Sharding.RESHAPE: views.RESHAPE,
    Sharding.TRANSPOSE: views.TRANSPOSE,
}
