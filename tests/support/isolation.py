"""Runs a command in a network namespace that has only loopback.

    python -m tests.support.isolation COMMAND...

Ray probes cloud metadata addresses, so it is started only in such a namespace. The command gets a PID
namespace too, so that no process outlives it.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def require_loopback_only():
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise RuntimeError(
            f"Ray is not started beside the interfaces {others}; use make test-cluster or bench-cluster"
        )


def bring_up_loopback():
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _supervise(command):
    """Run the command from the namespace's first process, which must reap the orphans of killed nodes."""
    require_loopback_only()
    bring_up_loopback()
    child = subprocess.Popen(command)
    while (ended := os.wait())[0] != child.pid:
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    if os.getpid() == 1:
        _supervise(sys.argv[1:])
    os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, __file__, *sys.argv[1:]])
