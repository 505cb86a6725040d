"""The host's side of the guest's proxy ports: each connection that the guest lets through arrives here as a socket."""

import os
import queue
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from executor.guest.protocol import Decoder, frame, join
from executor.guest.relay import Relay
from executor.model.errors import SandboxLost
from executor.model.spec import Stream
from executor.runtimes.channel import Channel
from executor.util.forks import drop_on_fork

# Takes "GRANT PORT_NAME" and a connected socket, which is then its to close.
OnConnection = Callable[[bytes, socket.socket], None]

SOCKET_NAME = "proxy.sock"


class SocketReceiver:
    """The guest passes the accepted socket itself, so no byte is copied on the way.

    The socket file exists only until the guest has connected, which is before any command runs.
    """

    def __init__(self, folder: str, on_connection: OnConnection) -> None:
        self._path = os.path.join(folder, SOCKET_NAME)
        self._on_connection = on_connection
        self._line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # The folder's own path may be too long for a socket address.
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._line.bind(f"/proc/self/fd/{descriptor}/{SOCKET_NAME}")
        finally:
            os.close(descriptor)
        os.chmod(self._path, 0o666)
        self._line.listen(1)
        self._line.setblocking(False)

    def settle(self) -> bool:
        """Whether the guest has connected."""
        os.unlink(self._path)
        with self._line:
            try:
                line, _ = self._line.accept()
            except BlockingIOError:
                return False
        drop_on_fork(line)
        line.setblocking(True)
        self._line = line
        threading.Thread(target=self._receive, args=[line], name="executor-connections", daemon=True).start()
        return True

    def dial(self, key: bytes, port: int) -> None:
        """Have the guest connect to a port inside, and pass that out under `key`. Any thread may call it."""
        self._line.send(join(b"dial", key, b"%d" % port))

    def _receive(self, line: socket.socket) -> None:
        with line, suppress(OSError):
            while (message := socket.recv_fds(line, 512, 1))[0]:
                for descriptor in message[1]:
                    os.set_inheritable(descriptor, False)
                    drop_on_fork(connection := socket.socket(fileno=descriptor))
                    self._on_connection(message[0], connection)


class SharedStream(Channel):
    """The guest's stream with relayed connections taken out of it, for where a socket cannot be mounted.

    The reader never waits on a write to the guest, so the two cannot block each other.
    """

    def __init__(self, stream: Stream, on_connection: OnConnection, decoder: Decoder) -> None:
        ours, self._forward = socket.socketpair()
        super().__init__(ours)
        self._stream = stream
        self._decoder = decoder
        self._on_connection = on_connection
        self._sending = threading.Lock()
        self._messages: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()
        self._bell, self._ring = socket.socketpair()
        self._ring.setblocking(False)
        drop_on_fork(self._forward, self._bell, self._ring)
        for work in (self._sort, self._relay):
            threading.Thread(target=work, name="executor-connections", daemon=True).start()

    def send(self, data: bytes) -> None:
        with self._sending:
            self._stream.send(data)

    def dial(self, key: bytes, port: int) -> None:
        self.send(frame(b"net", b"dial", key, b"%d" % port))

    def _sort(self) -> None:
        with self._forward, self._ring, suppress(SandboxLost, OSError, ValueError):
            while True:
                for message in iter(self._decoder.next, None):
                    if message[0] == b"net" and len(message) == 4:
                        self._messages.put(message)
                        with suppress(BlockingIOError):
                            self._ring.send(b"x")
                    else:
                        self._forward.sendall(frame(*message))
                poller = select.poll()
                poller.register(self._stream.fileno(), select.POLLIN)
                # Readable only once our own end has been closed.
                poller.register(self._forward, select.POLLIN)
                if self._forward.fileno() in dict(poller.poll()):
                    return
                self._decoder.feed(self._stream.receive())

    def _relay(self) -> None:
        relay = Relay(lambda *fields: self.send(frame(*fields)))
        with self._bell, suppress(SandboxLost, ValueError):
            while True:
                poller = select.poll()
                for fd, events in ((self._bell.fileno(), select.POLLIN), *relay.interest()):
                    poller.register(fd, events)
                ready = dict(poller.poll())
                if ready.pop(self._bell.fileno(), None) and not self._bell.recv(4096):
                    break
                for fd in ready:
                    relay.service(fd)
                while not self._messages.empty():
                    _, kind, key, data = self._messages.get()
                    if kind == b"open":
                        ours, theirs = socket.socketpair()
                        drop_on_fork(ours, theirs)
                        relay.add(key, ours)
                        self._on_connection(data, theirs)
                    else:
                        relay.receive(kind, key, data)
        relay.close()
