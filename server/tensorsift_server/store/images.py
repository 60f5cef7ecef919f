"""Saves before-images for the readers of a buffer that a commit patches in place."""

import functools
import weakref
from collections.abc import Iterable

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels import counters
from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import CachingAllocator, Lease, Overdrawn
from tensorsift_server.device.device import Device
from tensorsift_server.ir.before_images import BeforeImages, ImageBlock, block_bytes, index_bytes
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.patch import Patch
from tensorsift_server.store.latches import Latches

#: Images leave other calls a quarter of the memory that stored tensors do not take, up to this much.
HEADROOM_BYTES, HEADROOM_DIVISOR = 64 << 20, 4
STEP_BYTES = 1 << 20  # Rows are copied through this much of the device's memory at a time.


class ImageSaver:
    """Reserves and saves before-images. Not thread-safe: the `Store` uses it from the event loop."""

    def __init__(self, latches: Latches, host: CachingAllocator) -> None:
        self._latches, self._host = latches, host
        self._reserved: weakref.WeakKeyDictionary[Patch, Lease] = weakref.WeakKeyDictionary()

    def overwritten(self, name: str, patch: Patch) -> int:
        """How many of the patch's rows the current version has, or an older one that is still being read."""
        sizes = [reader.views[name].size for reader in self._latches.readers_of(name, patch.base.buffer)]
        return int(patch.rows.positions.searchsorted(-(-max([patch.base.size, *sizes]) // patch.rows.length)))

    def reserve(self, name: str, patch: Patch) -> None:
        """Charge for the most that `save` can add, or refuse the write.

        It does so even with no reader, since one may come before the commit applies, too late to refuse.
        """
        if count := self.overwritten(name, patch):
            buffer, host, headroom = patch.base.buffer, self._host, 0
            readers = [
                reader
                for reader in self._latches.readers_of(name, buffer)
                if reader.is_parked or buffer in reader.images
            ]
            if readers:
                headroom = min(HEADROOM_BYTES, (host.limit - host.retained) // HEADROOM_DIVISOR)
            versions = len({None, *(reader.images.get(buffer) for reader in readers)})
            nbytes = block_bytes(count, patch.rows.length * patch.dtype.size) + versions * index_bytes(count)
            self._reserved[patch] = host.charge_images(nbytes, headroom)

    async def save(self, name: str, patch: Patch, device: Device) -> None:
        """Save the rows that the patch overwrites. Hold the name's latch. A repeat saves no row twice."""
        buffer = patch.base.buffer
        if not (readers := list(self._latches.readers_of(name, buffer))):
            return
        # No row has changed for the readers that have no images yet, so they can share them from now on.
        if unchanged := [reader for reader in readers if buffer not in reader.images]:
            images = BeforeImages(max(reader.views[name].size for reader in unchanged))
            for reader in unchanged:
                reader.images[buffer] = images
        versions = {reader.images[buffer] for reader in readers}
        cx = Context(device.backend, Overdrawn(device.memory), self._host)
        job = functools.partial(_save, cx, patch, versions, self._reserved[patch])
        await device.run_now(job, len(versions) * 2 * patch.rows.values.nbytes)


def _save(cx: Context, patch: Patch, versions: Iterable[BeforeImages], reserved: Lease) -> None:
    positions, length = patch.rows.positions, patch.rows.length
    # The rows, by which versions lack them. Each is saved once, and lives as long as the last of those.
    groups: list[tuple[Array, list[BeforeImages]]] = [(positions, [])]
    for images in versions:
        divided = []
        for rows, lacking in groups:
            lacks = images.lacks(rows, length)
            divided += [(rows[lacks], [*lacking, images]), (rows[~lacks], lacking)]
        groups = [group for group in divided if len(group[0])]
    for rows, lacking in groups:
        if lacking:
            counters.count("commit.before_images", len(rows))
            charge = reserved.split(block_bytes(len(rows), length * patch.dtype.size))
            block = ImageBlock(rows, _download_rows(cx, patch.base, rows, length), charge)
            for images in lacking:
                images.add(block, reserved.split(index_bytes(len(rows))))


def _download_rows(cx: Context, x: View, positions: Array, length: int) -> Array:
    """Rows of the buffer of `x`. They may lie past its end, where a truncation left them."""
    table = View(x.buffer, x.dtype, (1, int(positions[-1]) + 1, length))
    rows = np.empty((len(positions), length), f"u{x.dtype.size}")
    at_once = max(1, STEP_BYTES // (length * x.dtype.size + 8))
    for first in range(0, len(positions), at_once):
        step = positions[first : first + at_once]
        if step[-1] - step[0] < len(step):  # They are consecutive.
            found = table.sliced(1, int(step[0]), len(step))
        else:
            cx.backend.gather(
                cx.launch, table, cx.upload(step), found := cx.empty(x.dtype, (1, len(step), length))
            )
        cx.backend.download(found, rows[first : first + at_once].reshape(-1).view(np.uint8))
    return rows
