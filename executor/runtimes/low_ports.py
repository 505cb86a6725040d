"""Letting a sandbox listen on ports below 1024 of its own loopback, as Docker does by default.

The setting belongs to the sandbox's network namespace, and gives no capability.
"""

import os
import shutil
import subprocess
from contextlib import suppress

from executor.util.paths import SYSTEM_PATH

_SECONDS = 10
# A process with threads cannot join a user namespace, so this runs in one of its own.
_SCRIPT = """\
import ctypes, fcntl, os, sys
NS_GET_USERNS, network = 0xB701, int(sys.argv[1])
setns = ctypes.CDLL(None).setns
if setns(network, 0):
    setns(fcntl.ioctl(network, NS_GET_USERNS), 0)
    setns(network, 0)
if os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
    os.write(os.open("/proc/sys/net/ipv4/ip_unprivileged_port_start", os.O_WRONLY), b"0")
"""


def allow_low_ports(guest_pid: int) -> None:
    """Does nothing where this user does not own the sandbox's namespaces."""
    python = shutil.which("python3", path=SYSTEM_PATH)
    with (
        suppress(OSError, subprocess.TimeoutExpired),
        open(f"/proc/{guest_pid}/ns/net", "rb", buffering=0) as network,
    ):
        if python and not os.path.samestat(os.fstat(network.fileno()), os.stat("/proc/self/ns/net")):
            subprocess.run(
                [python, "-I", "-S", "-c", _SCRIPT, str(network.fileno())],
                pass_fds=[network.fileno()],
                cwd="/",
                env={},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS,
                check=False,
            )
