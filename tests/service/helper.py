import http.client
import json
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

EXECUTOR = [sys.executable, "-m", "executor"]
BUBBLEWRAP = ["--runtime", "bubblewrap"]


def cli(*words, **options):
    options = {"capture_output": True, "text": True, "timeout": 100, **options}
    return subprocess.run([*EXECUTOR, *map(str, words)], **options)


def services_in(folder):
    """The services that clients started for themselves, with their state below `folder`."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if any(word.startswith(f"--socket={folder}/") for word in process.info["cmdline"] or ())
    ]


class UnixConnection(http.client.HTTPConnection):
    def __init__(self, path):
        super().__init__("localhost")
        self._path = path

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(100)
        self.sock.connect(self._path)


class Server:
    def __init__(self, process):
        self.process = process
        self.facts = json.loads(process.stdout.readline())
        self.address = self.facts["address"]

    def bearer(self, role):
        return {"Authorization": "Bearer " + Path(self.facts[f"{role}_token_file"]).read_text().strip()}

    def connection(self):
        if self.address.startswith("/"):
            return UnixConnection(self.address)
        return http.client.HTTPConnection(self.address.split("/")[2])

    def send(self, method, path, body=None, headers=None):
        """The connection, with its answer unread."""
        connection = self.connection()
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request(method, path, content, headers or {})
        return connection

    def call(self, method, path, body=None, headers=None):
        with closing(self.send(method, path, body, headers)) as connection:
            answer = connection.getresponse()
            content = answer.read()
        is_json = answer.getheader("content-type") == "application/json"
        return answer.status, json.loads(content) if is_json else content

    def ok(self, method, path, body=None, headers=None):
        status, answer = self.call(method, path, body, headers)
        assert status == 200, answer
        return answer

    def run(self, name, command, **more):
        return self.ok("POST", f"/v1/sandboxes/{name}/run", {"command": command, **more})


@contextmanager
def started(*words):
    command = [*EXECUTOR, *map(str, words), *BUBBLEWRAP, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()
            process.wait(30)
