"""Runs a command in new network and mount namespaces, to contain podman's side effects.

    python -m tests.deploy.confine COMMAND...

Podman turns IP forwarding on, and leaves firewall chains and mounts behind. In the namespaces, only commands
wrapped by `online` reach past loopback. If a Docker engine answers, the command runs without namespaces.
"""

import os
import shutil
import subprocess
import sys

from tests.support.isolation import bring_up_loopback

_OUTER_NETWORK = "DEPLOY_TESTS_OUTER_NETWORK"
#: Hidden by a tmpfs, since it names podman's DNS server, which another network namespace cannot share.
_NETWORK_STATE = "/run/containers/networks"


def docker_answers():
    return shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0


def online(*command):
    """`command`, wrapped to run in the machine's own network namespace, so that it can download."""
    outer = os.environ.get(_OUTER_NETWORK)
    return ("nsenter", f"--net={outer}", *command) if outer else command


def main(command):
    if _OUTER_NETWORK in os.environ:
        bring_up_loopback()
        subprocess.run(["mount", "--mkdir", "--types=tmpfs", "tmpfs", _NETWORK_STATE], check=True)
    elif not docker_answers():
        if os.geteuid() != 0:
            sys.exit("no Docker engine answers, and podman needs root here")
        os.environ[_OUTER_NETWORK] = f"/proc/{os.getpid()}/ns/net"  # So this process must not exec.
        sys.exit(subprocess.call(["unshare", "--net", "--mount", *sys.orig_argv]))
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
