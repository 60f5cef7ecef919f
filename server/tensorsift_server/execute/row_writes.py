"""Turns rows that the server has already placed into patches, with no plan to make or interpret."""

import functools
import math
from collections.abc import Mapping

from tensorsift_kernels import counters
from tensorsift_kernels.view import View
from tensorsift_server.device.device import Device
from tensorsift_server.execute.call import Call, RowWrite
from tensorsift_server.execute.interpreter import Outcome
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.overlay import Layer
from tensorsift_server.ir.patch import Patch
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.store import Change


async def patch_rows(call: Call, snapshot: Mapping[str, Entry], host: Device) -> Outcome:
    """The outcome of a call that has `row_writes`."""
    counters.count("write.unplanned")
    call.request.trace.enter("run")
    by_device: dict[Device, list[tuple[Entry, RowWrite]]] = {}
    for name, write in call.row_writes.items():
        by_device.setdefault(snapshot[name].device, []).append((snapshot[name], write))
    changes: list[Change] = []
    for device, writes in by_device.items():
        call.request.trace.device, cx = device.name, Context(device.backend, device.memory, host.memory)
        traffic = 2 * sum(write.values.nbytes for _, write in writes)
        changes += await device.run(functools.partial(_changes, cx, writes), traffic, cx.launch)
    return Outcome([], changes, changes[0].device, True, {})


def _changes(cx: Context, writes: list[tuple[Entry, RowWrite]]) -> list[Change]:
    cx.backend.load_commit_kernels(cx.launch)
    changes, uploaded = [], dict[int, View]()  # Many tensors get the same positions.
    for entry, (positions, values) in writes:
        if id(positions) not in uploaded:
            uploaded[id(positions)] = cx.upload(positions)
        rows = Layer(positions, uploaded[id(positions)], cx.upload(values.reshape(len(values), -1)))
        length, *row = entry.view.shape
        shape = max(length, (int(positions[-1]) + 1) * rows.length // math.prod(row)), *row
        changes.append(Change(entry.name, Patch(entry.view, shape, rows), entry.device, None, entry))
    return changes
