"""The ranking methods of the CUDA backend."""

from tensorsift_kernels.backend import Metric
from tensorsift_kernels.cuda.ops.score import dispatch
from tensorsift_kernels.cuda.ops.topk import masks
from tensorsift_kernels.cuda.ops.topk.dispatch import Ranker
from tensorsift_kernels.cuda.ops.topk.keys import order_of
from tensorsift_kernels.cuda.ops.topk.packed_keys import variant_for
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

# A search's slab has at least this many rows, and this many for each of k, so that most of the sorting that
# follows it is not spent on the best of earlier slabs.
_SLAB_ROWS, _SLAB_PER_K = 1024, 8


class Ranking(Gpu):
    slab_bytes = 32 << 20  #: The scores that a search holds at a time. They fit an H100's cache.
    long_row = 1 << 31  #: From this length, elements of 4 bytes need the wider entries.

    def topk(
        self, launch: Launch, x: View, largest: bool, values: View, indices: View, mask: View | None = None
    ) -> None:
        if not values.size:
            return
        (outer, n, inner), k = x.shape, values.shape[1]
        variant, order = variant_for(x.dtype, n >= self.long_row), order_of(x.dtype, largest)
        ranker = Ranker(self, launch, variant, order, k, rows=outer * inner, n=n, slab=n)
        with self.pipelined():
            ranker.offer(x, mask)
            ranker.write(values, indices, x)

    def most_kept(self, launch: Launch, mask: View) -> int:
        return masks.most_kept(self, launch, mask)

    def score(self, launch: Launch, table: View, queries: View, metric: Metric, out: View) -> None:
        dispatch.score(self, launch, table, queries, metric, out)

    def search(
        self,
        launch: Launch,
        table: View,
        queries: View,
        metric: Metric,
        largest: bool,
        values: View,
        indices: View,
        mask: View | None = None,
    ) -> None:
        """Score a slab of rows for a batch of queries, and rank it together with the best so far."""
        if not values.size:
            return
        n, (q, k), dtype = table.shape[0], values.shape, values.dtype
        room, least = self.slab_bytes // dtype.size, min(n, max(_SLAB_ROWS, _SLAB_PER_K * k))
        batch = max(1, min(q, room // least))
        slab = min(n, max(least, room // batch // dispatch.TILE_ROWS * dispatch.TILE_ROWS))
        scratch = launch.alloc.empty(dtype, (batch * slab,))
        variant, order = variant_for(dtype, n >= self.long_row), order_of(dtype, largest)
        ranker = Ranker(self, launch, variant, order, k, rows=batch, n=n, slab=slab)
        with self.pipelined():
            for first in range(0, q, batch):
                asked = queries.sliced(0, first, count := min(batch, q - first))
                for start in range(0, n, slab):
                    rows = table.sliced(0, start, length := min(slab, n - start))
                    scores = scratch.sliced(0, 0, count * length).reshaped((count, length))
                    kept = mask and mask.sliced(0, first, count).sliced(1, start, length)
                    dispatch.score(self, launch, rows, asked, metric, scores, kept)
                    ranker.offer(_with_inner_axis(scores), kept and _with_inner_axis(kept), start)
                best, places = (_with_inner_axis(out.sliced(0, first, count)) for out in (values, indices))
                ranker.write(best, places, None)


def _with_inner_axis(view: View) -> View:
    return view.restrided((*view.shape, 1), (*view.strides, 1))
