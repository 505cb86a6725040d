"""Upstream servers on loopback. Each keeps its own log of what arrived."""

import base64
import hashlib
import io
import json
import os
import socket
import socketserver
import subprocess
import tarfile
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from executor.proxy.authority import CertificateAuthority

TOKEN = "s3cr3t/Tok+en-0123456789abcdef"
COMPANY = CertificateAuthority()


class Arrival(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): ", ".join(self.headers.get_all(name)) for name in self.headers}
        arrival = Arrival(self.command, self.requestline.split()[1], headers, body)
        self.server.log.append(arrival)
        reply = self.server.application(arrival)
        if callable(reply):
            self.close_connection = True
            reply(self.connection)
            return
        status, fields, content = reply
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **fields}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Serving:
    daemon_threads = True
    request_queue_size = 512

    def start(self):
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass

    def close(self):
        self.shutdown()
        self.server_close()


class Server(_Serving, ThreadingHTTPServer):
    """`application(arrival)` gives (status, headers, body), or a function that takes over the socket."""

    def __init__(self, application=None, names=()):
        self.application = application or (lambda arrival: (200, {}, b"fine"))
        self.log = []
        self.connections = 0
        self._context = COMPANY.context_for(*names) if names else None
        super().__init__(("127.0.0.1", 0), _Handler)
        self.start()

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)

    def finish_request(self, request, address):
        self.connections += 1
        if self._context:
            with self._context.wrap_socket(request, server_side=True) as secured:
                super().finish_request(secured, address)
        else:
            super().finish_request(request, address)

    @property
    def seen(self):
        return [f"{arrival.method} {arrival.target}" for arrival in self.log]


class Echo(_Serving, socketserver.ThreadingTCPServer):
    """Plain TCP. It greets first, as a database does."""

    def __init__(self):
        self.connections = 0
        super().__init__(("127.0.0.1", 0), None)
        self.start()

    def finish_request(self, request, _):
        self.connections += 1
        request.sendall(b"hello\n")
        while data := request.recv(1 << 16):
            request.sendall(data)


def company_proxy(places):
    """An application for Server: a proxy that knows only the names in `places`, each a Server."""

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def application(arrival):
        if arrival.method != "CONNECT":
            return 200, {}, b"from the proxy"
        if arrival.target not in places:
            return 403, {}, b""

        def tunnel(client):
            with socket.create_connection(places[arrival.target].server_address) as server:
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=pump, args=(client, server), daemon=True).start()
                pump(server, client)

        return tunnel

    return application


def forge(root):
    """`git http-backend`, behind a login."""
    login = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()

    def application(arrival):
        if arrival.headers.get("authorization") not in (login, f"Bearer {TOKEN}"):
            return 401, {"WWW-Authenticate": "Basic"}, b""
        path, _, query = arrival.target.partition("?")
        environment = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "tester",
            "REQUEST_METHOD": arrival.method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": arrival.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": arrival.headers.get("content-encoding", ""),
            "GIT_PROTOCOL": arrival.headers.get("git-protocol", ""),
        }
        output = subprocess.run(
            ["git", "http-backend"], input=arrival.body, env=environment, capture_output=True
        )
        head, _, body = output.stdout.partition(b"\r\n\r\n")
        fields = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return int(fields.pop("Status", "200")[:3]), fields, body

    return application


def wheel(name):
    files = {
        f"{name}.py": f"NAME = {name!r}\n",
        f"{name}-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{name}-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return buffer.getvalue()


def tarball(name):
    files = {
        "package.json": json.dumps({"name": name, "version": "1.0.0"}),
        "index.js": "module.exports = 42",
    }
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"package/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def packages(files_at=""):
    """A Python index at /simple, an npm registry at /npm, and their files, which it says are at `files_at`."""
    archive = tarball("@acme/answer")

    def application(arrival):
        path, here = (
            arrival.target,
            files_at or f"https://{arrival.headers['host']}",
        )
        if path in ("/simple/alpha/", "/simple/beta/"):
            name = path.split("/")[2]
            file, digest = f"{name}-1.0-py3-none-any.whl", hashlib.sha256(wheel(name)).hexdigest()
            link = f'<!DOCTYPE html><a href="{files_at}/files/{file}#sha256={digest}">{file}</a>'
            return 200, {"Content-Type": "text/html"}, link.encode()
        if path.endswith(".whl"):
            return 200, {}, wheel(path.split("/")[2].split("-")[0])
        if path.lower() == "/npm/@acme%2fanswer" and arrival.method == "GET":
            dist = {"tarball": f"{here}/files/@acme/answer/-/answer-1.0.0.tgz"}
            version = {"name": "@acme/answer", "version": "1.0.0", "dist": dist}
            packument = {
                "name": "@acme/answer",
                "dist-tags": {"latest": "1.0.0"},
                "versions": {"1.0.0": version},
            }
            return 200, {"Content-Type": "application/json"}, json.dumps(packument).encode()
        if path.endswith(".tgz"):
            return 200, {}, archive
        return (200, {"Content-Type": "application/json"}, b"{}") if arrival.body else (404, {}, b"{}")

    return application
