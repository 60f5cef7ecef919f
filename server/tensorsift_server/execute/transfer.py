"""Copies tensors between devices, and reads large outputs in chunks."""

import asyncio
import functools
import operator
from collections.abc import AsyncIterator, Iterator

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import CHUNK_BYTES, chunk_ranges, flat_bytes
from tensorsift_kernels.backend import DeviceError
from tensorsift_kernels.view import UINT8, View
from tensorsift_server.device.allocator import Overdrawn
from tensorsift_server.device.device import Device
from tensorsift_server.device.scheduler import EXPRESS
from tensorsift_server.execute.call import Piped, Result
from tensorsift_server.execute.reply import LentMemory
from tensorsift_server.ir.context import NO_IMAGES, Context
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY, bytes_of
from tensorsift_server.ir.overlay import Overlay
from tensorsift_server.ir.selection import Selection
from tensorsift_server.ir.values import Regions, Value, layout_of

STAGING_BYTES = 8 << 20  # Between two GPUs, data passes through this much host memory at a time.


def copy_between(cx: Context, x: View, source: Device, target: Device, host: Device) -> View:
    """A copy of the dense `x` on another device, with any before-images put back, complete on return."""
    out = target.memory.empty(x.dtype, x.shape)
    staging = (
        None
        if host in (source, target)
        else bytes_of(host.memory.empty(UINT8, (min(x.nbytes, STAGING_BYTES),)))
    )
    flat, flat_out, step = x.reshaped((x.size,)), out.reshaped((x.size,)), STAGING_BYTES // x.dtype.size
    working = source  # The device to blame for a failure.
    try:
        for start in range(0, x.size, step):
            cx.launch.pause()
            part, part_out = (side.sliced(0, start, min(step, x.size - start)) for side in (flat, flat_out))
            data = (
                bytes_of(part if source is host else part_out) if staging is None else staging[: part.nbytes]
            )
            if (working := source) is not host:
                source.backend.download(part, data)
            if images := cx.images.get(x.buffer):
                images.restore(Selection(part), data := data.copy() if source is host else data)
            if (working := target) is not host:
                target.backend.upload(data, part_out)
        (working := target).backend.synchronize()
    except DeviceError as failure:
        raise working.error_for(failure) from None
    return out


def copied_to_host(array: Array, host: Device) -> View:
    out = host.memory.empty(DTYPE_OF_NUMPY[array.dtype], array.shape)
    bytes_of(out)[:] = flat_bytes(array)
    return out


async def chunks(result: Result, host: Device) -> AsyncIterator[tuple[int, list[Array]]]:
    """Yield each output's position and bytes, in chunks. A virtual tensor is made dense a chunk at a time.

    A chunk may be stored memory itself, so use it before the next await. Commits apply between chunks, and
    nothing here is refused for memory: the reply has been charged for its chunks.
    """
    reader = result.reader
    images = reader.images if reader else NO_IMAGES
    for position, output in enumerate(result.outputs):
        if isinstance(output, Piped):
            async for data in output.batches():
                yield position, data
            continue
        buffer = layout_of(output).buffer
        device = result.remote.get(buffer, result.device) if reader else host
        cx = Context(device.backend, Overdrawn(device.memory), Overdrawn(host.memory), images)
        for batch in _batches(output):
            if reader:
                await reader.resume(EXPRESS)
            is_plain = buffer not in images and not isinstance(output, Overlay)
            if device is host and is_plain and all(part.is_dense for part in batch):
                data = [bytes_of(part) for part in batch]
            else:
                job = functools.partial(_downloaded, cx, output, batch)
                data = await device.run(job, 2 * CHUNK_BYTES, cx.launch, reader)
            if reader:
                reader.park()
            yield position, data


async def moved_to(lent: LentMemory, result: Result, host: Device) -> Result:
    """The result, with each output that would be streamed copied to the pages that were reserved for it."""
    outputs = list(result.outputs)
    for position, output in enumerate(outputs):
        if isinstance(output, Piped) or (result.reader and not lent.holds(output)):
            outputs[position] = target = lent.take_reserved(output.dtype, output.shape)
            unfilled = bytes_of(target)
            async for _, parts in chunks(result._replace(outputs=[output]), host):
                for part in parts:
                    unfilled[: len(part)], unfilled = part, unfilled[len(part) :]
                await asyncio.sleep(0)
    return result._replace(outputs=outputs)


def _downloaded(cx: Context, output: Value, batch: list[View]) -> list[Array]:
    arrays = []
    for part in batch:
        copy = output.read(cx, Selection(part)) if isinstance(output, Overlay) else cx.dense(part)
        cx.backend.download(copy, data := np.empty(part.nbytes, np.uint8))
        if (images := cx.images.get(part.buffer)) and not isinstance(output, Overlay):
            images.restore(Selection(part), data)
        arrays.append(data)
    return arrays


def _batches(output: Value) -> Iterator[list[View]]:
    """Views of the elements in order, in lists of at most a chunk."""
    batch: list[View] = []
    size = 0
    for whole in output.parts() if isinstance(output, Regions) else [layout_of(output)]:
        for part in _split(whole):
            if size + part.nbytes > CHUNK_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(part)
            size += part.nbytes
    if size:
        yield batch


def _split(x: View) -> Iterator[View]:
    """Views of at most a chunk each, which give the elements in order."""
    if x.nbytes <= CHUNK_BYTES:
        yield x
        return
    if x.is_dense:
        x = x.reshaped((x.size,))
    for outer, start, stop in chunk_ranges(x.shape, x.dtype.size):
        axis, skip = len(outer), sum(map(operator.mul, outer, x.strides))
        yield x.restrided(x.shape[axis:], x.strides[axis:], skip).sliced(0, start, stop - start)
