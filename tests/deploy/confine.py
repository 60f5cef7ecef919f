"""Podman turns IP forwarding on and leaves firewall chains and mounts, so it gets namespaces of its own.

    python -m tests.deploy.confine COMMAND...

runs a command in them, where only `online` reaches past loopback. With Docker it just runs the command.
"""

import os
import shutil
import subprocess
import sys

from tests.cluster.isolation import bring_up_loopback

_OUTER_NETWORK = "DEPLOY_TESTS_OUTER_NETWORK"
#: It names podman's DNS server, which cannot be shared with containers in another network namespace.
_NETWORK_STATE = "/run/containers/networks"


def docker_answers():
    return shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0


def online(*command):
    """`command`, made to run on the machine's own network, for what it must download."""
    outer = os.environ.get(_OUTER_NETWORK)
    return ("nsenter", f"--net={outer}", *command) if outer else command


def main(command):
    if _OUTER_NETWORK in os.environ:
        bring_up_loopback()
        subprocess.run(["mount", "--mkdir", "--types=tmpfs", "tmpfs", _NETWORK_STATE], check=True)
    elif not docker_answers():
        if os.geteuid() != 0:
            sys.exit("no Docker engine answers, and podman needs root here")
        os.environ[_OUTER_NETWORK] = f"/proc/{os.getpid()}/ns/net"  # So this process stays.
        sys.exit(subprocess.call(["unshare", "--net", "--mount", *sys.orig_argv]))
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
