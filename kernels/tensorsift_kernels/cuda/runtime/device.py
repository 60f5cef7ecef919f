"""One GPU, with its memory, its loaded kernels and a stream for each host thread."""

import re
import struct
import threading
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels.compiler.pool import COMPILE_POOL
from tensorsift_kernels.cuda.runtime import driver, numba_compat
from tensorsift_kernels.cuda.runtime.kernel import THREADS, Kernel, Variant
from tensorsift_kernels.cuda.runtime.memory import Context
from tensorsift_kernels.cuda.runtime.stream import STAGE_BYTES, TABLE_BYTES, Stream
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import Buffer, View

# Blocks per multiprocessor for a grid-stride loop. It is a few times the number that fit at once, so
# that the last wave is a small part of the whole and other streams' blocks get a turn.
BLOCKS_PER_PROCESSOR = 32
SLAB_BYTES = 32 << 20  # The scores that a search holds at a time. They fit an H100's L2 cache.
LONG_ROW = 1 << 31  # From this row length, `topk` of 4-byte elements needs 128-bit packed keys.
_WORD_MASK = (1 << 64) - 1


class Gpu:
    """The memory, transfer and launch methods of the CUDA backend, for one card.

    Its size limits are attributes, so that tests can reach every path with small inputs.
    """

    def __init__(self, ordinal: int) -> None:
        device = driver.query("cuDeviceGet", ordinal)
        model = driver.call("cuDeviceGetName", 256, device)[0].partition(b"\0")[0].decode()
        self.processors = driver.device_attribute(device, "MULTIPROCESSOR_COUNT")
        self.name = f"cuda:{ordinal}"
        self.description = f"{model}, {self.processors} multiprocessors"
        self.max_blocks = self.processors * BLOCKS_PER_PROCESSOR
        self.stage_bytes = STAGE_BYTES
        self.slab_bytes = SLAB_BYTES
        self.long_row = LONG_ROW
        self._context = Context(device)
        self._threads = threading.local()
        self._loaded: dict[Variant, int] = {}

    # Memory

    def free_bytes(self) -> int:
        """The bytes of the card's memory that no process holds."""
        return self._context.free_bytes()

    def allocate(self, nbytes: int) -> Buffer:
        return self._context.allocate(nbytes)

    def resize(self, buffer: Buffer, nbytes: int) -> bool:
        return False

    def shrink(self, buffer: Buffer, nbytes: int) -> bool:
        return False

    def upload(self, data: NDArray[np.uint8], out: View) -> None:
        stream = self._stream()
        stream.upload(data, out.address)
        stream.retain(out)

    def download(self, x: View, out: NDArray[np.uint8]) -> None:
        self._stream().download(x.address, out)

    def synchronize(self) -> None:
        self._stream().synchronize()

    def fill_bytes(self, out: View, byte: int = 0) -> View:
        """Queue a fill of a dense view with `byte`, and return the view."""
        if out.size:
            stream = self._stream()
            driver.call("cuMemsetD8Async", out.address, byte, out.nbytes, stream.handle)
            stream.retain(out)
        return out

    def read(self, x: View) -> list[int]:
        """Download a dense view of signed integers, which waits for queued work."""
        out = np.empty(x.size, f"i{x.dtype.size}")
        self.download(x, out.view(np.uint8))
        return out.tolist()

    # Kernels

    def blocks_for(self, count: int, per_block: int = THREADS) -> int:
        """The number of blocks for a grid-stride loop over `count` work items."""
        return min(-(-count // per_block), self.max_blocks)

    def pipelined(self) -> AbstractContextManager[None]:
        """Queue several kernels with no wait between them.

        Use it when they share large buffers, which a wait would not free.
        """
        return self._stream().pipelined()

    def run(self, launch: Launch, kernel: Kernel | Variant, blocks: int, *arguments: Any) -> None:
        """Queue a kernel on this thread's stream, unless the launch is cancelled or `blocks` is 0.

        A pointer's argument is a `View`, None for null, or a short list of integers and views, which is
        uploaded as int64s. Integers are taken modulo 2**64.
        """
        launch.check()
        if not blocks:
            return
        variant = kernel[()] if isinstance(kernel, Kernel) else kernel
        stream = self._stream()
        function = self.load(variant, launch)
        packed = _Arguments(arguments, stream.tables.address)
        if packed.tables:
            stream.upload(np.array(packed.tables, np.uint64).view(np.uint8), stream.tables.address)
        stream.launch(function, blocks, THREADS, packed.words)
        stream.retain(*packed.views)

    def load(self, variant: Variant, launch: Launch) -> int:
        """The driver's handle of a kernel. The first use compiles it, unless it is cached."""
        if function := self._loaded.get(variant):
            return function
        self._context.bind()
        ptx = COMPILE_POOL.fetch(variant.kernel.specialisation(variant.types, numba_compat.TARGET), launch)
        (entry,) = re.findall(rb"\.entry (\w+)", ptx)
        function = driver.query("cuModuleGetFunction", driver.query("cuModuleLoadData", ptx), entry)
        return self._loaded.setdefault(variant, function)

    def _stream(self) -> Stream:
        """This thread's stream. Also binds the thread to this card, since it may have used another."""
        self._context.bind()
        stream: Stream | None = getattr(self._threads, "stream", None)
        if stream is None:
            stream = self._threads.stream = Stream(self._context, self.stage_bytes)
        return stream


class _Arguments:
    """A launch's arguments, flattened to one 64-bit word for each of the kernel's scalar parameters."""

    __slots__ = ("_tables_address", "tables", "views", "words")

    def __init__(self, arguments: tuple[Any, ...], tables_address: int) -> None:
        self.words: list[int] = []
        self.views: list[View] = []
        self.tables: list[int] = []
        self._tables_address = tables_address
        self._add(arguments)
        if 8 * len(self.tables) > TABLE_BYTES:
            raise ValueError(f"a launch's tables hold {TABLE_BYTES // 8} words, not {len(self.tables)}")

    def _add(self, arguments: tuple[Any, ...]) -> None:
        for argument in arguments:
            if isinstance(argument, int):  # The commonest case comes first.
                self.words.append(argument)
            elif isinstance(argument, View):
                self.views.append(argument)
                self.words.append(argument.address)
            elif isinstance(argument, tuple):
                self._add(argument)
            elif isinstance(argument, list):
                self.words.append(self._tables_address + 8 * len(self.tables))
                self.views += [item for item in argument if isinstance(item, View)]
                self.tables += [
                    item.address if isinstance(item, View) else item & _WORD_MASK for item in argument
                ]
            elif isinstance(argument, float):
                self.words += struct.unpack("Q", struct.pack("d", argument))
            else:
                self.words.append(int(argument or 0))
