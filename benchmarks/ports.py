"""What a published port and a service cost: `python benchmarks/ports.py [RUNTIME]`."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import executor
from executor.util.ports import in_use, listen_on_loopback

# As a server, it echoes. As a client, it prints the medians of a connection and of a round trip, and the rate.
PEER = """\
import socket, statistics, sys, threading, time
role, port = sys.argv[1], int(sys.argv[2])

def echo(client):
    with client:
        while data := client.recv(1 << 18):
            client.sendall(data)

def timed(work, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)

def exchange(connection, size=1):
    connection.sendall(bytes(size))
    while size:
        size -= len(connection.recv(size) or sys.exit("the connection ended"))

def connect():
    with socket.create_connection(("127.0.0.1", port)) as connection:
        exchange(connection)

if role == "server":
    server = socket.create_server(("127.0.0.1", port))
    open("ready", "w").close()
    while True:
        client = server.accept()[0]
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=echo, args=[client]).start()
with socket.create_connection(("127.0.0.1", port)) as held:
    held.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    trip, block = timed(lambda: exchange(held), 1000), timed(lambda: exchange(held, 1 << 16), 500)
print(f"{timed(connect, 200) * 1e3:.2f} ms | {trip * 1e3:.3f} ms | {(1 << 16) / block / 1e6:.0f} MB/s")
"""


def free_port() -> int:
    listeners: list[socket.socket] = listen_on_loopback(0)
    port = listeners[0].getsockname()[1]
    for listener in listeners:
        listener.close()
    return int(port)


def main(runtime: str, folder: Path) -> None:
    project, port = folder / "project", free_port()
    project.mkdir()
    (project / "peer.py").write_text(PEER)
    peer = [sys.executable, str(project / "peer.py")]

    def from_host(name: str, port: int) -> None:
        print(f"| {name} | {subprocess.check_output([*peer, 'client', str(port)], text=True).strip()} |")

    def sandbox(settings: str) -> executor.Sandbox:
        (folder / "policy.toml").write_text(f'extends = "default"\n{settings}')
        return executor.Sandbox(project, folder / "policy.toml", runtime)

    print("| Path | New connection | Round trip | 64 KiB blocks, echoed |\n|---|---|---|---|")
    with subprocess.Popen([*peer, "server", str(port)], cwd=folder) as server:
        try:
            while not in_use([port]):
                time.sleep(0.05)
            from_host("No sandbox", port)
            with sandbox(f"[[profiles.networked.services]]\nport = {port}\n") as box:
                print(f"| Service | {box.run(f'python3 peer.py client {port}').stdout.strip()} |")
        finally:
            server.terminate()
    port = free_port()
    for name, settings in (("by the policy", f"[sandbox]\npublish = [{port}]\n"), ("by a call", "")):
        with sandbox(settings) as box:
            box.run(f"rm -f ready; python3 peer.py server {port} & until [ -e ready ]; do sleep 0.05; done")
            from_host(f"Published {name}", box.publish(port))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["EXECUTOR_HOME"] = f"{scratch}/state"
        main(sys.argv[1] if sys.argv[1:] else "bubblewrap", Path(scratch))
