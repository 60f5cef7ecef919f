"""Loads tensor files into the store at a start, for `serve --load`.

A name is loaded again when its file changes, unless a caller has written the name since. To tell which side
has changed, the journal keeps a note for each loaded name, with its tensor's checksum at the last load. A
table's tensors are compared and loaded as one *group*, and any other tensor is a group by itself.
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
from tensorsift_server.store.catalogue import table_prefix_of_schema
from tensorsift_server.store.journal import Commit
from tensorsift_server.tables.layout import table_groups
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
    stale = [name for group in to_load for name in _stored_names(executor, group)]
    loaded = [tensors[name] for names in to_load.values() for name in names]
    _check_room(executor, loaded, stale)
    # Delete old versions first, to free their memory and so that an interrupted start leaves no mixture.
    for names in batches(stale, keep_tables=True):
        request = service_pb2.RunRequest(deletes=names)
        await executor.run(_call(executor, request, [], {NOTE_PREFIX + name: None for name in names}))
    if notes:
        await executor.store.commit(Commit([], {}, [], None, notes))
    with byte_bar("loading") as bar:
        for group, names in to_load.items():
            await _load_group(executor, group, [tensors[name] for name in names], bar.update)
    log.info(
        "loaded %d tensors, %d of them in place of older versions, and left %d as they were",
        len(loaded),
        len(stale),
        len(tensors) - len(loaded),
    )


async def _compare(
    executor: Executor, tensors: Mapping[str, FileTensor], side: Side
) -> tuple[dict[str, list[str]], dict[str, bytes | None]]:
    """Return the groups to load, and the new notes of names whose stored tensors stay as they are."""
    groups = table_groups(tensors)
    to_load: list[str] = []
    conflicts: list[str] = []
    unknown: list[str] = []
    notes: dict[str, bytes | None] = {}
    if not executor.store.journal.durable:
        return groups, notes
    with byte_bar("comparing") as bar:
        for group, names in groups.items():
            checksums, new_notes, before = {}, {}, _last_notes(executor, group)
            for name in names:
                checksum = checksums[NOTE_PREFIX + name] = _checksum(tensors[name])
                new_notes[NOTE_PREFIX + name] = _note(tensors[name], checksum)
                bar.update(tensors[name].description.layout.nbytes)
            if before == new_notes:
                continue
            stored = {
                NOTE_PREFIX + name: await _stored_checksum(executor, name)
                for name in _stored_names(executor, group)
            }
            if not stored or stored == {key: json.loads(note)["checksum"] for key, note in before.items()}:
                to_load.append(group)
            elif stored == checksums or (before and side == "stored"):
                notes |= dict.fromkeys(before) | new_notes
            else:
                (to_load if side == "file" else conflicts if before else unknown).append(group)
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
    return {group: groups[group] for group in to_load}, notes


def _stored_names(executor: Executor, group: str) -> list[str]:
    catalogue = executor.store.catalogue
    if prefix := table_prefix_of_schema(group):
        return [entry.name for entry in catalogue.listed(prefix)]
    return [group] if catalogue.find(group) else []


def _last_notes(executor: Executor, group: str) -> dict[str, bytes]:
    """The notes of the group's last load, by their keys."""
    notes = executor.store.journal.notes
    if prefix := table_prefix_of_schema(NOTE_PREFIX + group):
        return {key: note for key, note in notes.items() if key.startswith(prefix)}
    return {key: notes[key] for key in [NOTE_PREFIX + group] if key in notes}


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


async def _load_group(
    executor: Executor, group: str, tensors: list[FileTensor], advance: Callable[[int], object]
) -> None:
    """Store a group through the executor, as a caller's upload would, with its notes."""
    request, views = service_pb2.RunRequest(), list[View]()
    notes: dict[str, bytes | None] = dict.fromkeys(_last_notes(executor, group))
    TRACE.set(Trace("load"))
    try:
        for tensor in tensors:
            _, expires, sharded = tensor.description
            write = request.writes.add(name=tensor.name, value={"value": str(len(views))}, sharded=sharded)
            if expires:
                write.expire_time.FromMicroseconds(expires)
            views.append(_read(tensor, executor.pool.host.memory, advance))
            if executor.store.journal.durable:
                notes[NOTE_PREFIX + tensor.name] = _note(tensor, files.checksum_of(array_of(views[-1])))
        await executor.run(_call(executor, request, views, notes))
    except Error as error:
        if error.reason == "BAD_FILE":
            raise
        raise prefixed(error, f"cannot load {quoted(group)} from {tensors[0].path}") from None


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
