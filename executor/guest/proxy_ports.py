"""The only way out of the sandbox: loopback ports at which a connection is passed to the host's proxy.

A connection passes only if a process of a granted command holds its other end.
"""

from __future__ import annotations

import _socket as socket
import os
import select
import sys

from executor.guest import files, processes
from executor.guest.channel import GuestChannel
from executor.guest.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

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


def _in_table(address: str, port: int) -> bytes:
    return b"%08X:%04X" % (int.from_bytes(socket.inet_aton(address), sys.byteorder), port)


def _client_inodes(remote: bytes) -> dict[bytes, bytes]:
    """Each socket that is connected to `remote`, by its own address. IPv6 sockets can reach it too."""
    found: dict[bytes, bytes] = {}
    for table in ("tcp", "tcp6"):
        for line in files.read_or_empty(f"/proc/net/{table}").splitlines():
            row = line.split() if remote in line else ()
            if row and row[2].endswith(remote) and row[9] != b"0":
                found.setdefault(row[1][-len(remote) :], b"socket:[%s]" % row[9])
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


class ProxyPorts:
    def __init__(self, channel: GuestChannel, line: socket.socket | None) -> None:
        self._channel = channel
        self._line = line
        self._relay = Relay(channel.send)
        channel.on_network_message = self._relay.receive
        self._listeners: dict[int, tuple[socket.socket, bytes]] = {}
        # Grant -> the session of its command. No process can join a session from outside it.
        self.sessions: dict[bytes, int] = {}
        # In a terminal all lines share one session, so there the terminal says who has which grant.
        self.members_of_terminal: Callable[[dict[int, processes.Process]], dict[bytes, set[int]]] | None = (
            None
        )
        self._connections = 0

    def port(self, name: bytes) -> int:
        """The port called `name`, opened on first use. ADDRESS:PORT asks for that one; 0 means it is taken."""
        for listener, known in self._listeners.values():
            if known == name:
                return int(listener.getsockname()[1])
        listener = socket.socket()
        address, _, wanted = name.rpartition(b":")
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, int(wanted)) if address else (b"127.0.0.1", 0))
        except (OSError, TypeError):
            return 0
        listener.listen(1024)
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
        if self.members_of_terminal:
            return self.members_of_terminal(table)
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
            if not self.sessions:
                # Leave these addresses to the sandbox's own servers again.
                for fd in [fd for fd, (_, name) in self._listeners.items() if b":" in name]:
                    self._listeners.pop(fd)[0].close()

    def service(self, fd: int) -> None:
        if fd not in self._listeners:
            self._relay.service(fd)
            return
        listener, name = self._listeners[fd]
        arrivals: list[tuple[int, tuple[str, int]]] = []
        try:
            while len(arrivals) < 64:
                arrivals.append(listener._accept())  # type: ignore[attr-defined]
        except OSError:
            pass
        inodes = _client_inodes(_in_table(*listener.getsockname())) if self.sessions else {}
        owners = {
            held: grant
            for grant, pids in self._members().items()
            for pid in pids
            for held in _descriptors(pid)
        }
        for accepted, client in arrivals:
            connection = socket.socket(fileno=accepted)
            grant = owners.get(inodes.get(_in_table(*client), b""))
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
