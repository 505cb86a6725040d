"""The tests' Docker engine as a remote one: behind a relay, TLS with client certificates, or a real sshd."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from tests.support import eventually

ENGINE_SOCKET = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock").removeprefix("unix://")

TLS_FRONT = """
import asyncio, contextlib, ssl, sys
folder, engine = sys.argv[1:]
context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=f"{folder}/ca.pem")
context.verify_mode = ssl.CERT_REQUIRED
context.load_cert_chain(f"{folder}/cert.pem", f"{folder}/key.pem")

async def carry(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()

async def serve(reader, writer):
    inner_reader, inner_writer = await asyncio.open_unix_connection(engine)
    await asyncio.gather(carry(reader, inner_writer), carry(inner_reader, writer))

async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


RELAY = """
import asyncio, contextlib, sys
path, engine = sys.argv[1:]

async def carry(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()

async def serve(reader, writer):
    inner_reader, inner_writer = await asyncio.open_unix_connection(engine)
    await asyncio.gather(carry(reader, inner_writer), carry(inner_reader, writer))

async def main():
    server = await asyncio.start_unix_server(serve, path)
    print(flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@contextmanager
def relay_in_front_of_the_engine():
    """A local socket that another program serves, as with Docker Desktop and Colima. Gives the variables."""
    with tempfile.TemporaryDirectory(prefix="relay-", dir="/tmp") as folder:
        command = [sys.executable, "-c", RELAY, f"{folder}/docker.sock", ENGINE_SOCKET]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
            try:
                relay.stdout.readline()
                yield {"DOCKER_HOST": f"unix://{folder}/docker.sock"}
            finally:
                relay.kill()


def make_certificate(folder):
    """One that is its own authority, for the server and the client alike."""
    folder.mkdir(exist_ok=True)
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=engine -days 2"
    names = "-addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
    command = ["openssl", *request.split(), *names.split(), "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    shutil.copy(folder / "cert.pem", folder / "ca.pem")


@contextmanager
def tls_in_front_of_the_engine(folder):
    """Gives the variables that lead to it."""
    make_certificate(folder)
    command = [sys.executable, "-c", TLS_FRONT, folder, ENGINE_SOCKET]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as front:
        try:
            address = f"tcp://127.0.0.1:{int(front.stdout.readline())}"
            yield {"DOCKER_HOST": address, "DOCKER_TLS_VERIFY": "1", "DOCKER_CERT_PATH": str(folder)}
        finally:
            front.kill()


@contextmanager
def sshd_in_front_of_the_engine(folder):
    """Gives the variables that lead to it. The `ssh` on that PATH reads a configuration of the test's own."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "sshd").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"PidFile none\nStrictModes no\nUsePAM no\nSetEnv HOME={folder}\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "client").write_text(
        f"Host builder\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\n"
        f"UserKnownHostsFile {folder}/known\nBatchMode yes\n"
    )
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/client "$@"\n')
    (folder / "ssh").chmod(0o755)
    server = ["/usr/sbin/sshd", "-D", "-e", "-f", str(folder / "sshd")]
    if os.geteuid() == 0 and not os.path.isdir("/run/sshd"):
        # As root it needs that folder, which only its system service makes.
        own_run = 'mount -t tmpfs none /run && mkdir /run/sshd && exec "$@"'
        server = ["unshare", "--mount", "sh", "-c", own_run, "sh", *server]

    def answers():
        with socket.socket() as knock:
            return knock.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(server) as sshd:
        try:
            eventually(answers)
            address = f"ssh://{getpass.getuser()}@builder{ENGINE_SOCKET}"
            yield {"DOCKER_HOST": address, "PATH": f"{folder}:{os.environ['PATH']}"}
        finally:
            sshd.kill()
