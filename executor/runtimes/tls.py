"""Connections to a remote runtime."""

import os
import select
import socket
import ssl
import threading
from contextlib import suppress

import urllib3

from executor.util.forks import drop_on_fork

_CHUNK_BYTES = 1 << 17


def close_connections(manager: urllib3.PoolManager) -> None:
    """Its own `clear` leaves that to the garbage collector."""
    for key in manager.pools.keys():  # noqa: SIM118 - it refuses to be iterated
        manager.pools[key].close()


def as_plain_socket(connection: socket.socket) -> socket.socket:
    """One that can be polled, and read and written by two threads at once. Closing either closes the other."""
    if not isinstance(connection, ssl.SSLSocket):
        return connection
    ours, theirs = socket.socketpair()
    for each in (connection, ours):
        each.setblocking(False)
        drop_on_fork(each)
    threading.Thread(target=_relay, args=(connection, ours), name="executor-tls", daemon=True).start()
    return theirs


def _relay(secure: ssl.SSLSocket, plain: socket.socket) -> None:
    # What was read from the other socket, and waits to be written to this one.
    waiting: dict[socket.socket, bytes] = {secure: b"", plain: b""}
    with plain, suppress(OSError, ValueError):
        while True:
            for source, sink in ((plain, secure), (secure, plain)):
                with suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                    waiting[sink] = waiting[sink] or source.recv(_CHUNK_BYTES)
                    if not waiting[sink]:
                        raise ConnectionResetError
                    waiting[sink] = waiting[sink][sink.send(waiting[sink]) :]
            if secure.pending() and not waiting[plain]:
                continue
            poller = select.poll()
            for each, other in ((plain, secure), (secure, plain)):
                events = 0 if waiting[other] else select.POLLIN
                if waiting[each]:
                    events |= select.POLLOUT
                if events:
                    poller.register(each, events)
            poller.poll()
    # `close` would wait for an HTTP response that still reads from it.
    os.close(secure.detach())
