"""Loads tensor files into the store at a start, for `serve --load`.

A name is loaded again when its file changes, unless a caller has written the name since. To tell which side
has changed, the journal keeps a note for each loaded name, with its tensor's checksum at the last load.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

from tensorsift import DataLoss, Error, FailedPrecondition, ResourceExhausted
from tensorsift._shared import wire
from tensorsift._shared.dtypes import DTYPE_OF, code_of
from tensorsift.v1 import service_pb2
from tensorsift_kernels.view import View
from tensorsift_server.cli import files
from tensorsift_server.cli.files import FileTensor
from tensorsift_server.cli.progress import byte_bar, readable_size
from tensorsift_server.cli.snapshot import batches
from tensorsift_server.cluster.gateway.executor import Gateway
from tensorsift_server.cluster.gateway.manifest import ShardedEntry
from tensorsift_server.device.allocator import CachingAllocator, tight_capacity
from tensorsift_server.device.device import Device
from tensorsift_server.errors import prefixed, quoted
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.executor import Executor
from tensorsift_server.execute.request import Request
from tensorsift_server.execute.transfer import chunks
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY, NUMPY_DTYPE, array_of, bytes_of
from tensorsift_server.ir.types import Type, check_shape
from tensorsift_server.store.journal import Commit
from tensorsift_server.telemetry.trace import TRACE, Trace

log = logging.getLogger(__name__)

#: Which side wins where a stored tensor and its file have both changed. With None, the start fails.
Side: TypeAlias = Literal["file", "stored"] | None
NOTE_PREFIX = "load/"
MAX_NAMED = 10


async def load(executor: Executor, tensors: Mapping[str, FileTensor], side: Side = None) -> None:
    """Update the store from the files. Every conflict is found before anything changes."""
    tensors = files.unexpired(tensors, log.warning)
    to_load, notes = await _compare(executor, tensors, side)
    stale = [name for name in to_load if executor.store.catalogue.find(name)]
    _check_room(executor, [tensors[name] for name in to_load], stale)
    # Delete old versions first, to free their memory and so that an interrupted start leaves no mixture.
    for names in batches(stale):
        request = service_pb2.RunRequest(deletes=names)
        await executor.run(_call(executor, request, [], {NOTE_PREFIX + name: None for name in names}))
    if notes:
        await executor.store.commit(Commit([], {}, [], None, notes))
    with byte_bar("loading") as bar:
        for name in to_load:
            await _load_tensor(executor, tensors[name], bar.update)
    log.info(
        "loaded %d tensors, %d of them in place of older versions, and left %d as they were",
        len(to_load),
        len(stale),
        len(tensors) - len(to_load),
    )


async def _compare(
    executor: Executor, tensors: Mapping[str, FileTensor], side: Side
) -> tuple[list[str], dict[str, bytes | None]]:
    """Return the names to load, and the new notes of names whose stored tensors stay as they are."""
    store = executor.store
    to_load: list[str] = []
    conflicts: list[str] = []
    unknown: list[str] = []
    notes: dict[str, bytes | None] = {}
    if not store.journal.durable:
        return list(tensors), notes
    with byte_bar("comparing") as bar:
        for name, tensor in tensors.items():
            checksum, before = _checksum(tensor), store.journal.notes.get(NOTE_PREFIX + name)
            bar.update(tensor.description.layout.nbytes)
            if before == (note := _note(tensor, checksum)):
                continue
            if not store.catalogue.find(name):
                to_load.append(name)
                continue
            stored = await _stored_checksum(executor, name)
            if before and stored == json.loads(before)["checksum"]:
                to_load.append(name)
            elif stored == checksum or (before and side == "stored"):
                notes[NOTE_PREFIX + name] = note
            else:
                (to_load if side == "file" else conflicts if before else unknown).append(name)
    if conflicts:
        raise FailedPrecondition(
            "LOAD_CONFLICT",
            f"{_name_list(conflicts)} changed both on the server and in the --load files since the last "
            "load; add --load-conflict file to replace what is stored, or --load-conflict stored to keep it",
        )
    if unknown:
        log.warning(
            "kept %s, which differ from their --load files, since nothing records which is newer; "
            "--load-conflict file would replace them",
            _name_list(unknown),
        )
    return to_load, notes


def _checksum(tensor: FileTensor) -> str:
    array = tensor.read()
    return tensor.checksum or files.checksum_of(array)


async def _stored_checksum(executor: Executor, name: str) -> str | None:
    """A stored tensor's checksum, or None if damaged. It is read in place, as a copy might not fit."""
    entry, host = executor.store.catalogue.get(name), executor.pool.host
    if entry.damage:
        return None
    if not isinstance(entry, ShardedEntry):
        reader = executor.store.latches.open_parked({name: entry.view})
        return await _checksum_of(Result(service_pb2.RunResponse(), [entry.view], entry.device, reader), host)
    call = _call(executor, service_pb2.RunRequest(outputs=[{"stored": name}]), [], {})
    with contextlib.suppress(DataLoss), executor.open_stream(call, set()) as stream:
        return await _checksum_of(await stream.run(), host)
    return None


