"""A proxy without a sandbox: plans come from the real classifier and gate, and clients speak over socket pairs."""

import http.client
import socket
import ssl
from urllib.parse import urlsplit

from executor import EffectKind, classify_shell
from executor.model.plan import Fact, Rule
from executor.model.shell import ShellContext
from executor.policy.gate import decide
from executor.proxy.network import Network

_RULES = {
    EffectKind.FETCH: Rule.EXTERNAL_READ,
    EffectKind.SEND: Rule.EXTERNAL_WRITE,
    EffectKind.UNKNOWN: Rule.UNKNOWN_CODE,
}


class Rig:
    def __init__(self, policy, project):
        self.policy, self.project = policy, project
        self.network = Network(policy, str(project))

    def plan(self, command):
        def read(name):
            return (self.project / name).read_text() if (self.project / name).is_file() else None

        context = ShellContext(str(self.project), {}, "", "", read, lambda name: None)
        classification = classify_shell(command, context)
        facts = [Fact(effect, _RULES.get(effect.kind, Rule.LOCAL_READ)) for effect in classification.effects]
        return decide(classification, self.network.refine(facts, context, classification), self.policy)

    def grant(self, command="make"):
        """As if the command's questions had been approved."""
        return Client(self.network.grant(self.plan(command)))


class Client:
    def __init__(self, grant):
        self.grant = grant

    def connect(self, listener=None):
        ours, theirs = socket.socketpair()
        ours.settimeout(20)
        self.grant.serve(theirs, listener)
        return ours

    def raw(self, data):
        """All that comes back."""
        with self.connect() as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return b"".join(iter(lambda: connection.recv(1 << 16), b""))

    def tunnel(self, authority):
        connection = self.connect()
        connection.sendall(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode())
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += connection.recv(1)
        return connection, int(head.split()[1])

    def session(self, url):
        parts = urlsplit(url)
        session = http.client.HTTPConnection(parts.netloc)
        if parts.scheme == "http":
            session.sock = self.connect()
            return session
        connection, status = self.tunnel(f"{parts.hostname}:{parts.port or 443}")
        assert status == 200
        context = ssl.create_default_context(
            cadata=self.grant.files[self.grant.variables(1, {})["SSL_CERT_FILE"].rpartition("/")[2]].decode()
        )
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        session.sock = context.wrap_socket(connection, server_hostname=parts.hostname)
        return session

    def ask(self, method, url, body=None, headers=None):
        session = self.session(url)
        try:
            target = url if url.startswith("http:") else "/" + url.split("/", 3)[3]
            session.request(method, target, body, headers or {})
            response = session.getresponse()
            response.content = response.read()
            return response
        finally:
            session.close()

    def status(self, *arguments, **options):
        return self.ask(*arguments, **options).status

    @property
    def last(self):
        return self.grant.take_requests()[-1]
