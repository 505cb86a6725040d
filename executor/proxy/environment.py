"""What a granted command is told, so that ordinary programs find the broker and trust it."""

import hashlib
import os
import re
import ssl
from collections.abc import Iterable

from executor.guest.files import read_or_empty
from executor.model.spec import SETTINGS
from executor.policy.network import GIT_FORGE, NPM_REGISTRY, PYTHON_INDEX
from executor.proxy.credentials import PLACEHOLDER
from executor.proxy.indexes import Index
from executor.proxy.routes import Route

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_TRUST_VARIABLES = (
    "SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS", "npm_config_cafile", "CARGO_HTTP_CAINFO", "DENO_CERT",
)  # fmt: skip
_LOOPBACK = "localhost,127.0.0.1,::1"


def _certificates_in(path: str) -> bytes:
    """Nothing else, as such a file may hold a key too."""
    pattern = rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----\s*"
    return b"".join(re.findall(pattern, read_or_empty(path)))


def _placeholders(routes: Iterable[Route]) -> dict[str, str]:
    """Many programs will not try without a credential."""
    variables: dict[str, str] = {}
    for route in routes:
        credential = route.host.credential
        if credential and route.is_aws:
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
            variables |= dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), route.host.region or region)
            variables |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), PLACEHOLDER)
        elif credential and (name := credential.placeholder or credential.env):
            variables[name] = PLACEHOLDER
    return variables


def _git_rewrites(routes: Iterable[Route]) -> dict[str, str]:
    """The sandbox has no ssh key, so a forge's ssh remotes are reached over https."""
    origins = {route.origin for route in routes if route.host.preset in (None, GIT_FORGE)}
    forges = [origin for origin in origins if origin.scheme == "https" and "*" not in origin.host]
    settings = [
        f"'url.{origin}/.insteadOf={start}'"
        for origin in sorted(forges)
        for start in (f"git@{origin.host}:", f"ssh://git@{origin.host}/")
    ]
    return {"GIT_CONFIG_PARAMETERS": " ".join(settings)} if settings else {}


def _indexes_of(preset: str, routes: Iterable[Route], own: Iterable[tuple[Index, Route]]) -> list[Index]:
    """Those that the policy lists stand in for the user's own, scopes aside."""
    theirs = {route: index for index, route in own if route.host.preset == preset}
    urls = [
        r.host.url for r in routes if r.host.preset == preset and r not in theirs and "*" not in r.host.url
    ]
    listed = [Index(url, number == 0) for number, url in enumerate(urls)]
    return listed + [index for index in theirs.values() if index.scope or not listed]


class Environment:
    def __init__(self, certificate: bytes, routes: list[Route], own: list[tuple[Index, Route]]) -> None:
        ca_file = "broker-ca.pem"
        if any(route.host.is_tunnel for route in routes):
            # In a tunnel, a program meets the server's own certificate.
            public = ssl.get_default_verify_paths().cafile or os.devnull
            ca_file, certificate = "broker-and-public-ca.pem", certificate + _certificates_in(public)
        self.files = {ca_file: certificate}
        self._variables = {
            **dict.fromkeys(_TRUST_VARIABLES, f"{SETTINGS}/{ca_file}"),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), _LOOPBACK),
            "NODE_USE_ENV_PROXY": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            **_placeholders(routes),
            **_git_rewrites(routes),
        }
        self._name_python_indexes(_indexes_of(PYTHON_INDEX, routes, own))
        self._name_npm_registries(_indexes_of(NPM_REGISTRY, routes, own))

    def _name_python_indexes(self, indexes: list[Index]) -> None:
        for is_main, names in (
            (True, "PIP_INDEX_URL UV_DEFAULT_INDEX"),
            (False, "PIP_EXTRA_INDEX_URL UV_INDEX"),
        ):
            if urls := [index.url for index in indexes if index.is_main == is_main]:
                self._variables |= dict.fromkeys(names.split(), " ".join(urls))
        # pip passes over an index on plain HTTP unless told otherwise.
        if plain := [index.url.split("/")[2] for index in indexes if index.url.startswith("http:")]:
            self._variables["PIP_TRUSTED_HOST"] = " ".join(plain)

    def _name_npm_registries(self, indexes: list[Index]) -> None:
        """In a file, which a project's own .npmrc outranks as usual."""
        lines = [
            f"{i.scope}{':' * bool(i.scope)}registry={i.url}/\n" for i in indexes if i.is_main or i.scope
        ]
        # npm does not publish without a token of its own.
        lines += [f"{index.url.partition(':')[2]}/:_authToken={PLACEHOLDER}\n" for index in indexes]
        if content := "".join(lines).encode():
            name = f"npmrc-{hashlib.sha256(content).hexdigest()[:12]}"
            self.files[name] = content
            self._variables["npm_config_globalconfig"] = f"{SETTINGS}/{name}"

    def variables(self, port: int) -> dict[str, str]:
        return {**self._variables, **dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{port}")}
