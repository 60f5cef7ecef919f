"""The server's pool of devices, and the choice of one for each program."""

import asyncio
import logging
import re
from collections.abc import Iterator, Mapping, Sequence

from tensorsift import FailedPrecondition, InvalidArgument, Unavailable
from tensorsift_kernels.compiler.pool import COMPILE_POOL
from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.cuda.discovery import CudaUnavailable, open_gpus
from tensorsift_server.device.device import Device
from tensorsift_server.errors import quoted

log = logging.getLogger(__name__)

GPU_SHARE = 0.8  # Of a card's free memory; the rest is left to the driver and to other processes.
_NAME = re.compile(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?")


class DevicePool:
    """The devices that a server uses."""

    def __init__(self, names: Sequence[str], host_memory: int) -> None:
        """Open the named devices, or with no names, the CPU and every usable GPU."""
        for name in names:
            _check_name(name)
        #: The CPU. Requests and replies use its memory, even if programs may not run on it.
        self.host = Device(CpuBackend(), host_memory)
        self.devices = [self.host] if not names or "cpu" in names else []
        self._no_gpu = "start the server with --device cuda"
        if not names or set(names) != {"cpu"}:
            self.devices += self._open_gpus([name for name in names if name != "cpu"])

    def __iter__(self) -> Iterator[Device]:
        """The host, and every other device."""
        return iter(dict.fromkeys([self.host, *self.devices]))

    def place(self, asked: str, held: Mapping[Device, int]) -> Device:
        """The device for a program, given how many of its bytes each one holds."""
        if asked:
            candidates = self.named(asked)
        elif not (candidates := [device for device in self.devices if not device.fault]):
            raise Unavailable("DEVICE_LOST", "every device has failed; restart the server")
        if len(candidates) == 1:
            return candidates[0]
        return max(
            candidates, key=lambda device: (held.get(device, 0), -sum(device.queued), device.memory.room())
        )

    def named(self, name: str) -> list[Device]:
        """The working devices that match `name`. Raises if there is none."""
        _check_name(name)
        matching = [device for device in self.devices if _matches(name, device)]
        if working := [device for device in matching if not device.fault]:
            return working
        if matching:
            raise FailedPrecondition("DEVICE_LOST", f"{matching[0].name} has failed: {matching[0].fault}")
        present = ", ".join(device.name for device in self.devices)
        advice = f"; {self._no_gpu}" if present == "cpu" else ""
        raise FailedPrecondition("NO_SUCH_DEVICE", f"this server has {present}, and no {name}{advice}")

    async def compile(self) -> None:
        """Wait until every kernel is cached. Calls can run meanwhile, and the kernels they need go first."""
        wanted = dict.fromkeys(
            kernel for device in self.devices for kernel in device.backend.specialisations()
        )
        if compiles := await asyncio.to_thread(COMPILE_POOL.submit, wanted):
            log.info("compiling %d kernels; `tensorsift compile` does this ahead of time", len(compiles))
            for compiled in compiles:
                await asyncio.shield(asyncio.wrap_future(compiled))
        self.host.runs_inline = True

    def close(self) -> None:
        for device in self:
            device.close()
        COMPILE_POOL.close()

    def _open_gpus(self, names: list[str]) -> list[Device]:
        try:
            gpus = [Device(backend, int(backend.free_bytes() * GPU_SHARE)) for backend in open_gpus()]
        except CudaUnavailable as error:
            if names:
                raise FailedPrecondition("NO_SUCH_DEVICE", f"cannot use {names[0]}: {error}") from None
            self._no_gpu = str(error)
            return []
        for name in names:
            if not any(_matches(name, gpu) for gpu in gpus):
                found = ", ".join(gpu.name for gpu in gpus)
                raise FailedPrecondition("NO_SUCH_DEVICE", f"cannot use {name}: the usable GPUs are {found}")
        return [gpu for gpu in gpus if not names or any(_matches(name, gpu) for name in names)]


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidArgument("BAD_DEVICE", f"{quoted(name)} is not a device; use cpu, cuda or cuda:N")


def _matches(name: str, device: Device) -> bool:
    return name in (device.name, device.name.partition(":")[0])
