"""Runs docker-compose.yml on Docker, or on podman if no Docker engine answers."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

from tests.deploy.confine import docker_answers, online
from tests.support.servers import wait_until

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
TOOLS = ROOT / "build/deploy"
IMAGE = f"localhost/tensorsift-test:{zlib.crc32(bytes(ROOT)):x}"  # One for each checkout.
AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"


def run(*command, env=None, **options):
    """The standard output of a command that must succeed."""
    env = {**os.environ, **(env or {})}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def free_ports(count):
    with contextlib.ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class Docker:
    """The container engine. Calling it runs the engine's command, and returns the output."""

    program = "docker"

    def __init__(self):
        self.env = {"TENSORSIFT_IMAGE": IMAGE}

    def __call__(self, *arguments):
        return run(self.program, *arguments, env=self.env, cwd=ROOT)

    def build(self, *flags):
        command = [self.program, "build", *flags, "--target=cpu", "-t", IMAGE, "-f", "deploy/Dockerfile", "."]
        run(*online(*command), env=self.env, cwd=ROOT)

    def inspect(self, container):
        return json.loads(self("inspect", container))[0]

    def is_healthy(self, container):
        return self.inspect(container)["State"]["Health"]["Status"] == "healthy"

    def close(self):
        pass


class Podman(Docker):
    """Podman, serving Docker's API on a private socket, with base images that are built locally."""

    program = "podman"

    def __init__(self):
        super().__init__()
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name, "podman.sock")
        self.env |= {
            "CONTAINERS_CONF": str(HERE / "containers.conf"),
            "DOCKER_HOST": f"unix://{path}",
            "PROMETHEUS_IMAGE": "localhost/tensorsift-test-prometheus",
        }
        run(*online(HERE / "podman.sh", TOOLS), env=self.env)
        command = ["podman", "system", "service", "--time=0", f"unix://{path}"]
        self._service = subprocess.Popen(command, env=os.environ | self.env)
        wait_until(path.exists)

    def build(self, *flags):
        base = ["--pull-never", "--build-arg=BASE=localhost/tensorsift-test-base"]
        index = ["--network=host", f"--volume={AUTHORITIES}:{AUTHORITIES}:ro"]  # For pip's downloads.
        super().build("--format=docker", "--layers", *base, *index, *flags)

    def is_healthy(self, container):
        """Without systemd, podman runs a health check only when asked."""
        command = ["podman", "healthcheck", "run", container]
        return subprocess.run(command, env=os.environ | self.env, capture_output=True).returncode == 0

    def close(self):
        self._service.terminate()
        self._service.wait()
        self._folder.cleanup()


def open_engine():
    return Docker() if docker_answers() else Podman()


class Stack:
    """A private compose project on free ports. Exiting the context removes its containers and volumes."""

    def __init__(self, engine, *overrides, **variables):
        self.engine = engine
        names = ["TENSORSIFT_PORT", "TENSORSIFT_HTTP_PORT", "TENSORSIFT_METRICS_PORT", "PROMETHEUS_PORT"]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.address, self.http, self.metrics, self.prometheus = (
            f"127.0.0.1:{port}" for port in ports.values()
        )
        self._env = engine.env | {name: str(value) for name, value in (ports | variables).items()}
        self._command = ["docker-compose", "-p", f"tensorsift-test-{secrets.token_hex(4)}"]
        self._command += [f"--file={name}" for name in ("docker-compose.yml", *overrides)]

    def compose(self, *arguments):
        return run(*self._command, *arguments, env=self._env, cwd=ROOT)

    @property
    def container(self):
        return self.compose("ps", "--all", "--quiet", "server").strip()

    def log(self):
        return self.compose("logs", "--no-log-prefix", "server")

    def up(self, *flags):
        """Start the server, and wait until its health check passes."""
        self.compose("up", "--detach", "--no-build", *flags, "server")
        container, deadline = self.container, time.monotonic() + 120
        while not self.engine.is_healthy(container):
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.5)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.compose("--profile", "monitoring", "--profile", "demo", "down", "--volumes")
