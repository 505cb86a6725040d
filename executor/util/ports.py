"""Ports of this machine's loopback: listening on one, and learning what does without connecting to it."""

import errno
import os
import socket
from collections.abc import Collection
from contextlib import ExitStack, suppress

from executor.guest import sockets
from executor.util.forks import drop_on_fork, no_fork
from executor.util.paths import make_state_folder, state_home
from executor.util.system import IS_LINUX

LOOPBACK = ("127.0.0.1", "::1")
_EVERY_ADDRESS = ("0.0.0.0", "::")
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EPROTONOSUPPORT)


def _bound(stack: ExitStack, addresses: tuple[str, ...], port: int) -> list[socket.socket]:
    """One port on each address that this machine has. 0 takes the first's choice."""
    found = []
    for address in addresses:
        try:
            with no_fork:
                drop_on_fork(one := stack.enter_context(socket.socket(sockets.family_of(address))))
            one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            one.bind((address, port))
        except OSError as error:
            if ":" in address and error.errno in _NO_IPV6:
                continue
            raise
        port = one.getsockname()[1]
        found.append(one)
    return found


def _is_taken(port: int) -> bool:
    for address in (*_EVERY_ADDRESS, *LOOPBACK):
        try:
            with ExitStack() as stack:
                _bound(stack, (address,), port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return True
    return False


def in_use(ports: Collection[int]) -> set[int]:
    """Those of these ports on which a connection to localhost would be answered."""
    return set(ports) & set(sockets.listening().values()) if IS_LINUX else set(filter(_is_taken, ports))


def listen_on_loopback(port: int) -> list[socket.socket]:
    """On IPv4 and IPv6, as `localhost` names both. Raises OSError if either is taken."""
    # BSD would let this take the connections of a server that listens on every address.
    if port and not IS_LINUX and _is_taken(port):
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    with ExitStack() as stack:
        listeners = _bound(stack, LOOPBACK, port)
        for listener in listeners:
            listener.listen(socket.SOMAXCONN)
        stack.pop_all()
    return listeners


def _mark_address(port: int) -> str:
    """On Linux an abstract name, which like the port is seen by every user of this network namespace."""
    return f"\0executor-port-{port}" if IS_LINUX else os.path.join(state_home(), "ports", str(port))


def mark_as_own(port: int) -> socket.socket:
    """Until the socket is closed, the port is known to every executor as one that controls sandboxes."""
    mark, address = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), _mark_address(port)
    if not IS_LINUX:
        make_state_folder(os.path.dirname(address))
        with suppress(FileNotFoundError):
            os.unlink(address)
    try:
        mark.bind(address)
    except OSError as error:
        # Another service has the same port on another address, and has marked it.
        if error.errno != errno.EADDRINUSE:
            mark.close()
            raise
    return mark


def is_own(port: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            return probe.connect_ex(_mark_address(port)) == 0
        except OSError:
            return False
