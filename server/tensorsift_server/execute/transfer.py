"""Copies tensors between devices, and reads large outputs in chunks."""

import functools
import operator
from collections.abc import AsyncIterator, Iterator

import numpy as np

from tensorsift import Unavailable
from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import CHUNK_BYTES, chunk_ranges, flat_bytes
from tensorsift_kernels.backend import DeviceError
from tensorsift_kernels.view import UINT8, View
from tensorsift_server.device.device import Device
from tensorsift_server.execute.call import Piped, Result
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY, bytes_of
from tensorsift_server.ir.values import Regions

STAGING_BYTES = 8 << 20  # Between two GPUs, data passes through this much host memory at a time.


def copy_between(cx: Context, x: View, source: Device, target: Device, host: Device) -> View:
    """A copy of the dense `x` on another device, complete on return."""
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
            cx.launch.check()
            part, part_out = (side.sliced(0, start, min(step, x.size - start)) for side in (flat, flat_out))
            data = (
                bytes_of(part if source is host else part_out) if staging is None else staging[: part.nbytes]
            )
            if (working := source) is not host:
                source.backend.download(part, data)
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
    """Yield each output's position and bytes, in chunks. A virtual tensor is made dense a chunk at a time."""
    device = result.device if result.pin else host
    cx = Context(device.backend, device.memory, host.memory)
    for position, output in enumerate(result.outputs):
        if isinstance(output, Piped):
            async for data in output.batches():
                yield position, data
            continue
        for batch in _batches(output):
            if device is host and all(part.is_dense for part in batch):
                data = [bytes_of(part) for part in batch]
            else:
                data = await device.run(functools.partial(_downloaded, cx, batch), 2 * CHUNK_BYTES)
            if result.pin and result.pin.revoked:
                raise Unavailable(
                    "DOWNLOAD_OVERTAKEN", "a write needed the memory of this download; try again"
                )
            yield position, data


def _downloaded(cx: Context, batch: list[View]) -> list[Array]:
    return [cx.download(part).reshape(-1).view(np.uint8) for part in batch]


def _batches(output: View | Regions) -> Iterator[list[View]]:
    """Views of the elements in order, in lists of at most a chunk."""
    batch: list[View] = []
    size = 0
    for whole in [output] if isinstance(output, View) else output.parts():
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
