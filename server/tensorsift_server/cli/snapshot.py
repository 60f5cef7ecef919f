"""Saves tensors as they were at one moment, straight from the wire to a file."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click
import grpc

import tensorsift as ts
from tensorsift import _wire
from tensorsift._calls import Attempts
from tensorsift._dtypes import DTYPE_OF
from tensorsift._errors import from_rpc
from tensorsift.v1 import service_pb2
from tensorsift_server.cli import files
from tensorsift_server.cli.progress import byte_bar
from tensorsift_server.plan.messages import MAX_ITEMS

ATTEMPTS = 20
CALL_BYTES = 12 << 20  # Of names and shapes, which leaves room in a message for the inputs that are inline.
TENSOR_BYTES = 512  # The most that a request or a reply spends on a tensor, apart from its name, twice.


def batches(names: Iterable[str]) -> Iterator[list[str]]:
    """As many names at a time as one call can read or write."""
    batch: list[str] = []
    room = CALL_BYTES
    for name in names:
        needed = TENSOR_BYTES + 2 * len(name.encode())
        if needed > room or len(batch) == MAX_ITEMS:
            yield batch
            batch, room = [], CALL_BYTES
        batch.append(name)
        room -= needed
    if batch:
        yield batch


def save(client: ts.Client, names: Iterable[str] | None, path: Path) -> dict[str, files.Layout]:
    """Save these tensors, or with None, all of them. Gives what was saved."""
    retries, changes = Attempts(None), 0
    while changes < ATTEMPTS:
        listed = client.list() if names is None else list(map(client.stat, dict.fromkeys(names)))
        try:
            if (saved := _save(client, listed, path, names is None)) is not None:
                return saved
        except (ts.NotFound, ts.Conflict):
            pass
        except (ts.Unavailable, ts.ResourceExhausted) as error:
            time.sleep(retries.after(error).seconds)
            continue
        changes += 1
    raise click.ClickException(f"the tensors changed during each of {ATTEMPTS} attempts; pause the writers")


def _save(
    client: ts.Client, listed: list[ts.Handle], path: Path, everything: bool
) -> dict[str, files.Layout] | None:
    """The moment is that of the first call. Any others insist on etags that were listed before it."""
    # The widest elements go first, so that each tensor is aligned in the file.
    handles = {one.name: one for one in sorted(listed, key=lambda one: -one.dtype.itemsize)}
    first, *others = list(batches(handles)) or [[]]
    layouts = {name: files.Layout(one.dtype, one.shape) for name, one in handles.items()}
    with contextlib.ExitStack() as opened:
        chunks = opened.enter_context(_reading(client, first, {}, layouts)) if first else iter(())
        if everything and any(one.name not in handles for one in client.list()):
            return None
        bar = opened.enter_context(byte_bar("receiving"))
        bar.total = sum(layout.nbytes for layout in layouts.values())

        def every_chunk() -> Iterator[files.Chunk]:
            yield from chunks
            for batch in others:
                etags = {name: handles[name].etag for name in batch}
                with _reading(client, batch, etags, {}) as more:
                    yield from more

        files.write_tensors(path, layouts, _counted(every_chunk(), bar.update))
    return layouts


@contextlib.contextmanager
def _reading(
    client: ts.Client, names: list[str], etags: dict[str, str], layouts: dict[str, files.Layout]
) -> Iterator[Iterator[files.Chunk]]:
    """The bytes of these tensors, in order. On entry the server has its snapshot, and `layouts` its types."""
    request = service_pb2.RunRequest(outputs=[{"stored": name} for name in names], etags=etags)
    messages = iter([_wire.encode_header(request.SerializeToString())])
    replies = client._link().stream(messages, client._calls._attempts(None).time_left(), client._metadata)
    parts = (_wire.decode_part(service_pb2.RunStreamResponse, raw) for raw in replies)

    def chunks() -> Iterator[files.Chunk]:
        for position, name in enumerate(names):
            left = layouts[name].nbytes
            while left:
                part = next(parts, None)
                chunk = getattr(part, "chunk", part)
                if chunk is None or chunk.tensor != position or len(chunk.data) > left:
                    raise ts.Unavailable("REPLY_CUT_SHORT", f"the reply lacks some bytes of {name!r}")
                left -= len(chunk.data)
                yield chunk.data

    try:
        for name, tensor in zip(names, next(parts).header.outputs, strict=True):
            layouts[name] = files.Layout(DTYPE_OF[tensor.dtype], tuple(tensor.shape))
        yield chunks()
    except grpc.RpcError as failure:
        raise from_rpc(failure) from None
    finally:
        replies.cancel()


def _counted(chunks: Iterable[files.Chunk], advance: Callable[[int], object]) -> Iterator[files.Chunk]:
    for chunk in chunks:
        advance(len(chunk))
        yield chunk
