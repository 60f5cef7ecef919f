"""Saves a consistent snapshot of tensors to a file, streaming them without holding any in memory."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click

import tensorsift as ts
from tensorsift._client import Attempt
from tensorsift._retries import Attempts
from tensorsift._shared import wire
from tensorsift._shared.dtypes import DTYPE_OF
from tensorsift.v1 import service_pb2
from tensorsift_server.cli import files
from tensorsift_server.cli.progress import byte_bar
from tensorsift_server.plan.validate import MAX_ITEMS
from tensorsift_server.tables.layout import table_groups

ATTEMPTS = 20
CALL_BYTES = 12 << 20  # One call's limit for names and shapes. The rest of a message is for inline inputs.
TENSOR_BYTES = 512  # A tensor's largest share of a request or a reply, beside two copies of its name.
SMALL_BATCH = 64  # Even a full server has room for a call with this many names.
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)


def batches(names: Iterable[str], most: int = MAX_ITEMS, keep_tables: bool = False) -> Iterator[list[str]]:
    """Split names into the largest batches that one call can read or write, of up to `most` each.

    With `keep_tables`, a table's names stay in one batch, as a write of them needs.
    """
    batch: list[str] = []
    room = CALL_BYTES
    for group in table_groups(names).values() if keep_tables else ([name] for name in names):
        needed = sum(TENSOR_BYTES + 2 * len(name.encode()) for name in group)
        if batch and (needed > room or len(batch) + len(group) > most):
            yield batch
            batch, room = [], CALL_BYTES
        batch += group
        room -= needed
    if batch:
        yield batch


def smaller_batch(error: ts.Error, size: int) -> int | None:
    """The size of batch to try next, if a call may have been refused for the memory that its names take."""
    is_final = error.reason == "MEMORY_FULL" and error.retry_after is None
    return size // 2 if is_final and size > SMALL_BATCH else None


def save(client: ts.Client, names: Iterable[str] | None, path: Path) -> dict[str, files.Description]:
    """Save these tensors, or with None, all of them, and return their descriptions."""
    retries, changes, most = Attempts(None), 0, MAX_ITEMS
    etags: dict[str, str] = {}
    busy: set[str] = set()
    while changes < ATTEMPTS:
        listed = client.list() if names is None else list(map(client.stat, dict.fromkeys(names)))
        if not listed:
            raise click.ClickException(
                f"the server at {client.address} has no tensors that you may read, so {path} was not written"
            )
        busy.update(
            handle.name for handle in listed if etags.setdefault(handle.name, handle.etag) != handle.etag
        )
        # The widest dtypes go first, so that each tensor is aligned in the file.
        listed.sort(key=lambda handle: -handle.dtype.itemsize)
        if len(list(batches((handle.name for handle in listed), most))) > 1:
            listed.sort(key=lambda handle: handle.name not in busy)  # Only the first call's may change.
        try:
            if (saved := _try_save(client, listed, most, path, names is None)) is not None:
                return saved
        except (ts.NotFound, ts.Conflict):
            pass
        except (ts.Unavailable, ts.ResourceExhausted) as error:
            if smaller := smaller_batch(error, min(most, len(listed))):
                most = smaller
            else:
                time.sleep(retries.pause_after(error))
            continue
        changes += 1
    raise click.ClickException(f"the tensors changed during each of {ATTEMPTS} attempts; pause the writers")


def _try_save(
    client: ts.Client, listed: list[ts.Handle], most: int, path: Path, everything: bool
) -> dict[str, files.Description] | None:
    """One attempt to save. Returns None if `everything` is wanted and a name is new since the listing.

    The snapshot is that of the first call. Later calls require the etags of the listing, which preceded it.
    """
    handles = {handle.name: handle for handle in listed}
    first, *others = batches(handles, most)
    with contextlib.ExitStack() as opened:
        first_call = opened.enter_context(contextlib.ExitStack())
        header, chunks = first_call.enter_context(_open_snapshot(client, first, {}))
        if everything and header.tensor_count != len(handles):  # Every listed name is there, but others too.
            return None
        handles |= {info.name: ts.Handle(info) for info in header.reads}
        tensors = {name: _description(handle) for name, handle in handles.items()}
        is_plain = not any(tensor.expires or tensor.sharded for tensor in tensors.values())
        if everything and path.suffix.lower() == ".npy" and not is_plain:
            raise click.ClickException("a .npy file would lose the expiry or the sharding; use .safetensors")
        bar = opened.enter_context(byte_bar("receiving"))
        bar.total = sum(tensor.layout.nbytes for tensor in tensors.values())

        def every_chunk() -> Iterator[files.Chunk]:
            yield from chunks
            first_call.close()  # The server then has its memory back for the next.
            for batch in others:
                with _open_snapshot(client, batch, {name: handles[name].etag for name in batch}) as (_, more):
                    yield from more

        files.write_tensors(path, tensors, _with_progress(every_chunk(), bar.update))
    return tensors


def _description(handle: ts.Handle) -> files.Description:
    expires = (handle.expires - _EPOCH) // datetime.timedelta(microseconds=1) if handle.expires else None
    return files.Description(files.Layout(handle.dtype, handle.shape), expires, handle.device == "shards")


@contextlib.contextmanager
def _open_snapshot(
    client: ts.Client, names: list[str], etags: dict[str, str]
) -> Iterator[tuple[service_pb2.RunResponse, Iterator[files.Chunk]]]:
    """Start a streamed read of these tensors, and yield its header and their bytes in order."""
    request = service_pb2.RunRequest(outputs=[{"stored": name} for name in names], etags=etags, describe=True)
    messages = iter([wire.encode_header(request.SerializeToString())])

    def chunks() -> Iterator[files.Chunk]:
        for position, tensor in enumerate(header.outputs):
            left = files.Layout(DTYPE_OF[tensor.dtype], tuple(tensor.shape)).nbytes
            while left:
                part = next(parts, None)
                chunk = getattr(part, "chunk", part)
                if chunk is None or chunk.tensor != position or len(chunk.data) > left:
                    message = f"the reply lacks some bytes of {names[position]!r}"
                    raise ts.Unavailable("REPLY_CUT_SHORT", message)
                left -= len(chunk.data)
                yield chunk.data

    timeout = client._calls.attempts(None).time_left()
    with (
        Attempt(client, is_bulk=True, is_write=False) as connection,
        contextlib.closing(connection.stream(messages, timeout)) as replies,
    ):
        parts = (wire.decode_part(service_pb2.RunStreamResponse, raw) for raw in replies)
        header = next(parts).header
        yield header, chunks()


def _with_progress(chunks: Iterable[files.Chunk], advance: Callable[[int], object]) -> Iterator[files.Chunk]:
    for chunk in chunks:
        advance(len(chunk))
        yield chunk
