"""A TLS connection as a plain socket, which can be polled, and read and written by two threads at once."""

import select
import socket
import ssl
import threading
from contextlib import suppress

from executor.runtimes.channel import close_on_fork

_CHUNK_BYTES = 1 << 17


def as_plain_socket(connection: socket.socket) -> socket.socket:
    """Closing either one closes the other."""
    if not isinstance(connection, ssl.SSLSocket):
        return connection
    ours, theirs = socket.socketpair()
    for each in (connection, ours):
        each.setblocking(False)
        close_on_fork(each)
    threading.Thread(target=_carry, args=(connection, ours), name="executor-tls", daemon=True).start()
    return theirs


def _carry(secure: ssl.SSLSocket, plain: socket.socket) -> None:
    # What was read from the other socket, and waits to be written to this one.
    waiting: dict[socket.socket, bytes] = {secure: b"", plain: b""}
    with secure, plain, suppress(OSError, ValueError):
        while True:
            for source, sink in ((plain, secure), (secure, plain)):
                with suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                    waiting[sink] = waiting[sink] or source.recv(_CHUNK_BYTES)
                    if not waiting[sink]:
                        return
                    waiting[sink] = waiting[sink][sink.send(waiting[sink]) :]
            if secure.pending() and not waiting[plain]:
                continue
            poller = select.poll()
            for each, other in ((plain, secure), (secure, plain)):
                if events := select.POLLIN * (not waiting[other]) | select.POLLOUT * bool(waiting[each]):
                    poller.register(each, events)
            poller.poll()
