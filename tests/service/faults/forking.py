"""Real servers that start in milliseconds: each is forked from a process that has imported everything."""

import contextlib
import ctypes
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import grpc

import tensorsift as ts
from tensorsift.v1 import service_pb2_grpc


class StartFailed(Exception):
    """The server exited without listening. The message is its log."""


class ForkServer:
    """A process that has imported the server. On request it forks a server, or waits for one to exit."""

    def __init__(self, shim):
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(120)
        with theirs:
            env = {**os.environ, **({"LD_PRELOAD": str(shim)} if shim else {})}
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())], pass_fds=[theirs.fileno()], env=env
            )

    def call(self, request, files=()):
        socket.send_fds(self._socket, [json.dumps(request).encode()], files)
        return int(self._socket.recv(64))

    def close(self):
        self._process.kill()
        self._process.wait()
        self._socket.close()


class ForkedServer:
    """A `tensorsift serve` process. `storage` is its data folder, a `Disk`, or None.

    `injected` has the arguments of `injection.inject`, for its store.
    """

    def __init__(self, fork_server, storage, *flags, injected=None):
        self._fork_server, self._disk = fork_server, storage if hasattr(storage, "watch") else None
        flags += ("--data-dir", storage.path if self._disk else storage) if storage else ()
        arguments = ["serve", "--child", "--listen", "127.0.0.1:0", "--device", "cpu", *map(str, flags)]
        self._closing = contextlib.ExitStack()
        self.socket = Path(self._closing.enter_context(tempfile.TemporaryDirectory())) / "socket"
        arguments += ["--socket", str(self.socket)]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        (stdin, stdin_writer), (output, stdout) = os.pipe(), os.pipe()
        request = {"arguments": arguments, "watch": self._disk and storage.watch, "injected": injected}
        self.pid = fork_server.call(request, [stdin, stdout, self._log.fileno()])
        os.close(stdin)
        os.close(stdout)
        self._closing.callback(os.close, stdin_writer)
        line = self._closing.enter_context(os.fdopen(output)).readline()
        if not line.startswith("listening on "):
            status = self._wait()
            assert status == 1, self.log()
            raise StartFailed(self.log())
        self.address = address = line.split()[-1]
        self.client = self._closing.enter_context(ts.connect(address))
        self.channel = self._closing.enter_context(grpc.insecure_channel(address))
        self.stub = service_pb2_grpc.TensorServiceStub(self.channel)

    def log(self):
        if not self._log.closed:
            file = self._log.fileno()  # Seeking would move the offset at which the server writes.
            self._text = os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")
        return self._text

    def kill(self):
        """Send SIGKILL and nothing more, so calls under way fail as in a crash. Call `close` afterwards."""
        os.kill(self.pid, signal.SIGKILL)

    def stop(self):
        os.kill(self.pid, signal.SIGTERM)
        assert self._wait() == 0, self.log()

    def close(self):
        if not self._log.closed:
            self.kill()
            self._wait()

    def _wait(self):
        status = self._fork_server.call({"wait": self.pid})
        self._closing.close()
        if self._disk:
            self._disk.server_ended()
        with self._log:
            assert "Traceback" not in self.log(), self.log()
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _run_fork_server(channel):
    from tensorsift_kernels.cpu.backend import CpuBackend
    from tensorsift_server.cli import main
    from tensorsift_server.cli.bootstrap import server  # noqa: F401

    for kernel in CpuBackend().specialisations():
        _ = kernel.path  # Hashes the sources once for all servers.
    # With a cold cache, each of hundreds of killed servers would leave compilers at work on all the kernels.
    CpuBackend.specialisations = lambda _: []
    gc.freeze()
    while True:
        message, files, *_ = socket.recv_fds(channel, 1 << 16, 3)
        if not message:
            return
        request = json.loads(message)
        if "wait" in request:
            answer = os.waitstatus_to_exitcode(os.waitpid(request["wait"], 0)[1])
        elif not (answer := os.fork()):
            channel.close()
            _become_server(main.main, request, files)
        for file in files:
            os.close(file)
        channel.send(b"%d" % answer)


def _inject_into_store(arguments):
    from tensorsift_server.store.store import Store

    inject, construct = (
        runpy.run_path(Path(__file__).parents[2] / "support/injection.py")["inject"],
        Store.__init__,
    )

    def injected(store, *own):
        construct(store, *own)
        inject(store, *arguments)

    Store.__init__ = injected


def _become_server(main, request, files):
    status = 2
    try:
        for number, file in enumerate(files):
            os.dup2(file, number)
        if request["watch"]:
            ctypes.CDLL(None).watch(*map(os.fsencode, request["watch"]))
        if request["injected"]:
            _inject_into_store(request["injected"])
        sys.argv[1:] = request["arguments"]
        main()
    except SystemExit as end:
        status = end.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _run_fork_server(socket.socket(fileno=int(sys.argv[1])))
