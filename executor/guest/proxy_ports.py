"""The only ways in and out of the sandbox, all on its loopback.

Out: ports at which a connection, or a DNS query, is passed to the host's proxy. It passes only if a process of a
granted command holds its other end. In: for a published port, the guest connects and passes its own end out. So no
socket of the host's network ever enters the sandbox.
"""

from __future__ import annotations

import _socket as socket
import os
import select
import sys

from executor.guest import processes, sockets
from executor.guest.channel import GuestChannel
from executor.guest.protocol import Decoder, split
from executor.guest.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# The name of the port that takes DNS queries, and what stands in a label where a published port's has no grant.
RESOLVER = b"dns:53"
PUBLISHED = b"published"

_LOOPBACK = ("127.0.0.1", "::1")
_MOST_QUERIES = 256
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


def _listen(name: bytes) -> socket.socket:
    address, _, port = name.decode().rpartition(":")
    kind = socket.SOCK_DGRAM if name == RESOLVER else socket.SOCK_STREAM
    listener = socket.socket(sockets.family_of(address), kind)
    try:
        if name == RESOLVER:
            # Where resolvers ask when no file names a server.
            listener.bind((_LOOPBACK[0], int(port)))
        else:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, int(port)) if address else (_LOOPBACK[0], 0))
            listener.listen(1024)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


