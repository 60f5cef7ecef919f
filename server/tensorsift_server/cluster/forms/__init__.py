"""The sharded forms that the registry's entries name. `form.py` says what one holds."""

from tensorsift_server.cluster.forms import fetching, mapping, picking, ranking, updating, viewing
from tensorsift_server.ops.core.op import Sharding

FORMS = {
    Sharding.MAP: mapping.MAP,
    Sharding.CHECKED_MAP: mapping.CHECKED_MAP,
    Sharding.FILL: mapping.FILL,
    Sharding.SCORE: mapping.SCORE,
    Sharding.RANK: ranking.RANK,
    Sharding.PICK: picking.PICK,
    Sharding.LOCATE: picking.LOCATE,
    Sharding.FETCH: fetching.FETCH,
    Sharding.FETCH_ND: fetching.FETCH_ND,
    Sharding.POOL: fetching.POOL,
    Sharding.UPDATE: updating.UPDATE,
    Sharding.JOIN: updating.JOIN,
    Sharding.SLICE: viewing.SLICE,
    Sharding.RESHAPE: viewing.RESHAPE,
    Sharding.TRANSPOSE: viewing.TRANSPOSE,
}
