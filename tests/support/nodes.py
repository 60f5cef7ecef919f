"""A real Ray cluster on this machine: a head, which runs no shard, and workers."""

import contextlib
import os
import secrets
import tempfile
import warnings
from pathlib import Path

import psutil

from tests.support.isolation import require_loopback_only
from tests.support.servers import Server, wait_until

OBJECT_STORE_BYTES = 200 << 20
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_enable_worker_prestart": "0",  # Idle workers only cost time.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # Its monitor would count the machine's other processes.
    "RAY_raylet_start_wait_time_s": "60",
}


class Nodes:
    """The processes of a Ray cluster. Refuses to start unless loopback is the only network interface."""

    def __init__(self, workers):
        require_loopback_only()
        # Ray keeps Unix sockets here, whose paths must be short.
        self._folder = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
        # Given a token, Ray does not write one into the home folder.
        private = {
            "RAY_TMPDIR": self._folder.name,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        os.environ.update(ENVIRONMENT | private)
        from ray.cluster_utils import Cluster

        self._cluster = Cluster(shutdown_at_exit=False)
        self._add(num_cpus=0, num_gpus=0, include_dashboard=False)
        self.workers = []
        for _ in range(workers):
            self.add_worker()

    def _add(self, **options):
        """Start a node, with one retry: a Ray node sometimes fails to register, before our code runs."""
        options |= {"wait": False, "node_ip_address": "127.0.0.1", "object_store_memory": OBJECT_STORE_BYTES}
        try:
            return self._cluster.add_node(**options)
        except Exception as failure:  # Ray raises nothing more exact.
            logs = Path(self._folder.name).glob("ray/session_latest/logs/raylet*")
            log_tails = "\n".join(log.read_text(errors="replace")[-2000:] for log in logs)
            warnings.warn(f"starting a Ray node again: {failure}\n{log_tails}", stacklevel=1)
            return self._cluster.add_node(**options)

    def add_worker(self, gpus=0):
        self.workers.append(self._add(num_cpus=4, num_gpus=gpus))

    def kill_worker(self, node):
        """Kill a worker node and its shards with SIGKILL."""
        self.workers.remove(node)
        for process in [_raylet(node), *_raylet(node).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def shards(self, node=None):
        """The processes of the shards on one worker, or on all."""
        found = []
        for worker in [node] if node else self.workers:
            for process in _raylet(worker).children(recursive=True):
                try:
                    found += [process] * process.cmdline()[0].startswith("ray::ShardActor")
                except (psutil.Error, IndexError):
                    continue
        return found

    def gateway(self, shards, *flags):
        """Start a gateway server on this cluster, and wait until its shards are up."""
        require_loopback_only()
        server = Server("--ray", self.address, "--shards", shards, *flags)
        wait_for_shards(server.client)
        return server

    @property
    def address(self):
        return self._cluster.address

    def close(self):
        for node in self._cluster.list_all_nodes():
            node.kill_all_processes(check_alive=False, allow_graceful=False)
        self._folder.cleanup()


def wait_for_shards(client):
    wait_until(lambda: not any(device.fault for device in client.info().devices), 120)


def _raylet(node):
    return psutil.Process(node.all_processes["raylet"][0].process.pid)
