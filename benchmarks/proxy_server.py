"""The upstream server for proxy.py, on loopback: GET /N gives N bytes. It prints its two ports, then serves.

python benchmarks/proxy_server.py CA_FILE
"""

import os
import socket
import sys
import threading
from contextlib import suppress

from executor.proxy.authority import CertificateAuthority

BLOCK = memoryview(os.urandom(1 << 20))


def converse(connection: socket.socket, context: object) -> None:
    with suppress(OSError, IndexError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with context.wrap_socket(connection, server_side=True) if context else connection as peer:
            while request := peer.recv(1 << 16):
                size = int(request.split()[1].lstrip(b"/").partition(b"?")[0])
                first = min(size, 1024)
                peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (size, BLOCK[:first]))
                for sent in range(first, size, len(BLOCK)):
                    peer.sendall(BLOCK[: size - sent])


def serve(listener: socket.socket, context: object) -> None:
    while True:
        threading.Thread(target=converse, args=(listener.accept()[0], context), daemon=True).start()


def main() -> None:
    authority = CertificateAuthority()
    with open(sys.argv[1], "wb") as file:
        file.write(authority.certificate)
    ports = []
    for context in (None, authority.context_for("bench.test", "token.test", "127.0.0.1")):
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        threading.Thread(target=serve, args=(listener, context), daemon=True).start()
        ports.append(listener.getsockname()[1])
    print(*ports, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
