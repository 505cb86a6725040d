"""Fixtures for all tests of the proxy. They keep every test away from real hosts, names and settings."""

import os
import socket
from contextlib import ExitStack, closing

import pytest

from tests.proxy.servers import COMPANY, TOKEN, Server


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """A scratch home whose pip and npm name a folder, and no other client, so that no real index is listed."""
    for name in os.environ:
        if name.lower().startswith(
            (
                "pip_",
                "npm_config_",
                "uv_",
                "aws_",
                "xdg_config",
                "cargo_",
                "goproxy",
                "conda",
                "mamba",
                "yarn_",
            )
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    home = tmp_path / "home"
    home.mkdir()
    (home / "pip.conf").write_text("[install]\nindex-url = file:///none\nextra-index-url =\n")
    (home / ".npmrc").write_text("registry=file:///none\n")
    monkeypatch.setattr("executor.proxy.registries._has", lambda roots, *names: False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(home / "pip.conf"))
    monkeypatch.setenv("API_TOKEN", TOKEN)
    return home


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Stands in for DNS. It knows the names put in `.known`, all on loopback, and logs those in `.asked`."""
    real = socket.getaddrinfo

    def resolve(host, *arguments, **options):
        if host != "127.0.0.1":
            resolve.asked.append(host)
            if host not in resolve.known:
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real("127.0.0.1", *arguments, **options)

    resolve.known, resolve.asked = {"localhost"}, []
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return resolve


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *arguments, kind=Server, **options: stack.enter_context(
            closing(kind(*arguments, **options))
        )


@pytest.fixture
def company_ca(outside):
    (outside / "company.pem").write_bytes(COMPANY.certificate)
    return outside / "company.pem"


@pytest.fixture
def entry(company_ca):
    """The text of a policy's entry for one of the test's servers."""

    def text(url, server, *lines, profile="networked"):
        trust = f'ca_file = "{company_ca}"' * url.startswith("https")
        address = f'address = "{server.address}"' if server else ""
        return "\n".join([f"[[profiles.{profile}.hosts]]", f'url = "{url}"', address, trust, *lines, ""])

    return text


NETWORKED = 'extends = "networked"\n'
BEARER = 'credential = { env = "API_TOKEN" }'