class ProxyPorts:
    def __init__(self, channel: GuestChannel, line: socket.socket | None) -> None:
        self._channel = channel
        self._line = line
        self._relay = Relay(channel.send)
        channel.on_network_message = self._receive
        self._listeners: dict[int, tuple[socket.socket, bytes]] = {}
        # Grant -> the session of its command. No process can join a session from outside it.
        self.sessions: dict[bytes, int] = {}
        # In a terminal all lines share one session, so there the terminal says who has which grant.
        self.members_of_terminal: Callable[[dict[int, processes.Process]], dict[bytes, set[int]]] | None = (
            None
        )
        self._connections = 0
        # DNS queries that the host has yet to answer, each with who asked.
        self._queries: dict[int, tuple[socket.socket, tuple[str, int], Decoder]] = {}
        # Connections to published ports that are under way: the host's name for each, and what is left to try.
        self._dialing: dict[int, tuple[socket.socket, bytes, list[tuple[str, int]]]] = {}
        # From the request for a command's ports until its end, none is closed.
        self._is_reserved = False
        # The grant of the running command, if nothing else was running when it began.
        self._sole_grant = b""
        self._counts: list[bytes] = []
        self._servers: set[int] = set()
        self._refusals = 0

    def reserve(self, names: list[bytes]) -> list[bytes]:
        """Open these ports for the next command."""
        self._is_reserved = True
        return [b"%d" % self._port(name) for name in names]

    def begin_command(self, grant: bytes, waiting_shell: int | None) -> None:
        if grant and processes.pids() <= {waiting_shell}:
            self._sole_grant = grant

    def end_command(self) -> None:
        if self._sole_grant:
            # What it sent just before it ended.
            for listener, name in self._listeners.values():
                if name != RESOLVER:
                    self._accept(listener, name)
        self._sole_grant, self._is_reserved = b"", False
        self.forget_ended()

    def _port(self, name: bytes) -> int:
        """The port called `name`, opened on first use. ADDRESS:PORT asks for that one; 0 means it is taken."""
        for listener, known in self._listeners.values():
            if known == name:
                return int(listener.getsockname()[1])
        try:
            listener = _listen(name)
        except OSError:
            return 0
        self._listeners[listener.fileno()] = (listener, name)
        return self._port(name)

    def note_servers(self, only_if_changed: bool = False) -> None:
        """Remember the ports that the sandbox's own programs listen on now."""
        earlier, self._counts = self._counts, sockets.tcp_counts()
        is_known = set(self._counts) == {b"0"} or (only_if_changed and self._counts == earlier)
        if not (self._counts and is_known):
            own = {os.fstat(fd).st_ino for fd in self._listeners}
            self._servers.update(port for inode, port in sockets.listening().items() if inode not in own)

    def report(self) -> list[bytes]:
        """Since the last report: how many connections were refused, then the port of each server seen."""
        self.note_servers(only_if_changed=True)
        servers, self._servers = self._servers, set()
        earlier, self._refusals = self._refusals, sockets.failed_connections()
        return [b"%d" % number for number in (self._refusals - earlier, *servers)]

    def interest(self) -> list[tuple[int, int]]:
        readable = (*self._listeners, *self._queries, *([self._line.fileno()] if self._line else ()))
        wishes = [(fd, select.POLLIN) for fd in readable] + [(fd, select.POLLOUT) for fd in self._dialing]
        return wishes + self._relay.interest()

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

    def _grants_by_socket(self) -> dict[bytes, bytes]:
        members = self._members().items()
        return {held: grant for grant, pids in members for pid in pids for held in sockets.held_by(pid)}

    def forget_ended(self) -> None:
        if self.sessions:
            self.sessions = {
                grant: self.sessions[grant] for grant, members in self._members().items() if members
            }
        if not (self.sessions or self._is_reserved):
            # Leave these addresses to the sandbox's own servers again.
            for fd in [fd for fd, (_, name) in self._listeners.items() if b":" in name]:
                self._listeners.pop(fd)[0].close()

    def service(self, fd: int) -> None:
        if fd in self._listeners:
            listener, name = self._listeners[fd]
            if name == RESOLVER:
                self._take_query(listener)
            else:
                self._accept(listener, name)
        elif fd in self._queries:
            self._take_answer(fd)
        elif fd in self._dialing:
            self._finish_dialing(fd)
        elif self._line and fd == self._line.fileno():
            if message := self._line.recv(512):
                self._receive(*split(message))
            else:
                self._line = None
        else:
            self._relay.service(fd)

    def _receive(self, kind: bytes, key: bytes, data: bytes) -> None:
        if kind == b"dial":
            # A port that leads out is never a way in.
            taken = {listener.getsockname()[:2] for listener, _ in self._listeners.values()}
            places = [(address, int(data)) for address in _LOOPBACK if int(data)]
            self._dial(key, [place for place in places if place not in taken])
        else:
            self._relay.receive(kind, key, data)

    def _dial(self, key: bytes, places: list[tuple[str, int]]) -> None:
        for at, place in enumerate(places):
            try:
                connection = socket.socket(sockets.family_of(place[0]))
            except OSError:
                continue
            connection.setblocking(False)
            connection.connect_ex(place)
            self._dialing[connection.fileno()] = (connection, key, places[at + 1 :])
            return
        # Nothing listens, which the host learns from a connection that ends at once.
        try:
            ended, other = socket.socketpair()
        except OSError:
            return
        other.close()
        self._pass_on(ended, PUBLISHED, key)

    def _finish_dialing(self, fd: int) -> None:
        connection, key, others = self._dialing.pop(fd)
        try:
            # With nothing on the port, a socket can meet itself.
            is_connected = connection.getpeername() != connection.getsockname()
        except OSError:
            is_connected = False
        if is_connected:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._pass_on(connection, PUBLISHED, key)
        else:
            connection.close()
            self._dial(key, others)

    def _take_query(self, resolver: socket.socket) -> None:
        try:
            query, client = resolver.recvfrom(512)
            grant = self._sole_grant or self._grants_by_socket().get(sockets.udp_client(client[1]))
            if grant is None or len(self._queries) >= _MOST_QUERIES:
                # The query itself, with the flags of an answer that says "refused".
                resolver.sendto(query[:2] + b"\x81\x85" + query[4:], client)
                return
            ours, theirs = socket.socketpair()
            ours.send(query)
            ours.shutdown(socket.SHUT_WR)
        except OSError:
            return
        ours.setblocking(False)
        self._queries[ours.fileno()] = (ours, client, Decoder())
        self._pass_on(theirs, grant, RESOLVER)

    def _take_answer(self, fd: int) -> None:
        """The host sends the answer, and the ports that must be open before the client has it."""
        connection, client, decoder = self._queries[fd]
        try:
            decoder.feed(data := connection.recv(1 << 16))
            if (message := decoder.next()) is None and data:
                return
            for resolver, name in list(self._listeners.values()):
                if name == RESOLVER and message:
                    for wanted in message[1:]:
                        self._port(wanted)
                    resolver.sendto(message[0], client)
        except BlockingIOError:
            return
        except OSError:
            pass
        self._queries.pop(fd)[0].close()

    def _accept(self, listener: socket.socket, name: bytes) -> None:
        arrivals: list[tuple[int, tuple[str, int]]] = []
        try:
            while len(arrivals) < 64:
                arrivals.append(listener._accept())  # type: ignore[attr-defined]
        except OSError:
            pass
        if self._sole_grant:
            grants: list[bytes | None] = [self._sole_grant for _ in arrivals]
        else:
            clients = sockets.tcp_clients(listener.getsockname()[:2], [client[:2] for _, client in arrivals])
            grants = list(map(self._grants_by_socket().get, clients))
        for (accepted, _), grant in zip(arrivals, grants):
            connection = socket.socket(fileno=accepted)
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if grant:
                    self._pass_on(connection, grant, name)
                    continue
                connection.send(_REFUSAL)
            except OSError:
                pass
            connection.close()

    def _pass_on(self, connection: socket.socket, grant: bytes, name: bytes) -> None:
        if self._line is None:
            self._connections += 1
            self._channel.send(b"net", b"open", b"%d" % self._connections, grant + b" " + name)
            self._relay.add(b"%d" % self._connections, connection)
            return
        descriptor = connection.fileno().to_bytes(4, sys.byteorder)
        try:  # noqa: SIM105 - importing contextlib would slow every start
            self._line.sendmsg([grant + b" " + name], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor)])
        except OSError:
            pass
        connection.close()