async def _checksum_of(result: Result, host: Device) -> str:
    try:
        (output,) = result.outputs
        hasher = files.Layout(NUMPY_DTYPE[output.dtype], output.shape).hasher()
        async for _, parts in chunks(result, host):
            for part in parts:
                hasher.update(part.data)
        return hasher.hexdigest()
    finally:
        result.close()


def _check_room(executor: Executor, tensors: list[FileTensor], stale: list[str]) -> None:
    pool, has_shards = executor.pool, isinstance(executor, Gateway)
    devices = [pool.host] if pool.host in pool.devices else pool.devices
    local = [tensor.description for tensor in tensors if not (has_shards and tensor.description.sharded)]
    needed = sum(tight_capacity(tensor.layout.nbytes) for tensor in local)
    freed = [entry for entry in map(executor.store.catalogue.get, stale) if entry.device in devices]
    kept = sum(device.memory.retained for device in devices) - sum(entry.capacity for entry in freed)
    if local and needed + kept > (budget := sum(device.memory.limit for device in devices)):
        beside = f", beside {readable_size(kept)} that is stored," if needed <= budget else ""
        raise ResourceExhausted(
            "MEMORY_FULL",
            f"the tensors to load from {tensors[0].path} need {needed:,} bytes ({readable_size(needed)})"
            f"{beside} and the budget is {budget:,} ({readable_size(budget)}), so they can never fit; "
            "raise --memory, or load some of them with --only or --skip",
        )


async def _load_tensor(executor: Executor, tensor: FileTensor, advance: Callable[[int], object]) -> None:
    """Store one tensor through the executor, as a caller's upload would, with its note."""
    request, (_, expires, sharded) = service_pb2.RunRequest(), tensor.description
    write = request.writes.add(name=tensor.name, value={"value": "0"}, sharded=sharded)
    if expires:
        write.expire_time.FromMicroseconds(expires)
    TRACE.set(Trace("load"))
    try:
        view, notes = _read(tensor, executor.pool.host.memory, advance), {}
        if executor.store.journal.durable:
            notes[NOTE_PREFIX + tensor.name] = _note(tensor, files.checksum_of(array_of(view)))
        await executor.run(_call(executor, request, [view], notes))
    except Error as error:
        if error.reason == "BAD_FILE":
            raise
        raise prefixed(error, f"cannot load {quoted(tensor.name)} from {tensor.path}") from None


def _read(tensor: FileTensor, host: CachingAllocator, advance: Callable[[int], object]) -> View:
    _charge = host.charge(tensor.loaded_bytes)
    array = tensor.read()
    check_shape(declared := Type(DTYPE_OF_NUMPY[DTYPE_OF[code_of(array.dtype)]], array.shape))
    view = host.empty_to_store(declared.dtype, array.shape)
    rest = bytes_of(view)
    for part in wire.pieces(array):
        rest[: len(part)] = part
        rest = rest[len(part) :]
        advance(len(part))
    return view


def _call(
    executor: Executor, request: service_pb2.RunRequest, inputs: list[View], notes: Mapping[str, bytes | None]
) -> Call:
    program = executor.engine.plans.program(request.SerializeToString(), tuple(map(str, range(len(inputs)))))
    internal = Request(executor.pool.host.memory, TRACE.get())
    return Call(internal, program, inputs, [False] * len(inputs), notes=notes)


def _note(tensor: FileTensor, checksum: str) -> bytes:
    return json.dumps(tensor.description.record(checksum), sort_keys=True).encode()


def _name_list(names: list[str]) -> str:
    others = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(map(quoted, names[:MAX_NAMED])) + others
