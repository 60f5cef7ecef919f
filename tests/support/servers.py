"""Real server processes, on loopback."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorsift as ts
from tensorsift._shared.status import from_rpc
from tensorsift.v1 import service_pb2_grpc

COMMAND = [sys.executable, "-m", "tensorsift_server"]


def wait_until(condition, seconds=60):
    """Poll `condition`, and return its first true result."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


def peak_resident_bytes(pid="self"):
    """A process's peak resident memory, from /proc. `getrusage` would start from its parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def socket_path():
    """A new path for a local socket. pytest's folders can be too long for one."""
    return Path(tempfile.gettempdir()) / f"tensorsift-test-{secrets.token_hex(8)}"


def error_of(call, *arguments, **options):
    """The SDK's error for a raw call that must fail."""
    try:
        call(*arguments, **options)
    except grpc.RpcError as failure:
        return from_rpc(failure)
    raise AssertionError("the call succeeded")


class Server:
    """A `tensorsift serve` process with these flags. `client` is an SDK client, and `stub` a raw stub.

    With `http`, it serves that too, at `url`.
    """

    def __init__(self, *flags, env=None, listen="127.0.0.1:0", socket=None, command=COMMAND, http=False):
        flags += ("--http-listen", "127.0.0.1:0" if http is True else http) if http else ()
        self.socket = socket or socket_path()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", "--child", "--listen", listen, "--socket", self.socket, *map(str, flags)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, **(env or {})},
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.log()
        self.address = line.split()[-1]
        self.url = self.process.stdout.readline().split()[-1] if http else None
        self.client = ts.connect(self.address)
        self.channel = grpc.insecure_channel(self.address, [("grpc.max_receive_message_length", -1)])
        self.stub = service_pb2_grpc.TensorServiceStub(self.channel)

    def log(self):
        file = self._log.fileno()  # Seeking would move the offset at which the server writes.
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def check_log(self):
        failures = [line for line in self.log().splitlines() if "Traceback" in line]
        assert not failures, "\n".join(failures[:3])

    def is_serving(self):
        reply = health_pb2_grpc.HealthStub(self.channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        return reply.status == reply.SERVING

    def resident_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def peak_resident_bytes(self):
        return peak_resident_bytes(self.process.pid)

    def used_bytes(self):
        return sum(device.memory_used for device in self.client.info().devices)

    def close(self):
        self.client.close()
        self.channel.close()
        self.process.terminate()
        with self.process, self._log:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            self.process.kill()
        self.socket.unlink(missing_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
