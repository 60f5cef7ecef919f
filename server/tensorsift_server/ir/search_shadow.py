"""The shadow of a stored table, which `tensorsift_kernels.shadow` describes, as a derived structure."""

import math
import threading
from typing import cast

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels import counters
from tensorsift_kernels.backend import Backend, Metric, SkippedRows
from tensorsift_kernels.cpu.runtime.memory import HUGE_PAGE_BYTES
from tensorsift_kernels.shadow import MAX_ROWS, MAX_WIDTH, Shadow, ShadowKernels, shape_for
from tensorsift_kernels.view import FLOAT64, INT32, Buffer, View
from tensorsift_server.ir.context import Context, Scan
from tensorsift_server.ir.derived import DerivedAllocator, DerivedStructure
from tensorsift_server.ir.dtypes import array_of
from tensorsift_server.ir.patch import Patch

#: A smaller shadow saves less than a tenth of a call's time, and its buffer could not grow in place.
MIN_BYTES = HUGE_PAGE_BYTES
MAX_SHARE = 0.75  # Of the table's bytes. Very short rows exceed it.
#: A commit encodes rows of up to this many bytes, or of twice its patch's if more.
ALWAYS_ENCODED_BYTES = 16 << 20
#: After giving up n times in a row, a shadow is left unused for 2**n - 1 scans, up to this many.
MAX_BACKOFF = 63
#: The centre is the mean of a sample of about this many items, in rows whose items are all below `TAME`.
SAMPLE_ITEMS, TAME = 1 << 16, 1e9
#: The sample is taken again whenever one row in this many has changed. If the old centre makes its rows this
#: many times as long as a new one would, and so their bounds as loose, the shadow is built again.
RESAMPLE_PARTS, MAX_DRIFT = 8, 1.2


class SearchShadow(DerivedStructure):
    """It follows the table's buffer, and not one version, so a parked scan may go on using it.

    The rows that have changed since that scan's snapshot are those that it skips.
    """

    kind = "search shadow"

    def __init__(self, cx: Context, view: View) -> None:
        super().__init__(cx, view)
        self._kernels, self._alloc = cast(ShadowKernels, cx.backend), cast(DerivedAllocator, cx.launch.alloc)
        self._kernels.load_shadow_kernels(cx.launch, view)  # So that no commit or search waits for a compile.
        self.memory = cx.empty(INT32, shape_for(*view.shape))
        self._row_type, d = (view.dtype, view.shape[1:]), view.shape[1]
        self._centre = View(cx.backend.allocate(d * FLOAT64.size), FLOAT64, (d,))
        self._buffer: Buffer | None = None
        self._lock = threading.Lock()  # Keeps a commit from undoing an eviction.
        #: The first rows, which are all encoded, and how many have changed since the last sample.
        self._rows = self._changed = 0
        #: By metric: the length of the last backoff, and the scans that are left of it.
        self._backoffs = dict.fromkeys(Metric, (0, 0))

    @staticmethod
    def bytes_for(view: View, backend: Backend) -> int:
        if backend.name != "cpu" or view.rank != 2 or not view.dtype.is_float or view.dtype == FLOAT64:
            return 0
        (n, d), nbytes = view.shape, math.prod(shape_for(*view.shape)) * INT32.size
        return (
            nbytes
            if MIN_BYTES <= nbytes <= MAX_SHARE * view.nbytes and n < MAX_ROWS and d <= MAX_WIDTH
            else 0
        )

    @classmethod
    def would_help(cls, backend: Backend, scan: Scan) -> bool:
        """Whether the table of this scan can have a shadow, and the scan would use it."""
        return bool(cls.bytes_for(scan.table, backend)) and _is_faster(cast(ShadowKernels, backend), scan)

    def build(self, cx: Context, view: View, traffic: int) -> bool:
        if not self._follow(view):
            return False
        if not self._rows:
            array_of(self._centre)[:] = _mean(_sample(view))
        step = max(1, traffic // (view.shape[1] * view.dtype.size))
        rows = range(self._rows, min(self._rows + step, view.shape[0]))
        self._kernels.encode_shadow(cx.launch, view, rows, self._shadow_of(view))
        self._rows, self.is_built = rows.stop, rows.stop == view.shape[0]
        return self.memory is not None

    def update(self, cx: Context, view: View, patch: Patch) -> bool:
        """Rows that the build has yet to reach are left to it."""
        if not self._follow(view):
            return False
        n, d = view.shape
        self._rows = n if self.is_built else min(self._rows, n)
        rows = patch.changed_rows(d, self._rows)
        if len(rows) * d * view.dtype.size > max(ALWAYS_ENCODED_BYTES, 2 * patch.rows.values.nbytes):
            return False
        if len(rows):
            counters.count("shadow.encoded_rows", len(rows))
            self._kernels.encode_shadow(cx.launch, view, cx.upload(rows), self._shadow_of(view))
            self._changed += len(rows)
        if self._changed * RESAMPLE_PARTS > n:
            sample, self._changed = _sample(view), 0
            old, new = (np.linalg.norm(sample - centre) for centre in (array_of(self._centre), _mean(sample)))
            self.is_worn = bool(old > MAX_DRIFT * new)
        return True

    def evict(self) -> None:
        with self._lock:
            super().evict()
            self._buffer = None

    def is_of(self, table: View) -> bool:
        """False once it is evicted, or has followed a commit that copied the table."""
        return table.buffer is self._buffer

    def search(self, cx: Context, scan: Scan, skipped: SkippedRows | None) -> bool:
        """As `Backend.search`. Returns False, with the outputs undefined, if that should run instead."""
        if not _is_faster(self._kernels, scan):
            return False
        backoff, left = self._backoffs[scan.metric]
        if left:
            counters.count("shadow.backed_off")
            self._backoffs[scan.metric] = backoff, left - 1
            return False
        is_done = self._kernels.search_shadow(cx.launch, self._shadow_of(scan.table), *scan, skipped)
        backoff = 0 if is_done else min(2 * backoff + 1, MAX_BACKOFF)
        self._backoffs[scan.metric] = backoff, backoff
        counters.count("shadow.used" if is_done else "shadow.gave_up")
        return is_done

    def _shadow_of(self, table: View) -> Shadow:
        return Shadow(lambda: self.memory if self.is_of(table) else None, self._centre)

    def _follow(self, view: View) -> bool:
        """Make room for this version's rows. Returns False if it needs another shadow, or none."""
        if (memory := self.memory) is None or (view.dtype, view.shape[1:]) != self._row_type:
            return False
        shape = shape_for(*view.shape)
        if 2 * shape[0] < memory.shape[0] or view.shape[0] >= MAX_ROWS:
            return False
        if shape[0] > memory.shape[0]:
            memory = self._alloc.lengthened(memory, shape)
        with self._lock:
            if memory is None or self.memory is None:
                return False
            self.memory, self._buffer = memory, view.buffer
        return True


def _is_faster(kernels: ShadowKernels, scan: Scan) -> bool:
    return kernels.shadow_is_faster(scan.table, scan.values.shape[1], scan.metric, scan.largest, scan.groups)


def _sample(table: View) -> Array:
    count = max(64, SAMPLE_ITEMS // table.shape[1])
    with np.errstate(invalid="ignore"):  # A signalling NaN would warn.
        rows = array_of(table)[:: table.shape[0] // count + 1].astype(np.float64)
    tame: Array = rows[(np.abs(rows) < TAME).all(1)]
    return tame


def _mean(sample: Array) -> Array:
    mean: Array = sample.sum(0) / max(len(sample), 1)
    return mean
