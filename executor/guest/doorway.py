"""The only way out of the sandbox: loopback ports at which a connection is passed to the host's broker.

A connection passes only if a process of a granted command holds its other end.
"""

from __future__ import annotations

import os
import select
import socket
import sys

from executor.guest import files, processes
from executor.guest.channel import Channel
from executor.guest.relay import Relay

_REFUSAL = (
    b"HTTP/1.1 403 This process belongs to no command with a network grant\r\n"
    b"Content-Length: 0\r\nConnection: close\r\n\r\n"
)


def connect_to_host(path: bytes) -> socket.socket | None:
    """Call before the lockdown, which forbids this. None where a host's socket does not work in the sandbox."""
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if path and line.connect_ex(path) == 0:
        return line
    line.close()
    return None


def _client_inodes(port: int) -> dict[int, bytes]:
    """Each connected socket that is aimed at `port` on 127.0.0.1, by its own port. None if that is ambiguous."""
    remote = b"%08X:%04X" % (int.from_bytes(socket.inet_aton("127.0.0.1"), sys.byteorder), port)
    found = {}
    for table in ("tcp", "tcp6"):
        for line in files.read_or_empty(f"/proc/net/{table}").splitlines():
            row = line.split() if remote in line else ()
            if row and row[2].endswith(remote) and row[1][-13:-5] == remote[:8] and row[9] != b"0":
                found[int(row[1][-4:], 16)] = b"socket:[%s]" % row[9]
    return found


def _descriptors(pid: int) -> set[bytes]:
    folder = b"/proc/%d/fd/" % pid
    found = set()
    try:
        for name in os.listdir(folder):
            try:  # noqa: SIM105 - it may have been closed meanwhile
                found.add(os.readlink(folder + name))
            except FileNotFoundError:
                pass
    except OSError:
        pass
    return found


class Doorway:
    def __init__(self, channel: Channel, line: socket.socket | None) -> None:
        self._channel = channel
        self._line = line
        self._relay = Relay(channel.send)
        channel.on_network_message = self._relay.receive
        self._listeners: dict[int, tuple[socket.socket, bytes]] = {}
        # Grant -> the session of its command. No process can join a session from outside it.
        self.sessions: dict[bytes, int] = {}
        self._connections = 0

    def port(self, name: bytes) -> int:
        """The port called `name`, opened on first use. The host is told the name with each connection."""
        for listener, known in self._listeners.values():
            if known == name:
                return int(listener.getsockname()[1])
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        listener.setblocking(False)
        self._listeners[listener.fileno()] = (listener, name)
        return self.port(name)

    def interest(self) -> list[tuple[int, int]]:
        return (
            [(fd, select.POLLIN) for fd in self._listeners] + self._relay.interest()
            if self._listeners
            else []
        )

    def _members(self) -> dict[bytes, set[int]]:
        table = processes.snapshot()
        return {
            grant: processes.family(
                table, {pid for pid, each in table.items() if session in (pid, each.session)}
            )
            for grant, session in self.sessions.items()
        }

    def forget_ended(self) -> None:
        if self.sessions:
            self.sessions = {
                grant: self.sessions[grant] for grant, members in self._members().items() if members
            }

    def service(self, fd: int) -> None:
        if fd not in self._listeners:
            self._relay.service(fd)
            return
        listener, name = self._listeners[fd]
        arrivals: list[tuple[socket.socket, tuple[str, int]]] = []
        try:
            while len(arrivals) < 64:
                arrivals.append(listener.accept())
        except OSError:
            pass
        inodes = _client_inodes(listener.getsockname()[1]) if self.sessions else {}
        owners = {
            held: grant
            for grant, pids in self._members().items()
            for pid in pids
            for held in _descriptors(pid)
        }
        for connection, (address, port) in arrivals:
            grant = owners.get(inodes.get(port, b"")) if address == "127.0.0.1" else None
            try:
                self._pass_on(connection, grant, name)
            except OSError:
                connection.close()

    def _pass_on(self, connection: socket.socket, grant: bytes | None, name: bytes) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if grant is None:
            connection.send(_REFUSAL)
            connection.close()
        elif self._line:
            descriptor = connection.fileno().to_bytes(4, sys.byteorder)
            self._line.sendmsg([grant + b" " + name], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor)])
            connection.close()
        else:
            self._connections += 1
            self._channel.send(b"net", b"open", b"%d" % self._connections, grant + b" " + name)
            self._relay.add(b"%d" % self._connections, connection)
