"""The small programs of a pod's three containers. The first argument names one.

A node keeps whatever a container's first process prints, so the guest must not speak on that process's own
streams. An exec's streams are not kept. The caller execs `knock` in a second container, where no command can
reach it, and `knock` hands its streams to the sandbox's first process, which then becomes the guest.
"""

from __future__ import annotations

import _socket as socket
import marshal
import os
import struct
import sys
import time

SANDBOX, DOOR = b"\0executor-sandbox", b"\0executor-door"
_AF_NETLINK = 16


def delete_interfaces() -> None:
    if os.environ["POD_IP"] == os.environ["NODE_IP"]:
        sys.exit("this pod has the node's own network")
    kernel = socket.socket(_AF_NETLINK, socket.SOCK_RAW)
    delete_link, request_and_acknowledge = 17, 5
    for index, name in socket.if_nameindex():
        if name != "lo":
            # One that stays is named by the verification.
            kernel.send(struct.pack("=IHHII4xi8x", 32, delete_link, request_and_acknowledge, 0, 0, index))
            kernel.recv(4096)


def prepare(closed: str, *names_and_texts: str) -> None:
    delete_interfaces()
    os.chmod("/tmp", 0o1777)
    os.mkdir(closed, 0o700)
    for name, text in zip(names_and_texts[::2], names_and_texts[1::2]):
        with open(f"{closed}/{name}", "w") as file:
            file.write(text)
            os.fchmod(file.fileno(), 0o644)


def accept_one(address: bytes, seconds: str) -> int:
    """Ends the container if the owner never comes."""
    listener = socket.socket(socket.AF_UNIX)
    listener.settimeout(float(seconds))
    listener.bind(address)
    listener.listen(1)
    line: int = listener._accept()[0]  # type: ignore[attr-defined]
    listener.close()
    return line


def connect(address: bytes) -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    deadline = time.monotonic() + 30
    while line.connect_ex(address):
        if time.monotonic() > deadline:
            sys.exit("the sandbox's container does not listen")
        time.sleep(0.005)
    return line


def door(seconds: str) -> None:
    os.read(accept_one(DOOR, seconds), 1)


def knock() -> None:
    """Lives as long as the guest, and the door as long as this."""
    held, line = connect(DOOR), connect(SANDBOX)
    line.sendmsg([b"x"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("ii", 0, 1))])
    while complaint := line.recv(4096):
        os.write(2, complaint)
    held.close()


def read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return data


def wait(seconds: str) -> None:
    line = socket.socket(fileno=accept_one(SANDBOX, seconds))
    streams = struct.unpack("ii", line.recvmsg(1, socket.CMSG_SPACE(8))[1][0][2])
    for number, stream in enumerate((*streams, line.detach())):
        os.dup2(stream, number)
        os.close(stream)
    with open("/proc/self/environ", "rb") as variables:
        os.write(1, variables.read() + b"\0")
    command, environment = marshal.loads(read(int(read(10))))
    os.execvpe(command[0], command, environment)


globals()[sys.argv[1]](*sys.argv[2:])
